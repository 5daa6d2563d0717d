"""Files of `torch.save` as plain data and NumPy arrays. Nothing else in the client needs torch."""

import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from stereotax.io.arrays import LazyArray
from stereotax_schemas.errors import InvalidSpec, Unavailable

_KeyPath = tuple[Any, ...]


def read_torch_file(path: Path, label: str) -> Any:
    """The contents, with tensors as arrays. Runs no code from the file.

    `label` names the file in errors.
    """
    return _load(path, label, False, lambda tensor, _: _to_numpy(tensor))


def open_torch_file(path: Path, label: str) -> Any:
    """Like `read_torch_file`, but with each tensor as a `LazyArray`."""
    use_mmap = _supports_mmap(path)

    def create_lazy_array(tensor: Any, keys: _KeyPath) -> LazyArray:
        if not use_mmap:
            return LazyArray.from_array(_to_numpy(tensor))

        def load() -> NDArray[Any]:
            # Pages stay resident for as long as their mapping, so each load has its own.
            contents = _load(path, label, True, lambda tensor, _: tensor)
            return _to_numpy(reduce(getitem, keys, contents))

        return LazyArray(_to_numpy(tensor[:0]).dtype, tuple(tensor.shape), load)

    return _load(path, label, use_mmap, create_lazy_array)


def write_torch_file(fields: Mapping[str, Any], file: BinaryIO) -> None:
    _import_torch().save(to_torch(fields), file)


def to_torch(value: Any) -> Any:
    """Convert each array, also in nested mappings, to a tensor that shares its memory."""
    if isinstance(value, Mapping):
        return {key: to_torch(item) for key, item in value.items()}
    return _import_torch().from_numpy(value) if isinstance(value, np.ndarray) else value


def _load(path: Path, label: str, use_mmap: bool, convert: Callable[[Any, _KeyPath], Any]) -> Any:
    """Apply `convert` to each tensor in the file's nested dicts. Scalars become numbers."""
    torch = _import_torch()

    def convert_nested(value: Any, keys: _KeyPath) -> Any:
        if isinstance(value, dict):
            return {key: convert_nested(item, (*keys, key)) for key, item in value.items()}
        if not isinstance(value, torch.Tensor):
            return value
        return convert(value, keys) if value.ndim else value.item()

    try:
        return convert_nested(torch.load(path, "cpu", weights_only=True, mmap=use_mmap), ())
    except Exception as error:  # a corrupt pickle can raise any exception
        required_global = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and required_global:
            raise InvalidSpec(
                f"{label}: loading it would run code ({required_global[1]:.80}), which is refused; "
                "save only tensors, numbers, lists and dicts"
            ) from None
        raise InvalidSpec(
            f"{label}: truncated, or not a file of torch.save ({type(error).__name__}); copy or "
            "download it again"
        ) from None


def _supports_mmap(path: Path) -> bool:
    """The legacy format cannot be mapped, and mapping a compressed entry gives wrong values."""
    try:
        with zipfile.ZipFile(path) as archive:
            return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return False


def _to_numpy(tensor: Any) -> NDArray[Any]:
    if tensor.is_floating_point() and tensor.dtype != _import_torch().float16:
        tensor = tensor.float()
    array: NDArray[Any] = tensor.detach().numpy()
    return array


def _import_torch() -> ModuleType:
    try:
        import torch
    except ModuleNotFoundError:
        raise Unavailable(
            "torch is not installed, and .pt files and tensors need it; run pip install torch, "
            "or use NumPy or a .safetensors file"
        ) from None
    return torch
