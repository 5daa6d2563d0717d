"""The interface between the model runner and a mixer."""

from typing import Protocol

from torch import Tensor

from stereotax_worker.engine.forward_context import ForwardContext


class Mixer(Protocol):
    """Serves the layers of its kind in one batch, and keeps their state between passes.

    It is constructed from the model and each sequence's maximum number of decode steps. Everything
    else in a block treats the packed rows independently.
    """

    def prepare(self, context: ForwardContext) -> None:
        """Build the metadata of a pass, once for all of its layers and steps."""

    def mix(self, layer: int, *inputs: Tensor) -> Tensor:
        """Run one layer on packed inputs [rows, …]. Follows the rules of `forward_context`."""
