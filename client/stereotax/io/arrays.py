"""Conversion between NumPy arrays and safetensors files, the format of artifacts."""

import json
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stereotax.io.files import FileContent
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.tensor_files import TensorFile, TensorLayout, build_header

_NUMPY_DTYPES = {"BOOL": "?", "C64": "<c8", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}
_SAFETENSORS_DTYPES = {np.dtype(code): name for name, code in _NUMPY_DTYPES.items()}


@dataclass(frozen=True)
class LazyArray:
    """An array that is read or computed by each call of `load`, and is not cached."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    load: Callable[[], NDArray[Any]]

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> "LazyArray":
        return cls(array.dtype, array.shape, lambda: array)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def map(self, function: Callable[[NDArray[Any]], Any], dtype: DTypeLike) -> "LazyArray":
        """Apply a `function` that keeps the shape, and cast its result to `dtype`."""
        return LazyArray(
            np.dtype(dtype), self.shape, lambda: np.asarray(function(self.load()), dtype)
        )


def serialize_arrays(arrays: Mapping[str, LazyArray], metadata: Mapping[str, str]) -> FileContent:
    """A safetensors file, which loads one array at a time while it is iterated."""
    # Descending item size aligns every tensor.
    items = sorted(arrays.items(), key=lambda item: (-item[1].dtype.itemsize, item[0]))
    layouts = [
        TensorLayout(name, _SAFETENSORS_DTYPES[array.dtype], array.shape, array.nbytes)
        for name, array in items
    ]
    header = build_header(layouts, metadata)

    def iter_parts() -> Iterator[bytes | memoryview]:
        yield header
        for _, array in items:
            yield array.load().ravel().view(np.uint8).data

    return FileContent(len(header) + sum(layout.byte_count for layout in layouts), iter_parts)


def to_safetensors(tensors: Mapping[str, Any], layers: Mapping[str, Sequence[int]]) -> FileContent:
    """Validate and serialize a user's arrays, lists or torch tensors.

    `layers` gives the layer of each row, for some of the `[n, width]` tensors.
    """
    arrays = {name: LazyArray.from_array(_to_array(name, value)) for name, value in tensors.items()}
    metadata = {}
    for name, indices in layers.items():
        if name not in arrays or arrays[name].shape[:-1] != (len(indices),):
            raise InvalidSpec(
                f'layers: {len(indices)} layers need a tensor "{name}" of shape '
                f"[{len(indices)}, width]"
            )
        metadata[f"layers/{name}"] = json.dumps(list(map(operator.index, indices)))
    return serialize_arrays(arrays, metadata)


def open_arrays(file: IO[bytes]) -> dict[str, LazyArray]:
    """The tensors of a valid safetensors file, in file order. `file` must stay open."""
    tensors = TensorFile(file)
    return {
        name: LazyArray(
            _get_dtype(layout), tuple(layout.shape), partial(_read_array, tensors, name)
        )
        for name in tensors.names
        for layout in [tensors.get_layout(name)]
    }


def read_arrays(file: IO[bytes]) -> dict[str, NDArray[Any]]:
    tensors = TensorFile(file)
    return {name: _read_array(tensors, name) for name in tensors.names}


def _read_array(tensors: TensorFile, name: str) -> NDArray[Any]:
    """Decode block by block into the result, so that no second copy is ever in memory."""
    layout = tensors.get_layout(name)
    array = np.zeros(layout.shape, _get_dtype(layout))
    target = array.reshape(-1)
    if layout.dtype == "BF16":  # the upper half of a little-endian float32
        target = target.view("<u2")[1::2]
    start = 0
    for block in tensors.iter_blocks(name):
        values = np.frombuffer(block, target.dtype)
        target[start : start + len(values)] = values
        start += len(values)
    return array


def _get_dtype(layout: TensorLayout) -> np.dtype[Any]:
    """NumPy has no bfloat16, so that is read as float32."""
    code = _NUMPY_DTYPES.get("F32" if layout.dtype == "BF16" else layout.dtype)
    if code is None:
        raise InvalidSpec(
            f"artifact: the tensor {layout.name!r} is {layout.dtype}, which NumPy does not support"
        )
    return np.dtype(code)


def _convert_torch_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_convert_torch_tensors(item) for item in value]
    # A tensor may be on any device, and in bfloat16.
    return value.detach().cpu().float().numpy() if hasattr(value, "detach") else value


def _to_array(name: str, value: Any) -> NDArray[Any]:
    if name == "__metadata__":
        raise InvalidSpec('tensors: safetensors reserves the name "__metadata__"; choose another')
    if not isinstance(name, str):
        raise InvalidSpec(
            f"tensors: the name {name!r} is not a string; for one vector per layer, give one array "
            '{"v": rows} and layers={"v": [...]}'
        )
    try:
        array = np.asarray(_convert_torch_tensors(value))
        dtype = array.dtype.newbyteorder("=") if array.dtype.kind == "f" else np.dtype(np.float32)
        # A cast would parse strings, and drop an imaginary part.
        if array.dtype.kind not in "fiub" or dtype not in _SAFETENSORS_DTYPES:
            raise TypeError(f"its dtype is {array.dtype}")
        return np.ascontiguousarray(array, dtype)
    except (TypeError, ValueError) as error:
        raise InvalidSpec(f"tensors.{name}: expected an array of numbers ({error})") from None
