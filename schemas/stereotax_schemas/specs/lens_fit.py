"""The request to fit a Jacobian lens."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from stereotax_schemas import limits
from stereotax_schemas.specs.base import Int, to_list
from stereotax_schemas.specs.experiment import Request
from stereotax_schemas.specs.prompts import Text
from stereotax_schemas.specs.selectors import Layers


class LensFit(Request):
    """Fits a Jacobian lens: the mean Jacobian of the last block's output on earlier ones."""

    texts: Annotated[
        list[Text], Field(min_length=1, max_length=limits.CELLS), BeforeValidator(to_list)
    ]
    """General prose. A text with no valid position is skipped, and counted as such."""
    layers: Layers = "all"
    """The source layers. A band or `"all"` leaves out the last block, which is the target."""
    max_tokens: Annotated[Int, Field(ge=2)] = 128
    """Each text is truncated to this many tokens."""
    skip_first: Annotated[Int, Field(ge=0)] = 16
    """Leading positions that are neither sources nor targets. Nor is the last position."""
    bos: Literal["auto", "always", "never"] = "auto"
    """Whether each text starts with a beginning-of-text token. `auto` follows the tokenizer."""
