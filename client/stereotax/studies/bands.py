"""Layer bands: the ranges of layers that a study edits or reads."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import ModelInfo

Band = Literal["all", "early", "workspace", "late"]

_PUBLISHED_LAYER_COUNT = 25


def compute_depth(layer: Any, n_layers: int) -> Any:
    """Convert a layer index, or a column of them, to a depth from 0 (first) to 100 (last)."""
    return 100 * layer / (n_layers - 1)


def select_band(
    model: ModelInfo, name: Band, published: bool, fitted_layers: Collection[int] | None = None
) -> list[int]:
    """Return the band's layers, restricted to `fitted_layers` and to the `published` layer grid."""
    layers = set(model.resolve_layers(name, "band"))
    if published:
        last_step = _PUBLISHED_LAYER_COUNT - 1
        layers &= {round(step * (model.n_layers - 2) / last_step) for step in range(last_step + 1)}
    if not layers:
        raise InvalidSpec(f'published: the grid has no layer in the band "{name}" of {model.name}')
    if fitted_layers is not None and not (layers := layers & set(fitted_layers)):
        raise InvalidSpec(
            f'lens: none of its layers {list(fitted_layers)} is in the band "{name}"; '
            "use a lens of more layers"
        )
    return sorted(layers)


def select_middle_layer(workspace: Sequence[int]) -> int:
    return workspace[len(workspace) // 2]


def select_half_band(workspace: Sequence[int]) -> list[int]:
    """Return the middle half of the `workspace` layers."""
    if len(workspace) < 2:
        raise InvalidSpec(
            f"model: its workspace is the one layer {workspace[0]}, which has no half; "
            "use a deeper model"
        )
    start = len(workspace) // 4
    return list(workspace[start : start + len(workspace) // 2])
