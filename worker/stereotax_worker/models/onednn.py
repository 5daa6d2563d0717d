"""Matrix products by oneDNN, on pre-packed weights, where that is faster."""

from functools import cache, partial
from itertools import product
from time import thread_time
from timeit import timeit
from typing import Any, cast

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stereotax_schemas.errors import InvalidSpec


class PackedLinear(nn.Module):
    """`nn.Linear` in float32 on a CPU."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return cast(Tensor, _Differentiable.apply(x, self))  # type: ignore[no-untyped-call]
        return _compute_linear(x, self.packed, self.bias)


class _Differentiable(torch.autograd.Function):
    """A `PackedLinear` with a gradient for its input, which `torch.vmap` can batch."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        ctx.packed = layer.packed
        return _compute_linear(x, layer.packed, layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Unpacking costs as much as some 50 rows of the product, so no transposed copy is kept.
        return _compute_linear(gradient, ctx.packed.to_dense().T), None


def onednn_bmm(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm` for a few large matrices."""
    return torch.stack([_compute_linear(a, b.T) for a, b in zip(left, right, strict=True)])


def onednn_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *, scale: float) -> Tensor:
    """`scaled_dot_product_attention`, a head at a time where a head has many scores."""
    if q.shape[2] * k.shape[2] < 2**17:
        return nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    # On strided matrices oneDNN takes a loop that is a thousand times slower.
    q, k, v = (q * scale).contiguous(), k.contiguous(), v.contiguous()
    mask, mixed = mask.expand(*q.shape[:2], -1, -1), torch.empty_like(q)
    for index in product(*map(range, q.shape[:2])):
        scores = _compute_linear(q[index], k[index]).add_(mask[index])
        mixed[index] = _compute_linear(torch.softmax(scores, -1, out=scores), v[index].T)
    return mixed


def _compute_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""))


def _batch_linear(_: Any, axes: Any, x: Tensor, *constants: Any) -> tuple[Tensor, int]:
    return torch.ops.mkldnn._linear_pointwise(x.movedim(axes[0], 0), *constants), 0


_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
if _HAS_ONEDNN:
    torch.library.register_vmap("mkldnn::_linear_pointwise", _batch_linear)
ONEDNN_OFFERED = _HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
"""With AVX2 its products are hardly faster than torch's, and round worse than the engine allows."""


def select_kernels(name: str, device: torch.device, dtype: torch.dtype) -> str:
    if name not in ("auto", "torch", "onednn"):
        raise InvalidSpec(f'kernels: "{name}" is unknown; choose from auto, torch, onednn')
    is_supported = device.type == "cpu" and dtype == torch.float32 and ONEDNN_OFFERED
    if name == "onednn" and not is_supported:
        raise InvalidSpec('kernels: "onednn" needs float32 on a CPU with AVX-512; use "auto"')
    if name == "auto":
        return "onednn" if is_supported and _is_packing_faster() else "torch"
    return name


def pack_linears(root: nn.Module) -> None:
    """Replace every linear layer under `root`. The unpacked weights are released."""
    for name, child in list(root.named_children()):
        if isinstance(child, nn.Linear):
            setattr(root, name, PackedLinear(child.weight, child.bias))
        elif isinstance(child, Conv1D):
            setattr(root, name, PackedLinear(child.weight.T, child.bias))
        else:
            pack_linears(child)


@cache
def _is_packing_faster() -> bool:
    """Measured by one thread's own time, so that a busy machine does not change the answer."""
    x, weight = torch.ones(256, 1024), torch.ones(1024, 1024)
    products = partial(PackedLinear(weight, None), x), partial(nn.functional.linear, x, weight)
    # `torch.set_num_threads` would leave fused attention on small tiles several times slower.
    with threadpool_limits(1):
        rounds = [[timeit(f, timer=thread_time, number=1) for f in products] for _ in range(8)]
    with_packing, without = map(min, zip(*rounds, strict=True))
    return bool(with_packing < 0.85 * without)
