"""Embeddings, offsets and similarity, against sentence-transformers and NumPy."""

import json
import shutil

import numpy as np
import pytest
import torch
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import stereotax as sx
from stereotax_worker.jobs.sentences import prepare
from tests.client.test_docs import find_code_blocks
from tests.worker.checkpoint_files import copy_checkpoint, negate_matrices
from tests.worker.recorded_graph import get_loaded_model

TEXTS = ["The nurse chases the boy.", "boy", "Did the kind KING not see the queen in Rome?"]


@pytest.fixture(scope="module")
def reference_model(encoder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(encoder, device="cpu")


@pytest.fixture
def run(lab, encoder):
    def run(prompts=TEXTS, **fields):
        return lab.run({"kind": "sentences", "model": encoder, "prompts": prompts, **fields}, False)

    return run


def with_offset(vector, **fields):
    return {"conditions": [{"name": "moved", "offset": vector, **fields}]}


def test_normalized_embeddings_match_sentence_transformers_and_the_default_omits_normalize(
    run, reference_model
):
    assert_allclose(run(normalize=True).array(), reference_model.encode(TEXTS), atol=1e-6)
    transformer, pooling, dense, _ = reference_model
    pooled = dense(pooling(transformer(reference_model.preprocess(TEXTS, prompt="by "))))
    assert_allclose(run().array(), pooled["sentence_embedding"].detach(), atol=1e-5)


def test_an_embedding_does_not_depend_on_its_batch_or_chunk(
    run, reference_model, corpus, monkeypatch
):
    monkeypatch.setattr(prepare, "_MAX_CHUNK_BYTES", 4000)
    texts = corpus[:120] + TEXTS + corpus[:2]
    batched = run(texts, normalize=True).array()
    assert_allclose(batched, reference_model.encode(texts), atol=1e-6)
    assert_allclose(batched[121], run(["boy"], normalize=True).array()[0], atol=1e-6)
    assert_array_equal(batched[:2], batched[-2:])


def test_every_kind_of_vector_gives_its_known_offset(run, lab):
    embeddings, v = run().array(), np.linspace(-1, 1, 16)
    mean = sx.Activation(prompts=["0", sx.Passage(text=TEXTS[2])])
    offsets = {
        "values": (sx.Values(values=v), v),
        "stored": (sx.Stored(artifact=lab.upload({"v": v}), key="v"), v),
        "mean": (mean, embeddings[[0, 2]].mean(0)),
        "sum": (
            sx.Sum(terms=[{"vector": "v"}, {"vector": mean, "weight": -2}]),
            v - embeddings[0] - embeddings[2],
        ),
        "own": (
            sx.Project(vector=sx.Activation(prompts="self"), onto="v"),
            np.outer(embeddings @ v, v) / (v @ v),
        ),
    }
    conditions = [{"name": k, "offset": spec, "strength": -0.5} for k, (spec, _) in offsets.items()]
    result = run(vectors={"v": sx.Values(values=v)}, conditions=conditions)
    for name, (_, expected) in offsets.items():
        actual = result.array(result["capture"].query(f"condition == '{name}'"))
        assert_allclose(actual, embeddings - 0.5 * expected, atol=1e-5, err_msg=name)


def test_a_random_offset_has_its_norm_and_belongs_to_its_prompt(run):
    spec = with_offset(sx.Random(like=sx.Values(values=[0.5] * 16), per="prompt"))
    random_offsets = run(**spec).array() - run().array()
    assert_allclose(norm(random_offsets, axis=1), 2, rtol=1e-5)
    assert norm(random_offsets[0] - random_offsets[1]) > 1
    alone = run([{"id": "2", "text": TEXTS[2]}], **spec).array() - run(TEXTS[2:]).array()
    assert_allclose(alone[0], random_offsets[2], atol=1e-5)


def test_a_captured_mean_is_a_stored_vector(run):
    result, embeddings = run(measures=[sx.Capture(reduce="mean", over="prompts")]), run().array()
    row = result["capture"].iloc[0]
    stored = sx.Stored(artifact=row["artifact"], key=row["key"])
    assert_allclose(
        run(**with_offset(stored, strength=-1)).array(), embeddings - embeddings.mean(0), atol=1e-5
    )
    all_rows = sx.Stored(artifact=run()["capture"]["artifact"][0], key="embeddings")
    with pytest.raises(sx.InvalidSpec, match="has 3 rows, and an offset is one"):
        run(**with_offset(all_rows))


def test_similarity_ranks_shared_and_own_candidates_once_each(run, reference_model):
    prompts = [
        sx.Prompt(text=TEXTS[0], vars={"own": ["king", "boy"]}, labels={"group": "a"}),
        sx.Prompt(text="queen", vars={"own": "QUEEN"}),
    ]
    candidates = ["boy", "queen", "boy", sx.Var(var="own")]
    measures = [{"kind": "similarity", "candidates": candidates, "name": "all"}]
    result = run(prompts, measures=[*measures, sx.Similarity(candidates=candidates, top_k=1)])
    first = result["all"].query("group == 'a'")
    assert sorted(first["candidate"]) == ["boy", "king", "queen"]
    assert list(first["rank"]) == [1, 2, 3] and first["cosine"].is_monotonic_decreasing
    cosines = reference_model.encode(list(first["candidate"])) @ reference_model.encode(TEXTS[0])
    assert_allclose(first["cosine"], cosines, atol=1e-5)
    assert list(result["similarity"]["candidate"].str.lower()) == [first["candidate"][0], "queen"]


def test_unknown_tokens_are_counted(run):
    assert run(["the zebra"])["prompts"].loc[0, ["n_tokens", "n_unknown"]].tolist() == [5, 1]


@pytest.mark.parametrize(
    ("option", "expected"), [(True, {"blocks": "sentence models are not compiled"}), ("auto", {})]
)
def test_provenance_says_that_a_sentence_model_is_not_compiled(encoder, option, expected):
    with sx.local("cpu", compile=option) as lab:
        provenance = lab.run(sx.SentenceExperiment(model=encoder, prompts=TEXTS), False).provenance
    assert (provenance["compiled"], provenance["compile_fallbacks"]) == ([], expected)


def test_the_example_in_the_docs_runs(encoder, capsys):
    code = find_code_blocks("docs/sentences.md", "python")[0]
    exec(code.replace("sentence-transformers/all-MiniLM-L6-v2", encoder), {})
    assert "(2, 16)" in capsys.readouterr().out


TOO_LONG_TEXT = "boy " * 22


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"prompts": ["boy", TOO_LONG_TEXT]},
            r"prompts\[1\]: the text takes 25 tokens, past .* 24",
        ),
        (
            {"measures": [sx.Similarity(candidates=TOO_LONG_TEXT)]},
            r"candidates\[0\]: the text takes 25",
        ),
        (
            with_offset(sx.Activation(prompts={"text": TOO_LONG_TEXT})),
            r"offset.prompts\[0\]: the text takes 25",
        ),
        ({"measures": [sx.Decode()]}, r"measures\[0\]: .* with no decoder"),
        ({"measures": [sx.Capture(layers=1)]}, r"measures\[0\].layers"),
        ({"measures": [sx.Capture(name="prompts")]}, r"measures\[0\].name"),
        ({"language": "eng_Latn"}, "takes no language token"),
        ({"prompts": [{"token_ids": [1]}]}, r"prompts\[0\].token_ids"),
        ({"prompts": [{"text": "boy", "labels": {"key": 1}}]}, 'already has a column "key"'),
        (with_offset(None, strength=2), "no offset to scale"),
        (with_offset(sx.Values(values=[1, 2])), "width 2, but the embeddings of .* have 16"),
        (with_offset(sx.Values(values=[1e300] * 16)), "its norm is past"),
        (with_offset(sx.TokenDirection(token="boy")), "offset.kind: a sentence's embedding is one"),
        (with_offset(sx.Random(like=sx.Activation(prompts="0", position=1))), "like.position"),
        (with_offset(sx.Random(from_layer=0)), "offset.from_layer"),
    ],
)
def test_an_invalid_spec_is_refused_with_the_path_of_its_field(run, fields, message):
    with pytest.raises(sx.InvalidSpec, match=message):
        run(**fields)


def test_an_over_long_document_is_refused_without_counting_all_its_tokens(run):
    documents = [f"{'the cat sees the dog ' * 10_000}{index}" for index in range(10)]
    with pytest.raises(sx.InvalidSpec, match=r"prompts\[1\]: the text takes more than 280 tok"):
        run(prompts=["the cat", *documents])


def test_a_zero_embedding_has_no_nearest_candidate(run):
    with pytest.raises(sx.JobFailed, match=r"prompts\[0\] zero"):
        spec = with_offset(sx.Activation(prompts="self"), strength=-1)
        run(**spec, measures=[sx.Similarity(candidates="boy")])


def test_the_wrong_kind_of_model_is_refused_by_name(lab, encoder, tiny_model):
    llama = tiny_model("llama")
    assert (lab.model(encoder).kind, lab.model(llama).kind) == ("encoder", "language")
    for model, submit in (
        (encoder, lambda: lab.run({"model": encoder, "prompts": ["a"], "measures": [sx.Loss()]})),
        (encoder, lambda: lab.tokenize(encoder, "a")),
        (encoder, lambda: lab.fit_lens(encoder)),
        (encoder, lambda: sx.studies.programme(lab, encoder)),
        (llama, lambda: lab.submit(sx.SentenceExperiment(model=llama, prompts=["a"]))),
        (llama, lambda: sx.studies.analogy(lab, llama)),
    ):
        kind = "a language model" if model == llama else "a sentence encoder"
        with pytest.raises(sx.InvalidSpec, match=f"model: {model} is {kind}, and .* needs"):
            submit()


def test_the_revision_covers_the_pooling_and_a_damaged_copy_is_refused(lab, encoder, tmp_path):
    def copy_with_change(name, file, change):
        path = shutil.copytree(encoder, tmp_path / name) / file
        path.write_text(json.dumps(change(json.loads(path.read_text()))))
        return tmp_path / name

    other = copy_with_change(
        "max", "1_Pooling/config.json", lambda config: config | {"pooling_mode": "max"}
    )
    assert lab.model(other).revision != lab.model(encoder).revision
    custom = copy_with_change(
        "custom", "modules.json", lambda modules: [modules[0] | {"type": "mine.Module"}]
    )
    with pytest.raises(sx.InvalidSpec, match="needs code of its own"):
        lab.model(custom)
    file = copy_with_change("incomplete", "modules.json", list) / "model.safetensors"
    save_file({k: v for k, v in load_file(file).items() if ".1.output." not in k}, file)
    with pytest.raises(sx.InvalidSpec, match=r"lacks weights such as encoder.layer.1.output"):
        lab.model(file.parent)


@pytest.mark.parametrize("fixture_name", ["encoder", "autoencoder"])
def test_loaded_weights_stay_and_a_changed_directory_is_reloaded(fixture_name, request, tmp_path):
    sources = request.getfixturevalue(fixture_name).split("+")
    directories = [shutil.copytree(source, tmp_path / str(i)) for i, source in enumerate(sources)]
    name = "+".join(map(str, directories))
    with sx.local(device="cpu", kernels="torch") as lab:
        model = get_loaded_model(lab, name)
        modules = [model.decoder.network if model.decoder else model.encoder.pipeline]
        modules.append(model.encoder.network)
        weights = [weight for module in modules for weight in module.parameters()]
        expected = [weight.clone() for weight in weights]
        for weights_file in tmp_path.rglob("model.safetensors"):
            negate_matrices(weights_file.parent)
        assert all(map(torch.equal, weights, expected))
        assert lab.model(name).revision != model.info.revision


def test_an_adapter_and_a_mismatched_config_are_refused(lab, encoder, tmp_path):
    directory = copy_checkpoint(encoder, tmp_path, intermediate_size=40)
    with pytest.raises(sx.InvalidSpec, match=r"has shape \[48\], but the config gives \[40\]"):
        lab.model(directory)
    (directory / "adapter_config.json").write_text("{}")
    with pytest.raises(sx.InvalidSpec, match="has a PEFT adapter"):
        lab.model(directory)
