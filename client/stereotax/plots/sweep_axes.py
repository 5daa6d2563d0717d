"""Infers a sweep's axes from its conditions' edits.

For example, conditions that differ only in the layer and head of their last edit give the axes
(head, layer). Conditions that differ in anything else belong to different series.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.edits import SizedEdit
from stereotax_schemas.specs.experiment import Condition
from stereotax_schemas.specs.selectors import as_selector

_EDIT_FIELDS = {"layer": "layers", "head": "heads", "position": "positions", "strength": "strength"}
_WINDOW_AXIS_LABEL = "middle of the window of layers"
_AXIS_CANDIDATES = (
    ("head", "layer"),
    ("position", "layer"),
    ("strength",),
    ("layer",),
    ("head",),
    ("position",),
)


class Sweep(NamedTuple):
    coordinates: pd.DataFrame
    """`condition`, `series`, `x`, and for a heatmap `y`."""
    axes: tuple[str, ...]
    """The axis labels of `x` and `y`."""


def find_sweep(conditions: Sequence[Condition], info: ModelInfo) -> Sweep | None:
    """Return the first of `_AXIS_CANDIDATES` on which every series has enough distinct points."""
    edited = [condition for condition in conditions if condition.edits]
    features = [_extract_features(condition, info) for condition in edited]
    _unclip_windows(features, info.n_layers - 1)
    for axes in _AXIS_CANDIDATES if edited else ():
        if not all(axis in feature for feature in features for axis in axes):
            continue
        coordinates = _tabulate_coordinates(features, axes)
        series_keys = [
            _build_series_key(c, feature, axes) for c, feature in zip(edited, features, strict=True)
        ]
        has_enough_points = coordinates.groupby(pd.Series(series_keys)).nunique() >= (
            3 if len(axes) == 1 else 2
        )
        if (
            has_enough_points.all(axis=None)
            and not coordinates.assign(rest=series_keys).duplicated().any()
        ):
            has_windows = any(feature.get("width", 1) > 1 for feature in features)
            names = tuple(
                _WINDOW_AXIS_LABEL if has_windows and axis == "layer" else axis for axis in axes
            )
            return Sweep(_add_names(coordinates, edited, series_keys), names)
    return None


def build_labelled_sweep(conditions: Sequence[Condition], axes: tuple[str, ...]) -> Sweep:
    """Build a sweep on the condition labels `axes`. The other labels distinguish the series."""
    labelled = [c for c in conditions if all(c.labels.get(axis) is not None for axis in axes)]
    if not labelled:
        raise InvalidSpec(f"x, y: no condition has both {' and '.join(axes)}; choose others")
    series_keys = [
        json.dumps({k: v for k, v in c.labels.items() if k not in axes}) + c.name.rpartition(":")[0]
        for c in labelled
    ]
    return Sweep(
        _add_names(
            _tabulate_coordinates([c.labels for c in labelled], axes), labelled, series_keys
        ),
        axes,
    )


def _tabulate_coordinates(
    values: Sequence[Mapping[str, Any]], axes: tuple[str, ...]
) -> pd.DataFrame:
    return pd.DataFrame(
        {
            column: [value[axis] for value in values]
            for column, axis in zip("xy", axes, strict=False)
        }
    )


def _add_names(
    coordinates: pd.DataFrame, conditions: list[Condition], series_keys: list[str]
) -> pd.DataFrame:
    return coordinates.assign(
        condition=[c.name for c in conditions], series=_name_series(conditions, series_keys)
    )


def _unclip_windows(features: list[dict[str, Any]], last_layer: int) -> None:
    """Restore, in place, the centre and width of layer windows clipped by the model's ends."""
    windows = [window for window in features if "width" in window]
    width = max((window["width"] for window in windows), default=1)
    clipped = [window for window in windows if window["width"] < width]
    radii = [(window["width"] - 1) / 2 for window in clipped]
    if all(
        window["layer"] in (radius, last_layer - radius)
        for window, radius in zip(clipped, radii, strict=True)
    ):
        for window, radius in zip(clipped, radii, strict=True):
            missing = (width - window["width"]) / 2
            window["layer"] += -missing if window["layer"] == radius else missing
            window["width"] = width


def _extract_features(condition: Condition, info: ModelInfo) -> dict[str, Any]:
    """Return the last edit's layer, window width, head, position and strength, where scalar."""
    edit, features = condition.edits[-1], dict[str, Any]()
    if edit.kind == "lesion":
        if len(edit.heads) == 1 and not edit.neurons:
            features = {"layer": edit.heads[0][0] % info.n_layers, "head": edit.heads[0][1]}
    elif edit.layers is not None:
        layers = info.resolve_layers(edit.layers, "layers")
        if layers[-1] - layers[0] == len(layers) - 1:
            middle = layers[0] if len(layers) == 1 else (layers[0] + layers[-1]) / 2
            features = {"layer": middle, "width": len(layers)}
        if edit.heads and len(edit.heads) == 1:
            features["head"] = edit.heads[0]
    selector = as_selector(edit.keys if edit.kind == "knockout" else edit.positions)
    if len(selector) == 1 and isinstance(selector[0], int | str):
        features["position"] = selector[0]
    if isinstance(edit, SizedEdit):
        features["strength"] = edit.strength
    return features


def _build_series_key(
    condition: Condition, features: Mapping[str, Any], axes: tuple[str, ...]
) -> str:
    """Serialize everything about `condition` except its coordinates on `axes`."""
    last_edit = condition.edits[-1]
    excluded = {_EDIT_FIELDS[axis] for axis in axes} | ({"keys"} if "position" in axes else set())
    other_features = {k: v for k, v in features.items() if k not in axes}
    if last_edit.kind == "lesion" and excluded & {"layers", "heads"}:
        excluded.add("heads")
    earlier_edits = [edit.model_dump_json() for edit in condition.edits[:-1]]
    return json.dumps(
        [
            earlier_edits,
            last_edit.model_dump_json(exclude=excluded),
            other_features,
            condition.prompts,
        ]
    )


def _name_series(conditions: Sequence[Condition], series_keys: Sequence[str]) -> list[str]:
    """Name each condition's series by its distinguishing labels, or else by its first condition."""
    members: dict[str, list[Condition]] = {}
    for condition, key in zip(conditions, series_keys, strict=True):
        members.setdefault(key, []).append(condition)
    if len(members) == 1:
        return [""] * len(series_keys)
    shared_labels = {
        key: [
            item
            for item in series[0].labels.items()
            if all(item in c.labels.items() for c in series)
        ]
        for key, series in members.items()
    }
    names = {}
    for key, series in members.items():
        distinct_labels = [
            f"{k}={v}"
            for k, v in shared_labels[key]
            if any((k, v) not in s for s in shared_labels.values())
        ]
        prefix, colon, _ = series[0].name.partition(":")
        names[key] = ", ".join([prefix] * bool(colon) + distinct_labels)
    if len(set(names.values()) - {""}) < len(names):
        names = {key: f"{series[0].name} …" for key, series in members.items()}
    return [names[key] for key in series_keys]
