"""A vector, together with the site, layers and positions at which its value is needed."""

from typing import NamedTuple

from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.selectors import Selector
from stereotax_schemas.validation.binding import Basis, SwapVectors, VectorNode
from stereotax_schemas.validation.sites import SiteSelection
from stereotax_worker.models.prompt_table import TokenizedPrompt

Selections = tuple[tuple[Selector, tuple[int, ...]], ...]
"""Selectors, each with the positions that it selects in one prompt."""


class LesionFill(NamedTuple):
    """The values that lesioned units are set to."""

    kind: str
    reference: tuple[TokenizedPrompt, ...]
    has_default_reference: bool


class TargetPositions(NamedTuple):
    prompt: TokenizedPrompt
    selections: Selections

    @property
    def positions(self) -> list[int]:
        return [position for _, positions in self.selections for position in positions]


class VectorRequest(NamedTuple):
    vector: VectorNode | LesionFill
    site_selection: SiteSelection
    layers: tuple[int, ...]
    target: TargetPositions | None
    """None unless the vector varies by position."""
    normalize: bool = False

    @property
    def position_count(self) -> int:
        """The number of values at each layer."""
        return sum(len(positions) for _, positions in self.target.selections) if self.target else 1

    def estimate_bytes(self, info: ModelInfo) -> int:
        """Bytes of its value in a chunk."""
        entry_count = len(self.layers) * self.position_count
        return entry_count * estimate_entry_bytes(self.vector, self.site_selection, info)


def varies_by_position(vector: VectorNode | LesionFill) -> bool:
    return vector.kind == "resample" if isinstance(vector, LesionFill) else vector.is_per_position


def estimate_entry_bytes(
    vector: VectorNode | LesionFill, site_selection: SiteSelection, info: ModelInfo
) -> int:
    """Bytes of the value at one layer and position: float32, on the host and on the device."""
    rank = 1
    if isinstance(vector, VectorNode) and isinstance(vector.spec, Basis | SwapVectors):
        rank = len(vector.basis) + 2 * isinstance(vector.spec, SwapVectors)
    return 2 * 4 * rank * info.get_site_width(site_selection.site)
