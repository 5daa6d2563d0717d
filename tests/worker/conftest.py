"""Labs on the device under test, and the reference models that they are compared with."""

from collections import defaultdict
from contextlib import ExitStack
from functools import cache

import pytest
from torch.nn.modules.module import register_module_forward_hook

import stereotax as sx
from stereotax_worker.models.onednn import ONEDNN_OFFERED
from tests.reference import experiment as reference
from tests.reference.model import PlainModel
from tests.worker.comparison import assert_matches, get_tables
from tests.worker.specs import FIRST_TOKEN


@pytest.fixture
def create_lab(device):
    """Opens labs that close with the test. Skips it if it needs oneDNN, and there is none."""

    def open_lab(dtype="float32", memory_budget=None, kernels="torch", compile=False):
        if kernels == "onednn" and not (device == "cpu" and ONEDNN_OFFERED):
            pytest.skip("oneDNN is offered only on a CPU with AVX-512")
        return labs.enter_context(sx.local(device, dtype, memory_budget, kernels, compile))

    with ExitStack() as labs:
        yield open_lab


@pytest.fixture(scope="session")
def lab(device):
    with sx.local(device, "float32", kernels="torch", compile=False) as shared:
        yield shared


@pytest.fixture(scope="session")
def reference_model(tiny_model):
    """`reference_model(family)` is the reference's own float64 copy of a tiny model."""
    return cache(lambda family: PlainModel(tiny_model(family)))


@pytest.fixture
def run(lab, tiny_model):
    """Runs an experiment on a family's tiny model. Each of `conditions` is a name and its edits."""

    def run(family, prompts, measures, conditions=None, *, lab=lab, **fields):
        spec = _build_experiment(tiny_model(family), prompts, measures, conditions, fields)
        return lab.run(spec, progress=False)

    return run


@pytest.fixture
def run_and_compare(run, reference_model):
    """Like `run`, and every table must equal the reference's."""

    def run_and_compare(family, prompts, measures, conditions=None, artifacts=None, **fields):
        result = run(family, prompts, measures, conditions, **fields)
        spec = _build_experiment(None, prompts, measures, conditions, fields)
        assert_matches(get_tables(result), reference.run(reference_model(family), spec, artifacts))
        return result

    return run_and_compare


@pytest.fixture
def count_block_rows(run):
    """Runs an experiment on the tiny Llama. Gives each block's batch sizes, and the prompts'."""

    def count_block_rows(*arguments, **fields):
        run("llama", ["loads the model"], FIRST_TOKEN, **fields)
        sizes = defaultdict(list)

        def count(module, inputs, output):
            if type(module).__name__ == "LlamaDecoderLayer":
                sizes[module.self_attn.layer_idx].append(output.shape[1])

        with register_module_forward_hook(count):
            result = run("llama", *arguments, **fields)
        return dict(sizes), result["prompts"].n_tokens.tolist()

    return count_block_rows


def _build_experiment(model, prompts, measures, conditions, fields):
    named = [{"name": name, "edits": edits} for name, edits in (conditions or {}).items()]
    optional = {"conditions": named} if named else {}
    return {"model": model, "prompts": prompts, "measures": measures, **optional, **fields}
