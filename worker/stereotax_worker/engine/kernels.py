"""The accelerated code paths of one loaded model. Each has an eager equivalent, the default."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor

from stereotax_worker.models.adapter import ModelAdapter
from stereotax_worker.models.instrumentation import BlockCallbacks

Function = TypeVar("Function", bound=Callable[..., Any])
InputFactory = Callable[[ModelAdapter, int], Sequence[Tensor]]
"""Creates valid random inputs of a given size. See `compilation.compile_function`."""

CompiledBlock = Callable[[Tensor, Sequence[Tensor], BlockCallbacks], Tensor]
"""`ModelAdapter.run_block` for one layer."""
GraphCapture = Callable[[Callable[[], None]], Callable[[], None]]
"""Records a function's device work without running it, and returns a function that replays it."""


class FusableFunction(NamedTuple):
    path: str
    """The name under which it is checked and reported."""
    function: Callable[..., Any]
    create_inputs: InputFactory


FUSABLE_FUNCTIONS: list[FusableFunction] = []


def fusable(path: str, create_inputs: InputFactory) -> Callable[[Function], Function]:
    """Register a function of contiguous tensors to be compiled at load. See `Kernels.get`."""

    def register(function: Function) -> Function:
        FUSABLE_FUNCTIONS.append(FusableFunction(path, function, create_inputs))
        return function

    return register


@dataclass(frozen=True)
class Kernels:
    functions: Mapping[Callable[..., Any], Callable[..., Any]] = field(default_factory=dict)
    """The compiled versions of `fusable` functions."""
    blocks: Sequence[CompiledBlock] = ()
    """By layer."""
    block_gradients: Sequence[Callable[..., Tensor]] = ()
    """`backward.backpropagate_block`, by layer."""
    attention_backend: Callable[..., Any] | None = None
    """A class that replaces `mixers.torch_attention.TorchAttention`."""
    capture_graph: GraphCapture | None = None

    def get(self, function: Function) -> Function:
        """The compiled version of a `fusable` function, or the function itself."""
        return cast(Function, self.functions.get(function, function))
