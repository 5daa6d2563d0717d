"""The layout of a lens artifact: its tensor keys and its metadata."""

from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.tensor_files import parse_tensor_shapes
from stereotax_schemas.version import FORMAT, check_format

PERMUTATION_KEY = "permutation"
"""An optional tensor, int64 [vocabulary]: token t is scored by logit `permutation[t]`."""


def get_matrix_key(layer: int) -> str:
    """The key of a tensor [width, width], whose rows are output dimensions."""
    return f"J/{layer}"


def get_bias_key(layer: int) -> str:
    """The key of an optional tensor [width], added after the matrix."""
    return f"bias/{layer}"


class LensInfo(BaseModel):
    """A lens's description, stored as JSON under its artifact's metadata key `lens`."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    format: int = FORMAT
    method: Literal["jacobian", "tuned"] = "jacobian"
    control: Literal["random", "permuted"] | None = None
    layers: tuple[int, ...]
    """Ascending."""
    width: int
    n_prompts: int | None = None
    model: str | None = None
    revision: str | None = None
    """The revision of the model that it was fitted on. A published file has none."""
    max_tokens: int | None = None
    skip_first: int | None = None
    bos: Literal["always", "never"] | None = None
    """Whether a beginning-of-text token was put before each text."""
    dtype: str | None = None
    """The dtype that the fit ran in: the model's, or float32 if that is inaccurate."""
    agreement: dict[int, float] = Field(default_factory=dict)
    """By layer: how far the fits on two halves of the prompts agree."""
    seed: int | None = None
    """The seed of a control lens."""
    source: str | None = None
    """The file that it was loaded from. Its model is then the one that it was loaded for."""
    merged_from: tuple[str, ...] = ()
    """A fingerprint of each fit that was merged into it, so that none is counted twice."""
    text_hashes: tuple[str, ...] = Field(default=(), repr=False)
    """A hash of each used text's tokens, so that a merge counts none twice."""

    def to_metadata(self) -> dict[str, str]:
        return {"lens": self.model_dump_json()}

    @classmethod
    def from_header(cls, header: bytes, path: str) -> Self:
        """Read a safetensors `header`, and check that it lists a matrix for each of `layers`."""
        shapes, metadata = parse_tensor_shapes(header)
        try:
            info = cls.model_validate_json(metadata["lens"])
        except (KeyError, ValidationError):
            raise InvalidSpec(
                f"{path}: the artifact is not a lens; fit one, or load one with load_lens"
            ) from None
        check_format(info.format, "the lens")
        if not info.layers or list(info.layers) != sorted(set(info.layers)) or info.layers[0] < 0:
            raise InvalidSpec(f"{path}: the lens's layers {info.layers} must ascend from 0 or more")
        for layer in info.layers:
            matrix_shape, bias_shape = (
                shapes.get(get_matrix_key(layer)),
                shapes.get(get_bias_key(layer), [info.width]),
            )
            if matrix_shape != [info.width] * 2 or bias_shape != [info.width]:
                raise InvalidSpec(
                    f"{path}: layer {layer} of the lens is missing, or not of width {info.width}"
                )
        return info

    def check_model(self, model: ModelInfo, path: str) -> None:
        """Raise `InvalidSpec` if the lens's width, revision or layers do not match `model`."""
        if self.width != model.width:
            raise InvalidSpec(
                f"{path}: the lens has width {self.width}, but {model.name} has {model.width}; "
                "use a lens of this model"
            )
        if self.revision and not model.has_revision(self.revision):
            raise InvalidSpec(
                f"{path}: the lens was fitted for {self.model} (revision {self.revision:.12}), "
                f"not for {model.name} (revision {model.revision:.12}); fit one for this model"
            )
        if self.layers[-1] >= model.n_layers:
            raise InvalidSpec(
                f"{path}: the lens has layer {self.layers[-1]}, but {model.name} has only "
                f"{model.n_layers} layers; use a lens of this model"
            )


class ListedLens(BaseModel):
    """A stored lens."""

    artifact: str
    owner: str
    written: datetime
    info: LensInfo
