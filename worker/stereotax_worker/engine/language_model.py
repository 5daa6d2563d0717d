"""A loaded language model, with the limits that its batches follow."""

from dataclasses import dataclass, field
from functools import cached_property

from stereotax_schemas.specs.selectors import Site
from stereotax_worker.engine.hooks import HookInstaller
from stereotax_worker.engine.kernels import Kernels
from stereotax_worker.models.adapter import ModelAdapter
from stereotax_worker.models.devices import DeviceProfile
from stereotax_worker.models.lens import Lens
from stereotax_worker.models.loaded_model import LoadedModel
from stereotax_worker.models.tokenizer import Tokenizer
from stereotax_worker.tensor_ops.ragged import Array


@dataclass
class LanguageModel(LoadedModel):
    adapter: ModelAdapter
    tokenizer: Tokenizer
    profile: DeviceProfile
    memory_budget: int
    """Bytes that a batch may use in addition to the weights."""
    kernels: Kernels = field(default_factory=Kernels)
    lenses: dict[str, Lens] = field(default_factory=dict)
    """The weight cache: lenses by artifact id, least recently used first."""
    reference_means: dict[Site, Array] = field(default_factory=dict)
    """Mean states over the built-in passages, [layers, 1, width], computed on first use."""
    fit_dtype: str | None = None
    """The dtype in which lenses are fitted, selected by the first fit."""

    @cached_property
    def hook_installer(self) -> HookInstaller:
        return HookInstaller(self.info.n_layers)

    @property
    def scratch_bytes(self) -> int:
        """The limit on one temporary tensor, such as a block of logits or attention scores."""
        return min(self.profile.scratch_bytes, self.memory_budget // 16)

    @property
    def max_batch_rows(self) -> int:
        """The number of packed tokens past which a larger batch is no faster per token."""
        widest = max(self.info.n_neurons or 0, 3 * self.info.width) * self.adapter.dtype.itemsize
        profile = self.profile
        return profile.batch_rows or max(
            profile.scratch_bytes // widest, 32 * profile.overhead_rows
        )

    @property
    def tokens_per_second(self) -> float:
        return self.profile.flops / (2 * self.adapter.block_parameter_count * self.info.n_layers)
