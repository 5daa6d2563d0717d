"""Large weights from artifacts, kept on the device for the jobs that use them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import IO, Protocol

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.lenses import LensInfo
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.tensor_files import TensorFile, read_header
from stereotax_worker.models.adapter import ModelAdapter
from stereotax_worker.models.lens import Lens


class ArtifactWriter(Protocol):
    @property
    def artifact_id(self) -> str: ...

    def write(self, data: bytes) -> None: ...


class Artifacts(Protocol):
    """The artifacts that a job's owner may use."""

    def open(self, artifact_id: str) -> IO[bytes] | None:
        """The safetensors file with this id, or None if the owner has none."""

    def has(self, artifact_id: str) -> bool: ...

    def put(self, data: bytes) -> str:
        """Store a safetensors file and return its id, the SHA-256 of `data`."""

    def create(self, size: int) -> AbstractContextManager[ArtifactWriter]:
        """Like `put`, for a file of `size` bytes that is written in blocks."""

    def open_scratch_file(self) -> IO[bytes]: ...

    def reserve_captures(self, size: int) -> None: ...


class CachingModel(Protocol):
    info: ModelInfo
    adapter: ModelAdapter
    memory_budget: int
    lenses: dict[str, Lens]


class LensStore:
    """One job's view of the model's cached lenses, which checks the owner's access to each."""

    def __init__(self, model: CachingModel, artifacts: Artifacts) -> None:
        self._model, self._artifacts = model, artifacts
        self._opened: dict[str, Lens] = {}

    def open(self, name: str, path: str) -> Lens:
        if name not in self._opened:
            cache = self._model.lenses
            is_hit = name in cache and (name == "logit" or self._artifacts.has(name))
            self._opened[name] = cache[name] = cache.pop(name) if is_hit else self._load(name, path)
            if not is_hit:
                self._evict_lenses()
        return self._opened[name]

    def get_fitted_layers(self, name: str, path: str) -> Sequence[int]:
        info = self.open(name, path).info
        return info.layers if info else range(self._model.info.n_layers)

    def _evict_lenses(self) -> None:
        """This job's lenses stay even past the budget, or each chunk would load them again."""
        cache = self._model.lenses
        for name in [name for name in cache if name not in self._opened and cache[name].byte_count]:
            if sum(lens.byte_count for lens in cache.values()) > self._model.memory_budget:
                del cache[name]

    def _load(self, name: str, path: str) -> Lens:
        if name == "logit":
            return Lens(self._model.adapter)
        if not (file := self._artifacts.open(name)):
            raise InvalidSpec(f"{path}: you have no lens {name}; fit or load it first")
        with file:
            info = LensInfo.from_header(read_header(file), path)
            info.check_model(self._model.info, path)
            file.seek(0)
            return Lens(self._model.adapter, info, TensorFile(file), path)
