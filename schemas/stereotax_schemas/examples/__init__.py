"""A spec for each core experiment. The files are symlinks to the repository's `examples/`."""

import json
from importlib.resources import files
from typing import Any

TITLES = {
    "lens": "Lens readout",
    "steer": "Steer",
    "patch": "Composed patch",
    "lesion": "Lesion set",
    "knockout": "Knockout window",
}


def load_example(name: str) -> dict[str, Any]:
    spec: dict[str, Any] = json.loads((files(__name__) / f"{name}.json").read_bytes())
    return spec
