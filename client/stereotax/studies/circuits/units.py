"""Measure the activity of heads and neurons, and select sets of them with matched controls."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import stereotax as sx
from stereotax.studies.bench import Bench
from stereotax.studies.factors import FloatArray
from stereotax.studies.findings import Findings
from stereotax.studies.options import Count, validate_list_option
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.selectors import Positions

UnitKind = Literal["heads", "neurons"]
Unit = tuple[int, int]
"""A layer, and an index within that layer."""

DRAW_COUNT = 5
"""The default number of draws of each control set."""

_PUBLISHED_SIZES = {"heads": (4, 16, 48), "neurons": (32, 128, 512, 2048)}
_PUBLISHED_UNIT_COUNTS = {"heads": 28 * 16, "neurons": 28 * 6144}


class UnitSet(NamedTuple):
    role: str
    """`targeted`, or the control: `random`, `layer` or `magnitude`."""
    draw: int
    units: list[Unit]


def format_head(layer: int, head: int) -> str:
    return f"L{layer}H{head}"


def measure_activity(
    bench: Bench, prompts: Sequence[sx.Prompt], kind: UnitKind, positions: Positions
) -> FloatArray:
    """Return [prompts, layers, units]: a neuron's value or a head's norm, mean over `positions`."""
    existing_artifacts = {artifact.id for artifact in bench.lab.artifacts()}
    result = bench.run(prompts=prompts, measures=[sx.Capture(site=kind, positions=positions)])
    rows = result["capture"]
    states = result.array(rows)[np.lexsort((rows["layer"], rows["prompt"].factorize()[0]))]
    for artifact in set(rows["artifact"]) - existing_artifacts:  # equal captures share an id
        bench.lab.delete_artifact(artifact)
    if kind == "heads":
        states = np.linalg.norm(states.reshape(len(rows), bench.info.n_heads, -1), axis=-1)
    by_position = states.reshape(len(prompts), bench.info.n_layers, -1, states.shape[-1])
    return np.asarray(by_position.mean(axis=2, dtype=np.float64))


def compute_effect_sizes(a: FloatArray, b: FloatArray) -> FloatArray:
    """Return Cohen's d of each unit between two activity arrays [prompts, layers, units]."""
    pooled_deviation = np.sqrt((a.var(axis=0, ddof=1) + b.var(axis=0, ddof=1)) / 2)
    return np.asarray((a.mean(axis=0) - b.mean(axis=0)) / (pooled_deviation + 1e-6))


def build_unit_table(unit_column: str, **arrays: FloatArray) -> pd.DataFrame:
    """Flatten `arrays` [layers, units] into columns, after `layer` and `unit_column`."""
    layers, indices = np.indices(next(iter(arrays.values())).shape).reshape(2, -1)
    columns = {name: array.ravel() for name, array in arrays.items()}
    return pd.DataFrame({"layer": layers, unit_column: indices, **columns})


def resolve_sizes(
    bench: Bench, kind: UnitKind, sizes: Sequence[int] | None, option: str
) -> list[int]:
    """Validate `sizes`. The default is the published sizes, scaled by the model's unit count."""
    per_layer = bench.info.n_heads if kind == "heads" else bench.info.get_site_width(kind, option)
    unit_count = bench.info.n_layers * per_layer
    if sizes is not None:
        validated: list[int] = sorted(validate_list_option(option, sizes, Count))
        if validated[-1] > unit_count // 2:
            raise InvalidSpec(
                f"{option}: {validated[-1]} of the model's {unit_count} {kind} leaves too few for "
                f"a control; use at most {unit_count // 2}"
            )
        return validated
    scale = 1 if bench.published else unit_count / _PUBLISHED_UNIT_COUNTS[kind]
    defaults = _PUBLISHED_SIZES[kind][1:2] if bench.quick else _PUBLISHED_SIZES[kind]
    return sorted({min(max(1, round(size * scale)), unit_count // 2) for size in defaults})


def select_top_units(scores: FloatArray, count: int) -> list[Unit]:
    """Rank `scores` [layers, units] across all layers. Ties go to the earlier unit."""
    return _unravel_units(np.argsort(-scores, axis=None, kind="stable")[:count], scores.shape)


def draw_random_units(count: int, shape: tuple[int, ...], seed: int) -> list[Unit]:
    """Sample uniformly from all units. Sets of equal `count` and `seed` are identical."""
    rng = np.random.default_rng([seed, count, *shape])
    return _unravel_units(rng.choice(shape[0] * shape[1], count, replace=False), shape)


def draw_layer_matched_units(
    targets: Sequence[Unit], shape: tuple[int, ...], seed: int, published: bool = False
) -> list[Unit]:
    """Sample as many untargeted units in each layer as `targets` has there.

    If a layer has too few, the nearest layers supply the rest. With `published` they do not, so
    the control is smaller than its target.
    """
    rng, is_free = _make_rng(targets, seed), _mask_untargeted(targets, shape)
    selected: list[Unit] = []
    short_layers: list[int] = []  # one entry for each missing unit
    for layer, count in sorted(Counter(layer for layer, _ in targets).items()):
        indices = rng.permutation(np.flatnonzero(is_free[layer]))[:count]
        is_free[layer, indices] = False
        selected += [(layer, int(index)) for index in indices]
        short_layers += [layer] * (count - len(indices))
    for layer in [] if published else short_layers[: is_free.sum()]:
        candidates = np.flatnonzero(is_free)
        distances = np.abs(candidates // shape[1] - layer)
        selected += _unravel_units(rng.choice(candidates[distances == distances.min()], 1), shape)
        is_free[selected[-1]] = False
    return selected


def draw_magnitude_matched_units(
    targets: Sequence[Unit], magnitudes: FloatArray, seed: int
) -> list[Unit]:
    """Match each target with its layer's untargeted unit of the next larger or equal magnitude.

    If there is none, the match is the unit of largest magnitude. A match that is already selected
    is replaced by a random unit of that layer, or of any layer if that one has no unit left.
    """
    rng, is_untargeted = _make_rng(targets, seed), _mask_untargeted(targets, magnitudes.shape)
    is_free = is_untargeted.copy()
    selected: list[Unit] = []
    unmatched_layers: list[int] = []
    for layer, target in targets:
        indices = np.flatnonzero(is_untargeted[layer])
        indices = indices[np.argsort(magnitudes[layer, indices], kind="stable")]
        rank = np.searchsorted(magnitudes[layer, indices], magnitudes[layer, target])
        if len(indices) and is_free[layer, index := int(indices[min(rank, len(indices) - 1)])]:
            selected.append((layer, index))
            is_free[layer, index] = False
        else:
            unmatched_layers.append(layer)
    # Layers that have enough free units go first, before other layers can take those units.
    for layer in sorted(
        unmatched_layers, key=lambda layer: is_free[layer].sum() < unmatched_layers.count(layer)
    ):
        is_in_layer = (np.arange(len(is_free)) == layer)[:, None]
        pool = is_free & is_in_layer if is_free[layer].any() else is_free
        selected += _unravel_units(rng.choice(np.flatnonzero(pool), 1), is_free.shape)
        is_free[selected[-1]] = False
    return selected


def draw_unit_sets(
    targets: Sequence[Unit],
    shape: tuple[int, ...],
    bench: Bench,
    draw_count: int,
    magnitudes: FloatArray | None = None,
) -> Iterator[UnitSet]:
    """Yield the targeted set, then each draw of each control. `magnitude` needs `magnitudes`."""
    yield UnitSet("targeted", 0, list(targets))
    for draw in range(draw_count):
        seed = bench.seed * draw_count + draw
        yield UnitSet("random", draw, draw_random_units(len(targets), shape, seed))
        layer_matched = draw_layer_matched_units(targets, shape, seed, bench.published)
        yield UnitSet("layer", draw, layer_matched)
        if magnitudes is not None:
            magnitude_matched = draw_magnitude_matched_units(targets, magnitudes, seed)
            yield UnitSet("magnitude", draw, magnitude_matched)


def check_layer_matched_sizes(findings: Findings, sizes: Iterable[tuple[str, int, int]]) -> None:
    """Warn of undersized controls. Each of `sizes` is (target's name, actual size, target size)."""
    undersized = [
        f"{actual} for {expected} {name}" for name, actual, expected in sizes if actual < expected
    ]
    if undersized:
        findings.warn(
            "There are too few untargeted units, so the layer-matched control is smaller and "
            f"weaker than its target: {', '.join(undersized)}."
        )


def _unravel_units(flat_indices: NDArray[np.intp], shape: tuple[int, ...]) -> list[Unit]:
    return [divmod(int(index), shape[1]) for index in flat_indices]


def _mask_untargeted(targets: Sequence[Unit], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    mask = np.ones(shape, bool)
    mask[tuple(np.transpose(targets))] = False
    return mask


def _make_rng(targets: Sequence[Unit], seed: int) -> np.random.Generator:
    """Seed by `targets`, so that a set's controls do not depend on the study's other lesions."""
    return np.random.default_rng([seed, *np.ravel(sorted(targets)).tolist()])
