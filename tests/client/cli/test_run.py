"""`stereotax run`"""

import json

import pytest

from stereotax.cli.main import main
from tests.client.io.test_spec_files import EXAMPLES


def test_run_computes_in_process_with_the_options_given(tiny_model, tmp_path, capsys):
    spec = tmp_path / "spec.yaml"
    spec.write_text(f"model: {tiny_model('gpt2')}\nprompts: [The cat]\nmeasures: [{{kind: loss}}]")
    options = ["--device=cpu", "--dtype=bfloat16", "--memory-budget=64MiB", "--kernels=torch"]
    assert main(["run", str(spec), "--local", "--out", str(tmp_path / "out"), *options]) == 0
    assert "nll" in capsys.readouterr().out
    provenance = json.loads((tmp_path / "out/provenance.json").read_text())
    assert (provenance["dtype"], provenance["kernels"]) == ("bfloat16", "torch")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--compile"], "True"),
        (["--compile=true"], "True"),
        (["--compile", "false"], "False"),
        (["--compile=auto"], "auto"),
    ],
)
def test_a_bare_compile_flag_means_true_and_does_not_consume_the_spec(capsys, flags, expected):
    assert main(["run", *flags, str(EXAMPLES / "lens.json")]) == 1
    assert f"--compile={expected}: applies only with --local" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.json"], "absent.json: No such file"),
        ([str(EXAMPLES / "lens.json")], "stereotax run --local"),
        ([str(EXAMPLES / "lens.json"), "--dtype=float16"], "only with --local"),
    ],
)
def test_run_fails_with_one_clear_message(capsys, arguments, message):
    assert main(["run", *arguments]) == 1
    assert message in capsys.readouterr().err
