"""Checks that the sites inside a block are the tensors that their names say."""

import torch
from torch import Tensor

from stereotax_schemas.specs.selectors import Site
from stereotax_worker.models.adapter import QKV_SITES, ModelAdapter
from stereotax_worker.models.architectures import UnsupportedArchitectureError
from stereotax_worker.models.instrumentation import LocalCallbacks

_MIN_COSINE = 0.999
_SITE_ORDER: tuple[Site, ...] = (*QKV_SITES, "heads", "attn_out", "neurons", "mlp_out")


@torch.inference_mode()
def find_missing_sites(adapter: ModelAdapter) -> tuple[Site, ...]:
    """The sites that fail their check. It zeroes part of each in the first and the last block."""
    layers = {0, adapter.layer_count - 1}
    missing = tuple(
        site
        for site in (*QKV_SITES, "heads", "neurons")
        if not getattr(adapter.architecture, site)
        or not all(_is_site_correct(adapter, layer, site) for layer in layers)
    )
    order = [
        site for site in _run_block(adapter, 0, "resid", slice(0)).sites if site not in missing
    ]
    if order != [site for site in _SITE_ORDER if site not in missing]:
        raise UnsupportedArchitectureError(f"its blocks compute their sites in the order {order}")
    return missing


def _is_site_correct(adapter: ModelAdapter, layer: int, site: Site) -> bool:
    if site == "neurons":  # without them, the MLP's output is a constant
        probe = _run_block(adapter, layer, site, slice(None))
        first, second = probe.activations["mlp_out"]
        return probe.activations[site].shape[1] == adapter.neuron_count and first.equal(second)
    clean = _run_block(adapter, layer, site, slice(0))
    if site == "heads":
        expected_heads = clean.attention_output[:, :, : adapter.value_dim].flatten(1)
        return clean.activations[site].equal(expected_heads)
    head_count = clean.attention_inputs[QKV_SITES.index(site)].shape[1]
    if clean.activations[site].shape[1] != head_count * adapter.value_dim:
        return False
    # Two layouts of a fused projection may agree on one of these heads, but not on both.
    return all(_is_head_correct(adapter, layer, site, head, clean) for head in {0, head_count - 1})


def _is_head_correct(
    adapter: ModelAdapter, layer: int, site: Site, head: int, clean: "_SiteProbe"
) -> bool:
    """Whether zeroing the head at `site` zeroes only that head of that input of attention.

    A norm over all heads may rescale the others.
    """
    coordinates = slice(head * adapter.head_dim, (head + 1) * adapter.head_dim)
    actual = _run_block(adapter, layer, site, coordinates).attention_inputs
    expected = [tensor.clone() for tensor in clean.attention_inputs]
    edited, zeroed = actual.pop(QKV_SITES.index(site)), expected.pop(QKV_SITES.index(site))
    zeroed[:, head] = 0
    if edited[:, head].any() or not all(map(torch.equal, actual, expected)):
        return False
    cosines = torch.cosine_similarity(edited.flatten(1).float(), zeroed.flatten(1).float())
    return edited.shape[1] == 1 or bool(cosines.min() > _MIN_COSINE)


class _SiteProbe(LocalCallbacks):
    """Zeroes some coordinates of one site, and records every site and attention's tensors."""

    def __init__(self, adapter: ModelAdapter, site: Site, coordinates: slice) -> None:
        self._adapter, self._site, self._coordinates = adapter, site, coordinates
        self.sites: list[Site] = []
        self.activations: dict[Site, Tensor] = {}

    def run_hook(self, site: Site, activation: Tensor) -> None:
        self.sites.append(site)
        view = self._adapter.select_site(site, activation)
        self.activations[site] = packed = view.flatten(1).clone()
        if site == self._site:
            packed[:, self._coordinates] = 0
            view.copy_(packed.view(view.shape))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.attention_inputs = [tensor.clone() for tensor in (query, key, value)]
        self.attention_output = super().attend(query, key, value)
        return self.attention_output


def _run_block(adapter: ModelAdapter, layer: int, site: Site, coordinates: slice) -> _SiteProbe:
    probe = _SiteProbe(adapter, site, coordinates)
    hidden_states, *rotary = adapter.create_block_inputs(layer, 2)
    adapter.run_block(layer, hidden_states, rotary, probe)
    return probe
