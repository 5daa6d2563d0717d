"""A decode step that is replayed without Python gives the results of one that is not."""

import numpy as np
import pytest

import stereotax as sx
from stereotax_worker.engine.acceleration import MismatchError, check_graph_capture
from stereotax_worker.engine.cuda_graphs import CudaGraphCapture
from tests.tiny import EOS, WIDTH
from tests.worker.comparison import assert_matches, get_tables
from tests.worker.random_experiments import RandomExperiment
from tests.worker.recorded_graph import RecordedGraph, get_loaded_model, replace_kernels
from tests.worker.specs import (
    ITALY,
    JAPAN,
    PROMPTS,
    ablate,
    knockout,
    make_vector,
    patch,
    steer,
    swap,
)

BY_POSITION = {"kind": "random", "per": "position"}
CONDITIONS = {
    "clean": [],
    "zero": [steer(strength=0)],
    "steer": [steer(layers="all", scale="relative", cap=0.5)],
    "generated only": [steer(positions="generated")],
    "by position": [steer(vector=BY_POSITION, strength=0.3)],
    "matched": [steer(layers="all", vector={"kind": "random"}, match={"condition": "steer"})],
    "patch": [patch(site="attn_out", positions="all")],
    "keys": [steer(site="k", vector=make_vector(width=24), heads=[1])],
    "lesion": [{"kind": "lesion", "heads": [[0, 1]], "neurons": [[2, 5]], "fill": "zero"}],
    "resampled": [
        {"kind": "lesion", "heads": [[1, 2]], "fill": "resample", "reference": ["The cat sat on"]}
    ],
    "knockout": [knockout(queries="all", heads=[1]), knockout(keys=0, queries="generated")],
    "ablate": [ablate(layers="all")],
    "swap": [swap(layers="all")],
}
ALONG = {"positions": ["last", "generated"], "continuation": "generate"}
READS = [
    {"kind": "capture", "layers": [0, -1], **ALONG},
    {"kind": "capture", "name": "neurons", "site": "neurons", "layers": 1, **ALONG},
    {"kind": "kl", **ALONG},
    {"kind": "attention", "keys": "entity", "queries": "generated", "continuation": "generate"},
    {"kind": "edit_size", "continuation": "generate"},
]
SAMPLING = {
    "greedy": {},
    "sampled": {"temperature": 0.8, "samples": 2},
    "nucleus": {"temperature": 1.2, "top_p": 0.3},
    "top-k": {"temperature": 1.2, "top_k": 4, "top_p": 0.9},
    "stop strings": {"stop": list("abcdefgh"), "temperature": 1},
}


@pytest.fixture
def replaying_lab(create_lab, tiny_model, device):
    """Opens a lab that replays decode steps. Also returns a list with an entry for each replay."""

    def open_lab(family, **options):
        lab, replays = create_lab(**options), []
        model = get_loaded_model(lab, tiny_model(family))
        cuda_capture = CudaGraphCapture(model.adapter.device) if device == "cuda" else None

        def capture(run_step):
            replay = (cuda_capture or RecordedGraph().capture)(run_step)
            return lambda: replays.append(replay())

        replace_kernels(lab, tiny_model(family), capture_graph=capture)
        return lab, replays

    return open_lab


@pytest.mark.parametrize(
    ("family", "sampling"), [*(("llama", name) for name in SAMPLING), ("gemma2", "sampled")]
)
def test_replayed_steps_give_the_same_tokens_and_states(family, sampling, run, replaying_lab):
    lab, replays = replaying_lab(family)
    measures = [{"kind": "generate", "max_new_tokens": 19, **SAMPLING[sampling]}, *READS]
    arguments = family, [ITALY, JAPAN], measures, CONDITIONS

    replayed = run(*arguments, lab=lab)

    assert len(replays) >= 10
    assert_matches(get_tables(replayed), get_tables(run(*arguments)))
    assert not replayed["kl"].query("condition == 'zero'").kl.any()


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "gpt2", "gpt_neox"])
def test_replayed_generations_of_different_lengths_match_the_reference(
    family, run_and_compare, replaying_lab
):
    lab, replays = replaying_lab(family)
    measures = [
        {"kind": "generate", "max_new_tokens": 12},
        {"kind": "generate", "name": "short", "max_new_tokens": 6, "ignore_eos": True},
        {"kind": "answers"},
        {"kind": "kl", **ALONG},
    ]
    conditions = {"knockout": [knockout(queries="generated")], "steer": [steer()]}
    run_and_compare(family, PROMPTS, measures, conditions, lab=lab)
    assert replays


@pytest.mark.parametrize("seed", range(3))
def test_random_experiments_match_the_reference_with_multi_step_passes(
    seed, replaying_lab, reference_model
):
    lab, _ = replaying_lab("qwen2")
    experiment = RandomExperiment(reference_model("qwen2"), f"replay {seed}", lab.upload)
    actual = get_tables(lab.run(experiment.spec, progress=False))
    assert_matches(actual, experiment.expected(actual))


def test_finished_sequences_are_dropped_and_end_the_replays(run, replaying_lab, reference_model):
    lab, replays = replaying_lab("llama")
    eos = {"kind": "token", "token": reference_model("llama").tokenizer.convert_tokens_to_ids(EOS)}
    conditions = {
        str(index): [steer(strength=index + 1), patch(layers=-1, positions="generated", vector=eos)]
        for index in range(300)
    }
    measures = [{"kind": "generate", "max_new_tokens": 40}, {"kind": "kl", **ALONG}]
    run("llama", [ITALY], measures, conditions, lab=lab)
    assert len(replays) < 8

    dog = patch(layers=-1, positions="all", vector={"kind": "token", "token": "dog"})
    arguments = "llama", [ITALY], measures, conditions | {"never ends": [dog]}
    replayed = run(*arguments, lab=lab)
    assert replayed["generate"].token_ids.map(len).tolist()[-2:] == [2, 40]
    assert_matches(get_tables(replayed), get_tables(run(*arguments)))


def test_an_overflow_in_a_replayed_step_fails_its_cell_by_name(run, replaying_lab):
    lab, _ = replaying_lab("llama")
    huge = {"kind": "values", "values": np.full(WIDTH, 1e30).tolist()}
    conditions = {"fine": [steer()], "huge": [steer(positions="generated", vector=huge)]}
    with pytest.raises(sx.JobFailed, match='"huge" overflows'):
        run("llama", [ITALY], [{"kind": "generate", "max_new_tokens": 9}], conditions, lab=lab)


def test_the_load_time_check_rejects_a_graph_that_replays_nothing(create_lab, tiny_model):
    model = get_loaded_model(create_lab(), tiny_model("llama"))
    with model.in_use(), pytest.raises((MismatchError, ArithmeticError)):
        check_graph_capture(model, lambda run_step: lambda: None)
