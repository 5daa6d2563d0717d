"""Modified copies of checkpoint directories."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load, save


def copy_checkpoint(source, parent_directory, **config_changes):
    directory = Path(shutil.copytree(source, parent_directory / "checkpoint"))
    config_file = directory / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | config_changes))
    return directory


@contextmanager
def update_weights(directory):
    """Yields the weights by name, then overwrites their file in place, as `cp` does."""
    weights_file = Path(directory, "model.safetensors")
    weights = load(weights_file.read_bytes())
    yield weights
    weights_file.write_bytes(save(weights, {"format": "pt"}))


def negate_matrices(directory):
    with update_weights(directory) as weights:
        weights |= {name: -weight for name, weight in weights.items() if weight.ndim == 2}
