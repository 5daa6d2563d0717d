"""The width and the layers that a vector must have at the site where it is used."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.selectors import Site


class SiteSelection(NamedTuple):
    """A site, or some of its heads."""

    site: Site
    heads: tuple[int, ...] | None = None

    def get_width(self, info: ModelInfo) -> int:
        return len(self.heads) * info.head_dim if self.heads else info.get_site_width(self.site)

    def get_coordinates(self, info: ModelInfo) -> list[int]:
        """The indices that the selected heads occupy in the site's last dimension."""
        return [head * info.head_dim + i for head in self.heads or () for i in range(info.head_dim)]

    def check_width(self, width: int, info: ModelInfo, path: str) -> None:
        site_width = info.get_site_width(self.site)
        if width not in (site_width, self.get_width(info)):
            hint = f", or {self.get_width(info)} for the chosen heads" if self.heads else ""
            raise InvalidSpec(
                f'{path}: the vector has width {width}, but the site "{self.site}" needs '
                f"{site_width} values{hint}"
            )


def find_layer_indices(
    available_layers: Iterable[int], layers: Sequence[int], info: ModelInfo, path: str
) -> list[int]:
    """The index of each of `layers` in `available_layers`, whose items may be negative."""
    indices: dict[int, int] = {}
    for index, layer in enumerate(available_layers):
        if indices.setdefault(info.resolve_layer(layer, path), index) != index:
            raise InvalidSpec(f"{path}: layer {info.resolve_layer(layer, path)} is given twice")
    for layer in layers:
        if layer not in indices:
            raise InvalidSpec(
                f"{path}: nothing is given for layer {layer}, only for {sorted(indices)}; "
                "add it, use other layers, or take another layer's value with from_layer"
            )
    return [indices[layer] for layer in layers]
