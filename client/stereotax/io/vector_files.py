"""Converts a file of vectors (.npy, .npz, .pt or .gguf) to the safetensors that a lab stores."""

import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from stereotax.io.arrays import to_safetensors
from stereotax.io.files import FileContent
from stereotax.io.torch_files import read_torch_file
from stereotax_schemas.errors import InvalidSpec

_GGUF_TENSOR = re.compile(r"direction\.(\d+)")


def read_vector_file(path: Path, layers: Mapping[str, Sequence[int]]) -> FileContent:
    """The suffix selects the format; an unknown one means safetensors. Runs no code from the file.

    `layers` lists, under an array's name, the layer of each of its rows.
    """
    try:
        with path.open("rb") as file:
            if (read := _READERS.get(path.suffix.lower())) is None:
                if layers:
                    raise InvalidSpec("layers: a safetensors file lists them in its metadata")
                if path.is_file():
                    return FileContent.from_path(path)
                data = file.read()  # a pipe can be read only once
                return FileContent(len(data), lambda: [data])
        contents = read(path)
    except OSError as error:
        raise InvalidSpec(f"tensors: cannot read {path}: {error.strerror}") from None
    arrays, row_layers = {}, dict(layers)
    for keys, value in _find_arrays(contents, ()):
        name = ".".join(keys) or path.stem
        if name in arrays:
            raise InvalidSpec(f'{path}: two arrays have the name "{name}"; rename one')
        if isinstance(value, Mapping):
            if name in layers:
                raise InvalidSpec(f'layers: {path} already gives the layers of "{name}"; remove it')
            row_layers[name], value = list(value), list(value.values())
        arrays[name] = _stack_rows(value, path, name) if isinstance(value, list | tuple) else value
    if not arrays:
        raise InvalidSpec(f"{path}: contains no array of numbers; save a tensor, or a dict of them")
    return to_safetensors(arrays, row_layers)


def _find_arrays(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each array, list of arrays or dict from layer to array, with the keys that lead to it.

    Other values, such as a model's name or a scalar, are skipped.
    """
    if isinstance(value, Mapping):
        if value and all(type(key) is int and _is_array(row) for key, row in value.items()):
            yield keys, value
        else:
            for key, child in value.items():
                yield from _find_arrays(child, (*keys, str(key)))
    elif _is_array(value) or (isinstance(value, list | tuple) and any(map(_is_array, value))):
        yield keys, value


def _is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0


def _stack_rows(rows: Sequence[Any], path: Path, name: str) -> list[Any]:
    """Each row as [width], without the batch and position axes that a hook's output keeps."""
    shapes = {tuple(getattr(row, "shape", ())) for row in rows}
    shape = next(iter(shapes))
    if len(shapes) > 1 or np.prod(shape) != shape[-1]:
        raise InvalidSpec(
            f'{path}: the entries of "{name}" have the shapes {sorted(map(list, shapes))!s:.80}; '
            "save one [width] vector for each layer"
        )
    return [row.reshape(-1) for row in rows]


def _read_npy(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InvalidSpec(f"{path}: not a .npy file of numbers ({error}); use np.save") from None


def _read_npz(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name: np.asarray(array) for name, array in archive.items()}
    except (ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise InvalidSpec(f"{path}: not a .npz file of numbers ({error}); use np.savez") from None
    return {name: array for name, array in arrays.items() if array.dtype.kind not in "SU"}


def _read_torch(path: Path) -> Any:
    return read_torch_file(path, str(path))


def _read_gguf(path: Path) -> dict[int, NDArray[Any]]:
    """A control vector. llama.cpp adds `direction.N` to the output of block N, counted from 0."""
    from gguf import GGUFReader, dequantize

    try:
        tensors = GGUFReader(path).tensors
        rows = {}
        for tensor in tensors:
            if not (match := _GGUF_TENSOR.fullmatch(tensor.name)):
                raise InvalidSpec(
                    f'{path}: has the tensor "{tensor.name:.80}", so it is not a control vector, '
                    'whose tensors are "direction.LAYER"'
                )
            rows[int(match[1])] = np.array(dequantize(tensor.data, tensor.tensor_type))
    except (ValueError, IndexError, KeyError, NotImplementedError) as error:
        raise InvalidSpec(f"{path}: truncated, or not a GGUF file ({error!s:.100})") from None
    return dict(sorted(rows.items()))


_READERS: dict[str, Callable[[Path], Any]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".pt": _read_torch,
    ".pth": _read_torch,
    ".gguf": _read_gguf,
}
