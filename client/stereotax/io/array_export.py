"""The `to` parameter of `Lab.download` and `Result.array`: NumPy, torch, or also a file."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from shutil import copyfileobj
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from stereotax.io.arrays import read_arrays, to_safetensors
from stereotax.io.files import open_atomic
from stereotax.io.torch_files import to_torch
from stereotax_schemas.errors import InvalidSpec

Destination = str | os.PathLike[str]
"""`"numpy"`, `"torch"`, or the path of a `.npy` or `.safetensors` file."""


def export_arrays(arrays: Mapping[str, NDArray[Any]], to: Destination) -> dict[str, Any]:
    """Return the arrays, as tensors for `"torch"`. If `to` is a path, also write them there."""
    path = _parse_destination(to)
    if path is None:
        return dict(to_torch(arrays) if to == "torch" else arrays)
    is_npy = path.suffix.lower() == ".npy"
    if is_npy and len(arrays) != 1:
        raise InvalidSpec(f"to: a .npy file holds one array, not {len(arrays)}; use .safetensors")
    with _open_destination(path) as file:
        if is_npy:
            np.save(file, next(iter(arrays.values())))
        else:
            file.writelines(to_safetensors(arrays, {}))
    return dict(arrays)


def export_artifact(source: IO[bytes], to: Destination) -> dict[str, Any]:
    """Like `export_arrays`, but a `.safetensors` file is an exact copy. Reads `source` once."""
    path = _parse_destination(to)
    if path is None or path.suffix.lower() == ".npy":
        return export_arrays(read_arrays(source), to)
    with _open_destination(path) as file:
        copyfileobj(source, file)
        file.seek(0)
        return read_arrays(file)


def _parse_destination(to: Destination) -> Path | None:
    if to in ("numpy", "torch"):
        return None
    path = Path(to).expanduser()
    if path.suffix.lower() not in (".npy", ".safetensors"):
        raise InvalidSpec(f'to: expected "numpy", "torch", a .npy or a .safetensors file, not {to}')
    return path


@contextmanager
def _open_destination(path: Path) -> Iterator[BinaryIO]:
    try:
        with open_atomic(path) as file:
            yield file
    except OSError as error:
        raise InvalidSpec(f"to: cannot write {path}: {error.strerror}") from None
