"""Lens files in the formats of other libraries."""

import json

import torch

from tests.tiny import LAYERS, WIDTH


def random_tensor(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def create_published_fields(width=WIDTH, layers=(0, 2), **changes):
    matrices = {layer: random_tensor(width, width, seed=layer).half() for layer in layers}
    fields = {"J": matrices, "n_prompts": 7, "source_layers": list(layers), "d_model": width}
    return fields | changes


def write_torch_file(directory, fields, name="lens.pt"):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    torch.save(fields, directory / name)
    return directory / name


def write_tuned_lens(directory, **changes):
    translators = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
    write_torch_file(directory, translators.state_dict(), "params.pt")
    config = {"base_model_name_or_path": "tiny", "d_model": WIDTH, "num_hidden_layers": LAYERS}
    (directory / "config.json").write_text(json.dumps(config | changes))
    return translators
