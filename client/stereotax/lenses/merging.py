"""Merging fits on disjoint texts into the fit on their union."""

from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from stereotax.io.arrays import LazyArray
from stereotax.lenses.weights import LensWeights
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.lenses import LensInfo, get_matrix_key

_FIT_SETTINGS = ("max_tokens", "skip_first", "bos")


def check_mergeable(infos: Sequence[LensInfo]) -> None:
    """A setting that a lens does not record matches any value. Errors number lenses from 1."""
    if len(infos) < 2:
        raise InvalidSpec("merge: give at least one other lens")
    numbered = list(enumerate(infos, start=1))
    for number, info in numbered:
        if info.control or info.method != "jacobian":
            raise InvalidSpec(
                f"merge: lens {number} is a {info.control or info.method} lens, not a mean over "
                "prompts; merge Jacobian fits only"
            )
        if not info.n_prompts:
            raise InvalidSpec(f"merge: lens {number} has no n_prompts, which is its weight")
    for field in ("width", "revision", "layers", *_FIT_SETTINGS):
        recorded = [(number, info) for number, info in numbered if getattr(info, field) is not None]
        for (first, expected), (second, actual) in combinations(recorded, 2):
            if getattr(actual, field) != getattr(expected, field):
                raise InvalidSpec(
                    f"merge: lens {second} has {_format_field(actual, field)}, but lens {first} "
                    f"has {_format_field(expected, field)}; merge only fits that differ in their "
                    "texts"
                )
    for (first, a), (second, b) in combinations(numbered, 2):
        if shared_count := len(set(a.text_hashes).intersection(b.text_hashes)):
            raise InvalidSpec(
                f"merge: lenses {first} and {second} share {shared_count} of their texts, which "
                "would count twice; fit one of them again without those, or omit it"
            )


def merge_weights(lenses: Sequence[LensWeights]) -> LensWeights:
    """The mean, weighted by `n_prompts`, of lenses that passed `check_mergeable`."""
    infos = [lens.info for lens in lenses]
    n_prompts = sum(info.n_prompts or 0 for info in infos)
    base_info = next((info for info in infos if info.revision), infos[0])
    settings = {name: {getattr(info, name) for info in infos} for name in (*_FIT_SETTINGS, "dtype")}
    info = LensInfo(
        **base_info.model_dump(include={"layers", "width", "model", "revision"}),
        **{name: values.pop() for name, values in settings.items() if len(values) == 1},
        n_prompts=n_prompts,
        merged_from=_collect_fingerprints(lenses),
        text_hashes=tuple(sorted(text_hash for info in infos for text_hash in info.text_hashes)),
    )
    shape = info.width, info.width

    def compute_mean(layer: int) -> NDArray[np.float32]:
        total = np.zeros(shape, np.float64)
        for lens in lenses:
            total += lens.load_matrix(layer).astype(np.float64) * (lens.info.n_prompts or 0)
        return (total / n_prompts).astype(np.float32)

    means = {
        get_matrix_key(layer): LazyArray(np.dtype(np.float32), shape, partial(compute_mean, layer))
        for layer in info.layers
    }
    return LensWeights(info, means)


def _collect_fingerprints(lenses: Sequence[LensWeights]) -> tuple[str, ...]:
    """Return the fingerprints of the lenses and their merged fits. Raises on a duplicate."""
    lens_numbers: dict[str, int] = {}
    for number, lens in enumerate(lenses, start=1):
        for fingerprint in (*lens.info.merged_from, _compute_fingerprint(lens)):
            if lens_numbers.setdefault(fingerprint, number) != number:
                raise InvalidSpec(
                    f"merge: lenses {lens_numbers[fingerprint]} and {number} contain the same fit, "
                    "whose prompts would count twice; omit one"
                )
    return tuple(sorted(lens_numbers))


def _compute_fingerprint(lens: LensWeights) -> str:
    """Hash the first matrix in float16, which a round trip through the published format keeps."""
    with np.errstate(over="ignore"):
        matrix = lens.load_matrix(lens.info.layers[0]).astype("<f2")
    return sha256(matrix.tobytes()).hexdigest()[:16]


def _format_field(info: LensInfo, field: str) -> str:
    if field == "revision":
        return f"the model {info.model} (revision {info.revision:.19})"
    return f"{field} {getattr(info, field)}"
