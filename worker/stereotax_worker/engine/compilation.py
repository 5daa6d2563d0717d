"""Compiles a function of tensors once, for every size of its dynamic dimensions.

The function is traced to a graph of ATen operators, which TorchInductor compiles and caches on
disk. Unlike `torch.compile`, the result never recompiles, and evaluates no guards on Python objects
when it is called. Tracing at this level also captures `torch.autograd.grad` and `torch.vmap`.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_INDUCTOR_OPTIONS = {"deterministic": True}  # reductions tuned by timing would round unrepeatably


def use_persistent_cache() -> None:
    """Keep compiled code in the user's cache directory, unless they have chosen another."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    # Importing torch's compiler sets the variable to its default, which is a temporary directory.
    if cache_dir() == default_cache_dir():
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        with suppress(OSError):  # with a read-only home, the temporary directory stays
            (directory := cache_home / "stereotax" / "compiled").mkdir(parents=True, exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory)


def compile_function(
    function: Callable[..., Any],
    create_inputs: Callable[[int], Sequence[Tensor]],
    typical_size: int,
) -> Callable[..., Any]:
    """Compile `function`, which takes contiguous tensors and returns a tensor, a tuple or None.

    The kernels are tuned for `create_inputs(typical_size)`. Its dimensions that differ from those
    of `create_inputs(1)` are dynamic; those of equal size must be equal in every call. Sizes that
    break an assumption of the compiler, such as 32-bit indexing, are passed to `function` itself.
    """
    # These take seconds to import, which an eager worker need not spend.
    from sympy import Integer
    from torch._guards import TracingContext, tracing
    from torch._inductor import standalone_compile
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    shape_env = ShapeEnv()
    fake_mode = FakeTensorMode(shape_env=shape_env)
    fake_inputs: list[Any] = []
    returns_tensor = False

    def return_tuple(*arguments: Tensor) -> tuple[Tensor, ...]:
        nonlocal returns_tensor
        result = function(*arguments)
        returns_tensor = isinstance(result, Tensor)
        return (result,) if returns_tensor else result or ()

    with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for small, typical in zip(create_inputs(1), create_inputs(typical_size), strict=True):
            sizes = zip(small.shape, typical.shape, strict=True)
            kinds = [DimDynamic.STATIC if a == b else DimDynamic.DUCK for a, b in sizes]
            example = torch.empty(typical.shape, dtype=typical.dtype, device=typical.device)
            context: Any = StatelessSymbolicContext(kinds)
            fake_inputs.append(fake_mode.from_tensor(example, symbolic_context=context))
        dimensions = {
            size.node.expr: (index, dimension)
            for index, tensor in enumerate(fake_inputs)
            for dimension, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt)
        }
        graph = make_fx(return_tuple, tracing_mode="symbolic")(*fake_inputs)
        with tracing(TracingContext(fake_mode)):
            compiled: Any = standalone_compile(
                graph,
                fake_inputs,
                dynamic_shapes="from_tracing_context",
                options={"config_patches": _INDUCTOR_OPTIONS},
            )
    if any(shape_env.replace(symbol) != symbol for symbol in dimensions):
        raise ValueError("the traced graph depends on the size of a dynamic dimension")
    guards = [guard.expr for guard in shape_env.guards]

    @lru_cache(4096)
    def is_supported(*sizes: int) -> bool:
        # The tracer assumes sizes of at least 2. Its kernels also hold for 1, which is checked.
        values = {s: Integer(max(size, 2)) for s, size in zip(dimensions, sizes, strict=True)}
        return 0 not in sizes and all(guard.xreplace(values) for guard in guards)

    def run_compiled(*arguments: Tensor) -> Any:
        if not is_supported(*(arguments[i].shape[axis] for i, axis in dimensions.values())):
            return function(*arguments)
        outputs = compiled(*arguments)
        return outputs[0] if returns_tensor else outputs

    return run_compiled


@contextmanager
def use_symbolic_vmap_rules() -> Iterator[None]:
    """While tracing, replace those of vmap's rules for gradients that fix a tensor's sizes."""
    from torch._decomp import decomposition_table

    aten = torch.ops.aten

    def batch_slice_backward(
        _: Any, axes: Any, gradient: Tensor, sizes: Any, dim: int, *bounds: Any
    ) -> tuple[Tensor, int]:
        gradient, dim = gradient.movedim(axes[0], 0), dim % len(sizes) + 1
        return aten.slice_backward(gradient, [gradient.shape[0], *sizes], dim, *bounds), 0

    def batch_cat(info: Any, axes: Any, tensors: list[Tensor], dim: int = 0) -> tuple[Tensor, int]:
        batched = [
            tensor.expand(info.batch_size, *tensor.shape)
            if axis is None
            else tensor.movedim(axis, 0)
            for tensor, axis in zip(tensors, axes[0], strict=True)
        ]
        return torch.cat(batched, dim + (dim >= 0)), 0

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
            torch.library.register_vmap("aten::slice_backward", batch_slice_backward, lib=library)
            torch.library.register_vmap("aten::cat", batch_cat, lib=library)
            for op in (aten.gelu_backward.default, aten.native_layer_norm_backward.default):
                library.impl(op, decomposition_table[op], "FuncTorchBatched")
        yield
