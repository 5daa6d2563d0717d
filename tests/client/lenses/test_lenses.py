"""Lenses in the client: files, merging and controls, with known answers."""

import sys
from fractions import Fraction
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from transformers import AutoModelForCausalLM

import stereotax as sx
from stereotax.cli.main import main
from stereotax.lenses.validation import has_model_name
from stereotax_schemas.validation.lens_fit import resolve_source_layers
from tests.client.lenses.lens_files import (
    create_published_fields,
    random_tensor,
    write_torch_file,
    write_tuned_lens,
)
from tests.tiny import CONTEXT, WIDTH

TEXTS = [
    "The capital of Italy is Rome",
    "The red cat sat on the mat",
    "a spider has legs and the dog ran to the river",
]
FIT_OPTIONS = {"max_tokens": 8, "skip_first": 1, "progress": False}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="module")
def lab():
    with sx.local(device="cpu") as lab:
        yield lab


@pytest.fixture(scope="module")
def lens(lab, model):
    return lab.fit_lens(model, TEXTS, **FIT_OPTIONS)


@pytest.mark.parametrize(
    ("layers", "sources"), [("all", (0, 1, 2)), ("early", (0,)), ([-2, 0], (0, 2))]
)
def test_a_band_excludes_the_target_layer(lab, model, layers, sources):
    fit = sx.LensFit(model=model, texts=TEXTS, layers=layers, max_tokens=18)
    assert resolve_source_layers(fit, lab.model(model)) == sources


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"layers": [0, -1]}, "layers: layer 3 is the last block"),
        ({"layers": {"start": 1}}, "layers: layer 3 is the last block"),
        ({"layers": "late"}, "layers: layer 3 is the last block"),
        ({"max_tokens": CONTEXT + 1}, "max_tokens: 257 is past the model's context of 256"),
        ({"max_tokens": 17}, "max_tokens: 17 leaves no position .* 18 or more"),
    ],
)
def test_an_impossible_fit_is_refused_on_submit(lab, model, fields, message):
    with pytest.raises(sx.InvalidSpec, match=message):
        lab.submit(sx.LensFit(model=model, texts=TEXTS, **fields))


def test_a_lens_is_found_by_id_and_by_model(lab, model, lens, tiny_model):
    vectors = lab.upload({"v": np.ones(WIDTH)})
    assert lab.lens(lens.artifact).info == lens.info
    assert lens in lab.lenses(model) and lab.lenses(tiny_model("gpt2")) == []
    assert f"jacobian lens of {model}, layers 0-2, n_prompts 3, agreement" in repr(lens)
    with pytest.raises(sx.InvalidSpec, match="not a lens"):
        lab.lens(vectors)
    with pytest.raises(sx.NotFound):
        lab.lens("0" * 64)
    readout = lab.run(sx.Experiment(model=model, prompts=["a cat"], measures=[sx.LensReadout()]))
    with pytest.raises(sx.InvalidSpec, match="not a lens fit"):
        lab.lens(readout)


def test_saving_writes_the_published_format(lab, model, lens, tmp_path):
    lens.save(tmp_path / "new" / "lens.pt")
    fields = torch.load(tmp_path / "new" / "lens.pt", weights_only=True)
    matrices = fields.pop("J")
    assert fields == {"n_prompts": 3, "source_layers": [0, 1, 2], "d_model": WIDTH}
    reloaded = lab.load_lens(tmp_path / "new" / "lens.pt", model).matrices()
    for layer, matrix in lens.matrices().items():
        assert matrices[layer].dtype == torch.float16 and reloaded[layer].dtype == np.float32
        np.testing.assert_array_equal(matrices[layer], matrix.astype(np.float16))
        np.testing.assert_array_equal(reloaded[layer], matrices[layer])


def test_safetensors_keeps_everything_and_the_model(lab, model, lens, tiny_model, tmp_path):
    for candidate in (lens, lens.permuted_control()):
        candidate.save(tmp_path / "lens.safetensors")
        assert lab.load_lens(tmp_path / "lens.safetensors", model) == candidate
    with pytest.raises(sx.InvalidSpec, match="was fitted for"):
        lab.load_lens(tmp_path / "lens.safetensors", tiny_model("gpt2"))


def test_what_the_published_format_cannot_store_is_refused(lab, model, lens, tmp_path):
    write_tuned_lens(tmp_path, base_model_name_or_path=model)
    overflowing_file = write_torch_file(
        tmp_path, create_published_fields(layers=[1], J={1: torch.full((WIDTH, WIDTH), 1e5)})
    )
    before = sorted(tmp_path.iterdir()), overflowing_file.read_bytes()
    for candidate, message in [
        (lab.load_lens(overflowing_file, model), r"layer 1 reaches 1e\+05"),
        (lab.load_lens(tmp_path, model), "tuned"),
        (lens.permuted_control(), "permuted"),
        (lens.random_control(), "random"),
    ]:
        with pytest.raises(sx.InvalidSpec, match=message):
            candidate.save(overflowing_file)
    with pytest.raises(sx.InvalidSpec, match="suffix selects the format"):
        lens.save(tmp_path / "lens.npz")
    with pytest.raises(sx.InvalidSpec, match="cannot write"):
        lens.save(overflowing_file / "lens.pt")
    assert (sorted(tmp_path.iterdir()), overflowing_file.read_bytes()) == before


def test_a_checkpoint_gives_the_mean_of_its_completed_prompts(lab, model, tmp_path):
    total = random_tensor(WIDTH, WIDTH)
    fields = {"jacobian_sum": {1: total}, "n_done": 4, "next_idx": 6, "source_layers": [1]}
    lens = lab.load_lens(
        write_torch_file(tmp_path, fields | {"target_layer": 3, "skip_first": 5}), model
    )
    np.testing.assert_array_equal(lens.matrices()[1], total / 4)
    assert (lens.n_prompts, lens.info.skip_first, lens.info.source) == (4, 5, "lens.pt")
    with pytest.raises(sx.InvalidSpec, match="towards layer 2"):
        lab.load_lens(write_torch_file(tmp_path, fields | {"target_layer": 2}), model)


@torch.no_grad()
def test_a_tuned_lens_reads_each_layer_with_the_next_blocks_translator(lab, model, tmp_path):
    translators, ids = write_tuned_lens(tmp_path, base_model_name_or_path=model), [5, 9, 21]
    lens = lab.load_lens(str(tmp_path), model)
    assert (lens.layers, lens.info.method) == ((0, 1, 2), "tuned")
    readout = sx.LensReadout(lens=lens, layers=list(lens.layers), top_k=1)
    rows = lab.run({"model": model, "prompts": [{"token_ids": ids}], "measures": [readout]})["lens"]
    reference_model = AutoModelForCausalLM.from_pretrained(model)
    states = reference_model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    for row, h, translator in zip(rows.itertuples(), states[1:-1], translators[1:], strict=True):
        best = reference_model.lm_head(reference_model.model.norm(h + translator(h)))[0, -1].max(0)
        assert row.token_id == best.indices.item()
        assert row.logit == pytest.approx(best.values.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "tuned for .*, of 3 layers"),
        ({"base_model_name_or_path": "maker/other"}, "tuned for maker/other@main, not for"),
        ({"bias": False}, "'0.bias' is missing or unexpected"),
        ({"lens_type": "mlp"}, "not a linear tuned lens"),
        ({"d_model": None}, "config.json is not a tuned lens's .d_model"),
    ],
)
def test_a_tuned_lens_must_match_its_config_and_model(lab, model, tmp_path, changes, message):
    write_tuned_lens(tmp_path, **{"base_model_name_or_path": model} | changes)
    with pytest.raises(sx.InvalidSpec, match=message):
        lab.load_lens(tmp_path, model)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (create_published_fields(width=8), "width 8, but"),
        (create_published_fields(layers=[0, 9]), "has layer 9, but"),
        (
            create_published_fields(layers=[1], J={1: torch.full((WIDTH, WIDTH), torch.nan)}),
            "J/1 has NaN",
        ),
        (
            create_published_fields(layers=[1], J={1: torch.ones(WIDTH, 3)}),
            r"layer 1 must be .* \[32, 3\]",
        ),
        (create_published_fields(source_layers=[0, 1]), '"source_layers" is'),
        (
            create_published_fields(provenance={"model_id": "maker/Other"}),
            "fitted for maker/Other, not for",
        ),
        (
            create_published_fields(config={"hf_model_name": "maker/Other"}),
            "fitted for maker/Other, not for",
        ),
        (create_published_fields(provenance={"target_layer": 2}), "towards layer 2"),
        (create_published_fields(config={"relative_end_transport_layer": -2}), "towards layer -2"),
        (
            create_published_fields(provenance={"capture_point": "mlp_out"}),
            "\"capture_point\" is 'mlp_out'",
        ),
        (
            create_published_fields(provenance={"stream_reduce": "mean"}),
            "\"stream_reduce\" is 'mean'",
        ),
        (create_published_fields(J={}), '"J" must map'),
        (create_published_fields(n_prompts=0), '"n_prompts" is 0'),
        (create_published_fields(note=Fraction(1, 2)), "would run code .fractions.Fraction"),
        ({"weight": torch.ones(2)}, "not a lens.*'weight'"),
        (torch.ones(2), "not a lens"),
    ],
)
def test_a_bad_lens_is_refused_by_name(lab, model, tmp_path, fields, message):
    before = lab.artifacts()
    with pytest.raises(sx.InvalidSpec, match=f"lens.pt: .*{message}"):
        lab.load_lens(write_torch_file(tmp_path, fields), model)
    assert lab.artifacts() == before


@pytest.mark.parametrize("name", ["lens.pt", "lens.safetensors"])
def test_a_missing_or_corrupt_file_is_refused(lab, model, lens, tmp_path, name):
    path = tmp_path / name
    with pytest.raises(sx.InvalidSpec, match=f"{name}: cannot read it"):
        lab.load_lens(str(path), model)
    lens.save(path)
    for corrupt in (path.read_bytes()[:-500], b"", b"<html>Not found</html>"):
        path.write_bytes(corrupt)
        with pytest.raises(sx.InvalidSpec, match=f"{name}: truncated, or not a"):
            lab.load_lens(path, model)


def test_without_torch_only_pt_files_fail(lab, model, lens, tmp_path, monkeypatch):
    path = write_torch_file(tmp_path, create_published_fields())
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(sx.Unavailable, match="torch is not installed"):
        lab.load_lens(path, model)
    lens.save(tmp_path / "lens.safetensors")
    assert lab.load_lens(tmp_path / "lens.safetensors", model) == lens


def test_merged_fits_equal_one_fit_on_all_their_texts(lab, model, lens, tmp_path):
    one, two = (
        lab.fit_lens(model, TEXTS[0], **FIT_OPTIONS),
        lab.fit_lens(model, TEXTS[1:], **FIT_OPTIONS),
    )
    both = one.merge(two)
    assert (both.n_prompts, both.info.max_tokens, both.agreement) == (3, 8, {})
    assert both in lab.lenses(model)
    for layer, matrix in lens.matrices().items():
        np.testing.assert_allclose(both.matrices()[layer], matrix, atol=1e-5)
    both.save(tmp_path / "both.pt")
    for first, second in [
        (one, one),
        (both, two),
        (both, lab.load_lens(tmp_path / "both.pt", model)),
    ]:
        with pytest.raises(sx.InvalidSpec, match="count twice"):
            first.merge(second)


def test_fits_that_share_a_text_do_not_merge(lab, model, tmp_path):
    one, two = (lab.fit_lens(model, text, **FIT_OPTIONS) for text in TEXTS[:2])
    one.merge(two).save(tmp_path / "both.safetensors")
    # The first text differs from TEXTS[1] only after max_tokens.
    overlapping = lab.fit_lens(model, [TEXTS[1] + " in Rome", TEXTS[2]], **FIT_OPTIONS)
    for other in (two, lab.load_lens(tmp_path / "both.safetensors", model)):
        with pytest.raises(sx.InvalidSpec, match="lenses 1 and 2 share 1 of their texts"):
            overlapping.merge(other)
    assert overlapping.merge(one).n_prompts == 3


def test_a_lens_file_without_bos_dtype_and_texts_keeps_its_id_and_merges(lab, model, tmp_path):
    first, second = (lab.fit_lens(model, text, **FIT_OPTIONS) for text in TEXTS[:2])
    metadata = {"lens": first.info.model_dump_json(exclude={"bos", "dtype", "text_hashes"})}
    data = safetensors.numpy.save(lab.download(first.artifact), metadata)
    (tmp_path / "lens.safetensors").write_bytes(data)
    loaded = lab.load_lens(tmp_path / "lens.safetensors", model)
    assert loaded.artifact == sha256(data).hexdigest()
    assert loaded.merge(second).n_prompts == 2


@pytest.mark.parametrize("has_parameters", [False, True])
def test_a_published_lens_with_matching_provenance_loads(has_parameters, lab, model, tmp_path):
    model_id = f"maker/{Path(model).name.upper()}"
    provenance = {"model_id": model_id, "target_layer": 3, "skip_first": 4, "t_max": 64}
    fields = create_published_fields(provenance=provenance | {"capture_point": "block_output"})
    if has_parameters:
        config = {"hf_model_name": model_id, "d_model": WIDTH, "num_prompts_trained_on": 7}
        config |= {"skip_first_n_positions": 4, "max_seq_len": 64}
        fields = {"parameters": {"jacobians": fields["J"]}, "config": config}
    lens = lab.load_lens(write_torch_file(tmp_path, fields), model)
    assert (lens.n_prompts, lens.info.skip_first, lens.info.max_tokens) == (7, 4, 64)
    np.testing.assert_array_equal(lens.matrices()[2], create_published_fields()["J"][2])


@pytest.mark.parametrize(
    ("name", "revision", "expected"),
    [
        ("maker/tiny@step1", "a" * 40, True),
        ("maker/Tiny-Base", "a" * 40, False),
        ("/models/Tiny/", "sha256:a", True),
        ("/models/Tiny/fine-tuned", "sha256:a", False),
        ("/cache/models--maker--Tiny/snapshots/abc", "sha256:a", True),
    ],
)
def test_a_model_has_the_name_of_its_repository_or_directory(name, revision, expected, lab, model):
    info = lab.model(model).model_copy(update={"name": name, "revision": revision})
    assert has_model_name(info, "maker/Tiny") is expected


def test_only_fits_that_differ_in_their_texts_merge(lab, model, lens, tiny_model, tmp_path):
    other_file = write_torch_file(tmp_path, create_published_fields(layers=(0, 1, 2)))
    for other, message in [
        (lab.fit_lens(model, TEXTS[0], **FIT_OPTIONS | {"skip_first": 2}), "skip_first 2, but"),
        (lab.fit_lens(model, TEXTS[0], **FIT_OPTIONS, bos="never"), "bos never, but"),
        (lab.load_lens(other_file, tiny_model("gpt2")), "the model"),
        (
            lab.load_lens(write_torch_file(tmp_path, create_published_fields()), model),
            r"layers \(0, 2\), but",
        ),
        (lens.random_control(), "lens 2 is a random"),
        (lens.artifact, "not a Lens"),
    ]:
        with pytest.raises(sx.InvalidSpec, match=message):
            lens.merge(other)


def test_the_random_control_keeps_the_spectrum_and_nothing_else(lab, model, lens, tmp_path):
    control = lens.random_control(seed=1)
    assert control == lens.random_control(np.int64(1)) != lens.random_control(seed=2)
    for real, random in zip(lens.matrices().values(), control.matrices().values(), strict=True):
        np.testing.assert_allclose(np.linalg.svdvals(random), np.linalg.svdvals(real), atol=1e-4)
        assert abs(np.corrcoef(real.ravel(), random.ravel())[0, 1]) < 0.15
    # Of a matrix of rank one, the control is a·bᵀ. Without the sign correction, a[0]·b[0] > 0.
    corner = torch.zeros(WIDTH, WIDTH).index_put_((torch.tensor(0),) * 2, torch.tensor(1.0))
    rank_one = lab.load_lens(
        write_torch_file(tmp_path, create_published_fields(layers=[0], J={0: corner})), model
    )
    signs = {np.sign(rank_one.random_control(seed).matrices()[0][0, 0]) for seed in range(10)}
    assert signs == {-1, 1}
    with pytest.raises(sx.InvalidSpec, match="control already"):
        control.permuted_control()
    with pytest.raises(sx.InvalidSpec, match="seed"):
        lens.random_control(-1)


def test_the_permuted_control_scores_a_token_by_anothers_logit(lab, model, lens):
    control = lens.permuted_control(seed=3)
    permutation = lab.download(control.artifact)["permutation"]
    assert sorted(permutation) == list(range(lab.model(model).vocab_size)) != list(permutation)
    measures = [
        sx.LensReadout(name=name, lens=candidate, layers=1, top_k=5)
        for name, candidate in {"real": lens, "control": control}.items()
    ]
    result = lab.run({"model": model, "prompts": ["a cat"], "measures": measures})
    assert list(permutation[result["control"]["token_id"]]) == list(result["real"]["token_id"])


def test_the_commands_work_in_process(model, tmp_path, capsys):
    def run_command(*arguments):
        assert main(["lens", *map(str, arguments), "--local", "--device=cpu"]) == 0
        return capsys.readouterr().out.strip()

    assert run_command("list") == "no lenses"
    lens = run_command(
        "load", write_torch_file(tmp_path, create_published_fields()), "--model", model
    )
    control = run_command("control", "permuted", lens, "--seed", 4)
    rows = [" ".join(row.split()) for row in run_command("list", "--model", model).splitlines()]
    assert set(rows[1:]) == {
        f"{control} permuted control (seed 4) 0,2 7 - - {model}",
        f"{lens} jacobian lens 0,2 7 - - {model}",
    }
    options = "--prompts=1", "--max-tokens=20", "--bos=never"
    assert sx.local().lens(run_command("fit", "--model", model, *options)).info.bos == "never"
