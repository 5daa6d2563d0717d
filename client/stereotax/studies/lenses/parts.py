"""Helpers for `readout` and `concept-swap`, which consist of parts that report by band."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from stereotax.lenses.lens import Lens
from stereotax.studies.bands import Band
from stereotax.studies.bench import Bench
from stereotax.studies.findings import Findings, Settings
from stereotax_schemas.errors import InvalidSpec, suggest_name

BANDS: tuple[Band, ...] = ("early", "workspace", "late")


def validate_parts(parts: Sequence[str], sources: Mapping[str, tuple[str, object]]) -> list[str]:
    """Return `parts` in the order of `sources`, which has each part's data option and its value."""
    parts = [parts] if isinstance(parts, str) else parts
    if not parts:
        raise InvalidSpec(f"parts: is empty; name some of {', '.join(sources)}")
    for part in parts:
        if part not in sources:
            raise InvalidSpec(f'parts: there is none named "{part}"; {suggest_name(part, sources)}')
    for part, (option, value) in sources.items():
        if value is not None and part not in parts:
            raise InvalidSpec(f'{option}: only the part "{part}" reads it; add that to parts')
    return [part for part in sources if part in parts]


def index_items(bench: Bench, items: pd.DataFrame, quick_count: int) -> pd.DataFrame:
    """Index `items` by `prompt`, the row number as a string. A quick run samples `quick_count`."""
    items = items.set_axis(pd.Index([str(row) for row in range(len(items))], name="prompt"))
    if not bench.quick:
        return items
    sample = np.random.default_rng(bench.seed).permutation(len(items))[:quick_count]
    return items.iloc[np.sort(sample)]


def record_fitted_bands(bench: Bench, lens: Lens) -> dict[str, list[int]]:
    """Record and return the layers of each band in which `lens` is fitted."""
    bands: dict[str, list[int]] = {}
    for name in BANDS:
        with suppress(InvalidSpec):
            bands[name] = bench.band(name, lens)
    if not bands:
        raise InvalidSpec(
            f"lens: none of its layers {list(lens.layers)} is in a band; use a lens of more layers"
        )
    return bands


def get_recorded_bands(settings: Settings) -> dict[str, list[int]]:
    layers = settings["layers"]
    return {name: layers[f"lens_{name}"] for name in BANDS if f"lens_{name}" in layers}


def assign_bands(rows: pd.DataFrame, bands: dict[str, list[int]]) -> pd.DataFrame:
    """Add the column `band`. The rows of a layer that is in two bands are repeated."""
    tables = [rows[rows["layer"].isin(layers)].assign(band=name) for name, layers in bands.items()]
    return pd.concat(tables, ignore_index=True)


def get_headline_band(settings: Settings) -> str:
    bands = get_recorded_bands(settings)
    return "workspace" if "workspace" in bands else list(bands)[-1]


def warn_of_missing_bands(findings: Findings, settings: Settings) -> None:
    if missing := [name for name in BANDS if name not in get_recorded_bands(settings)]:
        findings.warn(f"These bands have no fitted layer and are omitted: {', '.join(missing)}.")


def warn_of_dropped_items(
    findings: Findings, is_usable: "pd.Series[bool]", item_name: str, reason: str
) -> None:
    if not is_usable.all():
        findings.warn(
            f"{(~is_usable).sum()} of {len(is_usable)} {item_name} are dropped: {reason}."
        )


def check_secondary_task(
    findings: Findings, settings: Settings, correct: Iterable[Any], task: str
) -> None:
    """Call `check_clean`. If the study has other parts, a failure is only a warning."""
    if len(settings["parts"]) == 1:
        findings.check_clean(correct, task)
    else:
        part_findings = Findings()
        part_findings.check_clean(correct, task)
        findings.warnings += part_findings.uninterpretable
