"""Single tensors of a safetensors artifact, for torch."""

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.tensor_files import TensorFile, build_header


def read_tensor(file: TensorFile, key: str, path: str) -> Tensor:
    """`path` is the spec's field that an error names."""
    layout, data = file.read(key)
    try:
        return load(build_header([layout], {}) + data)[key]
    except (SafetensorError, KeyError) as error:
        raise InvalidSpec(
            f"{path}: torch cannot read this {layout.dtype} tensor: {error}"
        ) from None
