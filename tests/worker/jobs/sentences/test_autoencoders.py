"""Decoding, in process and through a real service."""

import json
import shutil

import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal
from transformers import AutoTokenizer, M2M100ForConditionalGeneration

import stereotax as sx
from stereotax.cli.parser import parse_arguments
from stereotax.cli.run import run_spec_file
from tests.server.harness import Service


def make_shifted_experiment(model, texts, **decode):
    """The condition `moved` shifts each prompt's embedding to that of the next prompt."""
    own_embedding = sx.Activation(prompts="self")
    next_embedding = sx.Activation(prompts=sx.Var(var="next"))
    difference = sx.Sum(terms=[{"vector": next_embedding}, {"vector": own_embedding, "weight": -1}])
    return sx.SentenceExperiment(
        model=model,
        prompts=[{"text": text, "vars": {"next": (i + 1) % 4}} for i, text in enumerate(texts)],
        conditions=[{"name": "clean"}, {"name": "moved", "offset": difference}],
        measures=[sx.Capture(), sx.Decode(**decode)],
    )


@pytest.mark.parametrize("beams", [1, 3])
def test_an_offset_to_another_sentence_decodes_as_that_sentence(lab, autoencoder, corpus, beams):
    experiment = make_shifted_experiment(autoencoder, corpus[:4], beams=beams)
    decoded = lab.run(experiment, progress=False)["decode"]
    assert list(decoded["text"][::2]) == corpus[:4]
    assert list(decoded["text"][1::2]) == corpus[1:4] + corpus[:1]
    assert set(decoded["finish"]) == {"eos"}


def test_a_batch_matches_transformers_on_each_text_alone(lab, autoencoder, corpus):
    decoder_directory, texts = autoencoder.split("+")[1], ["the boy", *corpus[4:7]]
    reference_model = M2M100ForConditionalGeneration.from_pretrained(decoder_directory)
    tokenizer = AutoTokenizer.from_pretrained(decoder_directory)
    result = lab.run(make_shifted_experiment(autoencoder, texts, max_new_tokens=3), False)
    for text, embedding, row in zip(
        texts, result.array()[::2], result["decode"][::2].itertuples(), strict=True
    ):
        ids = tokenizer(text, return_tensors="pt").input_ids
        assert tokenizer.decode(ids[0, [0, -1]].tolist()) == "eng_Latn</s>"
        mean = reference_model.get_encoder()(ids).last_hidden_state.mean(1, keepdim=True).detach()
        np.testing.assert_allclose(embedding, mean[0, 0], atol=1e-5)
        generated_ids = [tokenizer.eos_token_id, int(ids[0, 0])]
        for _ in range(3):
            logits = reference_model(
                encoder_outputs=(mean,), decoder_input_ids=torch.tensor([generated_ids])
            ).logits
            generated_ids.append(int(logits[0, -1].argmax()))
        assert (row.text, row.finish) == (tokenizer.decode(generated_ids[2:]), "length")


def test_a_pair_must_be_a_sonar_encoder_then_a_sonar_decoder(lab, autoencoder, encoder):
    sonar_encoder, sonar_decoder = autoencoder.split("+")
    assert lab.model(sonar_encoder).kind == "encoder"
    assert lab.model(autoencoder).kind == "autoencoder"
    with pytest.raises(sx.InvalidSpec, match="lacks weights"):
        lab.model(f"{sonar_decoder}+{sonar_encoder}")
    with pytest.raises(sx.InvalidSpec, match='they are "bert" and "m2m_100"'):
        lab.model(f"{encoder}+{sonar_decoder}")
    with pytest.raises(sx.InvalidSpec, match=r'language: .* "eng_latn"; did you mean "eng_Latn"'):
        lab.run(sx.SentenceExperiment(model=autoencoder, prompts=["boy"], language="eng_latn"))


@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server on PATH")
def test_a_service_gives_the_same_tables(lab, autoencoder, corpus, home, tmp_path, capsys):
    spec = make_shifted_experiment(autoencoder, corpus[:4])
    expected = lab.run(spec, False)
    with (
        Service(home, autoencoder) as service,
        service.connect_lab() as remote,
        service.create_http_client() as http,
    ):
        pinned = remote.model(autoencoder).pinned_name
        assert pinned.count("@sha256:") == 2
        result = remote.run(spec.model_copy(update={"model": pinned}), False)
        assert_frame_equal(result["decode"], expected["decode"])
        np.testing.assert_allclose(result.array(), expected.array(), atol=1e-5)

        response = http.post(
            "/jobs", json={"model": autoencoder, "prompts": ["a"], "measures": [{"kind": "loss"}]}
        )
        assert response.status_code == 422 and "is a sentence autoencoder" in response.text

        file = tmp_path / "spec.json"
        file.write_text(json.dumps(spec.model_dump(mode="json")))
        run_spec_file(parse_arguments(["run", str(file)]))
        assert corpus[0][:40] in capsys.readouterr().out
