"""The base class of loaded models: what the scheduler needs of any kind."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version

import torch

from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.version import VERSION
from stereotax_worker.models.checkpoints import Checkpoint


@dataclass
class LoadedModel(ABC):
    info: ModelInfo
    step_count: int = field(default=0, kw_only=True)
    """How often its tasks have been resumed, which shows that they make progress."""
    checkpoints: Sequence[Checkpoint] = field(default=(), kw_only=True)
    _lock: threading.RLock = field(default_factory=threading.RLock, kw_only=True)

    @property
    @abstractmethod
    def tokens_per_second(self) -> float:
        """The nominal throughput of a forward pass through every block."""

    def is_outdated(self) -> bool:
        """Whether a directory that it was loaded from has changed since."""
        return any(checkpoint.has_changed() for checkpoint in self.checkpoints)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold the model's lock, in inference mode. Traces and tokenizers are not thread-safe."""
        with self._lock, torch.inference_mode():
            yield


def get_library_versions(*extra_libraries: str) -> dict[str, str]:
    """Return the versions of the libraries that every model uses, and of `extra_libraries`."""
    libraries = ("torch", "transformers", "tokenizers", *extra_libraries, "numpy")
    return {"stereotax": VERSION} | {library: version(library) for library in libraries}
