"""A handle on a stored lens."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from stereotax.backends.interface import TEMPORARY_SECONDS, Backend
from stereotax.io.arrays import open_arrays
from stereotax.io.files import FileContent, open_atomic
from stereotax.lenses.merging import check_mergeable, merge_weights
from stereotax.lenses.published import check_publishable, write_published_lens
from stereotax.lenses.weights import LensWeights, create_permuted_control, create_random_control
from stereotax_schemas.errors import InvalidSpec, Unavailable
from stereotax_schemas.records.lenses import LensInfo
from stereotax_schemas.specs.base import Seed, Spec
from stereotax_schemas.specs.experiment import normalize_model_name


class _ControlOptions(Spec):
    seed: Seed


class Lens:
    """Pass it as `lens=` in a spec. Get one from `lab.fit_lens`, `load_lens` or `lens`."""

    def __init__(self, backend: Backend, artifact: str, info: LensInfo) -> None:
        self._backend = backend
        self.artifact = artifact
        self.info = info

    def __repr__(self) -> str:
        prompts = f", n_prompts {self.n_prompts}" if self.n_prompts else ""
        agreement = f", agreement {format_agreement(self.info)}" if self.agreement else ""
        model = self.info.model or "an unknown model"
        return (
            f"<Lens {self.artifact:.12}: {format_kind(self.info)} of {model}, "
            f"layers {format_layers(self.info)}{prompts}{agreement}>"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lens) and other.artifact == self.artifact

    def __hash__(self) -> int:
        return hash(self.artifact)

    @property
    def layers(self) -> tuple[int, ...]:
        return self.info.layers

    @property
    def n_prompts(self) -> int | None:
        return self.info.n_prompts

    @property
    def agreement(self) -> dict[int, float]:
        """By layer: how far the fits on two halves of the prompts agree. Only a fit has it."""
        return dict(self.info.agreement)

    def matrices(self) -> dict[int, NDArray[np.float32]]:
        """Download each layer's `[width, width]` matrix, whose rows are output dimensions."""
        with self._open_weights() as weights:
            return {layer: weights.load_matrix(layer) for layer in self.layers}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the published `.pt` format, in float16, or `.safetensors`, which is lossless."""
        path = Path(path).expanduser()
        suffix = path.suffix.lower()
        if suffix not in (".pt", ".safetensors"):
            raise InvalidSpec(f"{path}: the suffix selects the format; use .pt or .safetensors")
        if suffix == ".pt":
            check_publishable(self.info, str(path))
        with self._backend.open_artifact(self.artifact) as source:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with open_atomic(path) as file:
                    if suffix == ".pt":
                        weights = LensWeights(self.info, open_arrays(source))
                        write_published_lens(weights, file, str(path))
                    else:
                        copyfileobj(source, file)
            except OSError as error:
                raise InvalidSpec(f"{path}: cannot write it: {error.strerror}") from None

    def merge(self, *others: "Lens") -> "Lens":
        """The mean of these fits, weighted by their numbers of prompts."""
        for other in others:
            if not isinstance(other, Lens):
                raise InvalidSpec(f"merge: {other!r:.70} is not a Lens; get one with lab.lens(id)")
        lenses = [self, *others]
        check_mergeable([lens.info for lens in lenses])
        with ExitStack() as stack:
            weights = [stack.enter_context(lens._open_weights()) for lens in lenses]
            return self._upload(merge_weights(weights))

    def random_control(self, seed: int = 0, temporary: bool = False) -> "Lens":
        """Random matrices with the same singular values. `temporary` is as in `Lab.upload`."""
        seed = self._validate_control_seed(seed)
        with self._open_weights() as weights:
            return self._upload(create_random_control(weights, seed), temporary)

    def permuted_control(self, seed: int = 0, temporary: bool = False) -> "Lens":
        """The same matrices, with each token scored by another token's logit."""
        seed, vocab_size = self._validate_control_seed(seed), self._get_vocab_size()
        with self._open_weights() as weights:
            return self._upload(create_permuted_control(weights, seed, vocab_size), temporary)

    @contextmanager
    def _open_weights(self) -> Iterator[LensWeights]:
        with self._backend.open_artifact(self.artifact) as file:
            yield LensWeights(self.info, open_arrays(file))

    def _upload(self, weights: LensWeights, temporary: bool = False) -> "Lens":
        """Compute into a temporary file, since a proxy would time out a request that pauses."""
        with TemporaryDirectory(prefix="stereotax-") as directory:
            path = Path(directory, "lens.safetensors")
            try:
                with path.open("wb") as file:
                    file.writelines(weights.serialize())
            except OSError as error:
                raise Unavailable(
                    f"cannot write the new lens to {directory}: {error.strerror}; free some space "
                    "there, or set TMPDIR"
                ) from None
            lifetime = TEMPORARY_SECONDS if temporary else None
            artifact = self._backend.upload_artifact(FileContent.from_path(path), lifetime)
        return Lens(self._backend, artifact, weights.info)

    def _validate_control_seed(self, seed: int) -> int:
        if self.info.control:
            raise InvalidSpec(
                f"lens: it is a {self.info.control} control already; use the original lens"
            )
        return _ControlOptions(seed=seed).seed

    def _get_vocab_size(self) -> int:
        for model in self._backend.list_models():
            if model.has_revision(self.info.revision):
                return model.vocab_size
        if self.info.model is None:
            raise InvalidSpec(
                "lens: it names no model, so its vocabulary is unknown; store it with load_lens"
            )
        model = self._backend.get_model(normalize_model_name(self.info.model))
        self.info.check_model(model, "lens")
        return model.vocab_size


def format_kind(info: LensInfo) -> str:
    return f"{info.control} control (seed {info.seed})" if info.control else f"{info.method} lens"


def format_agreement(info: LensInfo) -> str:
    """The range over the layers."""
    values = info.agreement.values()
    return f"{min(values):.2f} to {max(values):.2f}" if values else ""


def format_layers(info: LensInfo) -> str:
    """Such as `0-3,7`."""
    starts = [layer for layer in info.layers if layer - 1 not in info.layers]
    ends = [layer for layer in info.layers if layer + 1 not in info.layers]
    return ",".join(f"{a}-{b}" if a < b else f"{a}" for a, b in zip(starts, ends, strict=True))
