"""Hooks: functions that read or edit an activation, run by an nnsight trace.

A hook index identifies one site of one layer, and ascends in execution order:
`hook_index = layer * HOOKS_PER_LAYER + slot`. A layer's first slot is the residual stream that
enters its block, so the site `resid` of layer i has the first slot of layer i + 1.
"""

from collections.abc import Callable, Mapping, Sequence

from nnsight import NNsight
from torch import Tensor, nn

from stereotax_schemas.specs.selectors import Site

Hook = Callable[[Tensor], None]
"""Receives the packed activation [rows, site_width], and may modify it in place."""

RESIDUAL, QUERY, KEY, VALUE, ATTENTION, HEADS, ATTN_OUT, NEURONS, MLP_OUT = range(9)
HOOKS_PER_LAYER = 9

MIXER_INPUT_SLOTS = (RESIDUAL, KEY, VALUE)
"""An edit at these slots reaches later positions in its own layer; any other, in the next."""

_SLOTS: dict[Site, int] = {
    "q": QUERY,
    "k": KEY,
    "v": VALUE,
    "heads": HEADS,
    "attn_out": ATTN_OUT,
    "neurons": NEURONS,
    "mlp_out": MLP_OUT,
}
_SITES = {slot: site for site, slot in _SLOTS.items()}


def get_hook_slot(site: Site) -> int:
    return _SLOTS.get(site, RESIDUAL)


def get_hook_index(site: Site, layer: int) -> int:
    return (layer + (site == "resid")) * HOOKS_PER_LAYER + get_hook_slot(site)


def get_site(hook_index: int) -> Site:
    return _SITES.get(hook_index % HOOKS_PER_LAYER, "resid" if hook_index else "embed")


def get_attention_hook_index(layer: int) -> int:
    return layer * HOOKS_PER_LAYER + ATTENTION


def get_next_attention_hook_index(hook_index: int) -> int:
    """Where an edit at `hook_index` first reaches later positions."""
    layer, slot = divmod(hook_index, HOOKS_PER_LAYER)
    return get_attention_hook_index(layer + (slot not in MIXER_INPUT_SLOTS))


class HookInstaller:
    """An identity module for each hook index, which a forward pass calls with the activation.

    nnsight wraps these and not the blocks, so that its wrappers stay out of compiled code.
    """

    def __init__(self, layer_count: int) -> None:
        hook_count = layer_count * HOOKS_PER_LAYER + 1
        self.modules = [nn.Identity() for _ in range(hook_count)]
        self._envoy = NNsight(nn.ModuleList(self.modules))

    def trace(self, forward: Callable[[], None], hooks: Mapping[int, Sequence[Hook]]) -> None:
        """Run `forward`, which must call `modules[i]` for each index i of `hooks`, ascending."""
        if not hooks:
            forward()
            return
        with self._envoy.trace(None, fn=lambda _: forward()):
            self._run_hooks(hooks)

    def _run_hooks(self, hooks: Mapping[int, Sequence[Hook]]) -> None:
        for hook_index in sorted(hooks):
            activation = self._envoy[hook_index].output
            for hook in hooks[hook_index]:
                hook(activation)
