"""Readouts and edits that use a lens artifact, and the model's lens cache."""

from pathlib import Path

import numpy as np
import pytest

import stereotax as sx
from stereotax_schemas.validation.experiment import validate_prompt_request
from stereotax_store.blobs.artifacts import ArtifactFiles
from stereotax_store.blobs.blob_store import BlobStore
from stereotax_worker.loader import load_model
from stereotax_worker.models.weight_cache import LensStore
from tests.tiny import WIDTH
from tests.worker.lens_files import make_lens_arrays, upload_lens
from tests.worker.specs import ITALY, make_vector, select_rows, steer, swap


def create_token_vector(lens, **fields):
    return {"kind": "token", "token": "cat", "lens": lens, **fields}


def test_a_lens_multiplies_from_the_left_and_its_directions_use_the_transpose(lab, run):
    arrays = make_lens_arrays([1], bias=True)
    lens, state = upload_lens(lab.upload, arrays), np.array(make_vector()["values"])
    transformed = {"kind": "values", "values": (arrays["J/1"] @ state).tolist()}
    biased = {"kind": "values", "values": (transformed["values"] + arrays["bias/1"]).tolist()}
    measures = [
        {"kind": "lens", "name": "with_lens", "lens": lens, "vector": make_vector()},
        {"kind": "lens", "name": "plain", "layers": 1, "vector": biased},
        {
            "kind": "probe",
            "layers": 1,
            "vectors": [create_token_vector(lens), create_token_vector("logit")],
        },
    ]
    conditions = {
        name: [{"kind": "patch", "layers": 1, "vector": vector}]
        for name, vector in (("state", make_vector()), ("transformed", transformed))
    }
    result = run("gemma2", [ITALY], measures, conditions)
    assert result["with_lens"].token_id.tolist() == result["plain"].token_id.tolist()
    np.testing.assert_allclose(result["with_lens"].logit, result["plain"].logit, atol=1e-5)
    assert result["probe"]["dot"][0] == pytest.approx(result["probe"]["dot"][3], abs=1e-5)


def test_a_permuted_lens_scores_and_steers_a_token_as_its_permuted_id(lab, run, reference_model):
    arrays = make_lens_arrays([1], vocabulary=len(reference_model("llama").unembedding))
    permuted_lens, permuted_id = upload_lens(lab.upload, arrays), int(arrays.pop("permutation")[70])
    variants = {
        "permuted": (permuted_lens, 70),
        "true": (upload_lens(lab.upload, arrays), permuted_id),
    }
    measures = [
        {"kind": "lens", "name": name, "lens": lens, "layers": [1, -1], "top_k": 0, "tokens": token}
        for name, (lens, token) in variants.items()
    ]
    conditions = {
        name: [steer(vector=create_token_vector(lens, token=token))]
        for name, (lens, token) in variants.items()
    }
    result = run("llama", [ITALY], measures, conditions)
    logits = [
        select_rows(result, table, condition=name).logit for table in variants for name in variants
    ]
    np.testing.assert_allclose(logits, [logits[0]] * 4, atol=1e-6)


def test_each_control_draw_permutes_both_sides_of_the_matrix(lab, run, reference_model):
    """J = a·bᵀ maps every state to a multiple of a, so the logits show a's permutation."""
    model = reference_model("llama")
    left = np.linspace(1, 2, WIDTH)
    matrix = np.outer(left, np.eye(WIDTH)[0]).astype(np.float32)
    lens = upload_lens(lab.upload, {"J/1": matrix}, control="random", seed=3)
    readout = {"kind": "lens", "lens": lens, "top_k": 0, "tokens": list(range(300))}

    def read_states(vector, draws):
        measures = [
            readout | {"name": f"m{index}", "control_draw": draw, "vector": vector}
            for index, draw in enumerate(draws)
        ]
        result = run("llama", [ITALY], measures)
        logits = np.array([result[m["name"]].sort_values("token_id").logit for m in measures])
        weights = (model.unembedding * model.gain)[:300].detach().numpy()
        return np.linalg.lstsq(weights, logits.T)[0].T

    ones = {"kind": "values", "values": [1.0] * WIDTH}
    stored, first, second, repeated = states = read_states(ones, [0, 1, 2, 1])
    expected = left / np.sqrt(np.mean(left**2))
    np.testing.assert_allclose(stored, expected, atol=1e-3)
    np.testing.assert_allclose(np.sort(np.abs(states)), [expected] * 4, atol=1e-3)
    np.testing.assert_allclose(repeated, first, atol=1e-6)
    assert abs(np.corrcoef(np.abs([first, second]))[0, 1]) < 0.5 and first.min() < 0 < first.max()
    # The stored matrix reads only coordinate 0, and another draw reads another coordinate.
    others = {"kind": "values", "values": [0.0] + [1.0] * (WIDTH - 1)}
    assert list(np.abs(read_states(others, [0, 1])).max(axis=1) > 0.5) == [False, True]


def test_control_draw_needs_a_random_control_lens(lab, run):
    for lens in ("logit", upload_lens(lab.upload, make_lens_arrays([1]))):
        with pytest.raises(sx.InvalidSpec, match="control_draw: 2 needs a random control lens"):
            run("llama", [ITALY], [{"kind": "lens", "lens": lens, "control_draw": 2}])


def test_all_layers_means_the_fitted_layers_in_both_the_server_and_the_worker(lab, tiny_model):
    lens = upload_lens(lab.upload, make_lens_arrays([0, 2]))
    vector_by_layer = {
        "kind": "values",
        "values": {0: make_vector(1)["values"], 2: make_vector(2)["values"]},
    }
    edits = {
        "band": swap(layers="all", source=create_token_vector(lens), target=vector_by_layer),
        "same band": steer(layers="all", vector=vector_by_layer, match={"condition": "band"}),
        "listed": steer(layers=[0, 2]),
        "band on listed": steer(
            layers="all", vector=create_token_vector(lens), match={"condition": "listed"}
        ),
        "moved": steer(layers="all", vector=create_token_vector(lens, from_layer=2)),
    }
    spec = sx.Experiment(
        model=tiny_model("qwen3"),
        prompts=[ITALY],
        conditions=[{"name": name, "edits": [edit]} for name, edit in edits.items()],
        measures=[
            {"kind": "edit_size"},
            {"kind": "probe", "vectors": [create_token_vector(lens), vector_by_layer]},
        ],
    )
    assert validate_prompt_request(spec, lab.model(spec.model)) > 0
    result = lab.run(spec, progress=False)
    layers = [set(select_rows(result, "edit_size", condition=name).layer) for name in edits]
    assert layers == [{0, 2}] * 4 + [{0, 1, 2, 3}]
    assert set(result["probe"].layer) == {0, 2}


@pytest.fixture
def create_user(tmp_path):
    """`create_user(name, *seeds)` returns a user's artifacts, and a lens id there for each seed."""

    def create_user(name, *seeds):
        artifacts = ArtifactFiles(BlobStore(str(tmp_path), durable=False), name)

        def upload(path):
            return artifacts.put(Path(path).read_bytes())

        return artifacts, [upload_lens(upload, make_lens_arrays([1], seed)) for seed in seeds]

    return create_user


def test_a_lens_cached_for_one_user_is_refused_to_another(create_user, tiny_model):
    model = load_model(tiny_model("qwen3"), compile=False)
    artifacts, (lens_id,) = create_user("first", 0)
    cached_lens = LensStore(model, artifacts).open(lens_id, "lens")
    with pytest.raises(sx.InvalidSpec, match=f"^lens: you have no lens {lens_id}"):
        LensStore(model, create_user("second")[0]).open(lens_id, "lens")
    assert LensStore(model, artifacts).open(lens_id, "lens") is cached_lens


def test_cached_lenses_fit_the_budget_unless_one_job_needs_them_all(create_user, tiny_model):
    model = load_model(tiny_model("qwen3"), memory_budget=2 * 4 * WIDTH**2, compile=False)
    artifacts, (*first_job_ids, second_job_id) = create_user("user", 0, 1, 2, 3)

    def open_lenses(lens_ids):
        store = LensStore(model, artifacts)
        return [store.open(lens_id, "lens") for lens_id in lens_ids]

    assert open_lenses(first_job_ids) == open_lenses(first_job_ids)
    open_lenses([second_job_id])
    assert list(model.lenses) == [first_job_ids[-1], second_job_id]
