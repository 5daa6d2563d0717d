"""Reading specs from JSON and YAML files."""

from pathlib import Path

import pytest

import stereotax as sx
from stereotax.io.spec_files import read_spec
from stereotax_schemas.examples import TITLES, load_example

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize("name", TITLES)
def test_the_examples_are_those_that_the_demo_and_the_api_docs_use(name):
    assert sx.Experiment.parse(read_spec(EXAMPLES / f"{name}.json")) == sx.Experiment(
        **load_example(name)
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, text) for text in ("No", "yes", "on", "007", "12:30", "2024-01-02", "1_000", "=")),
        *[("1e-3", 0.001), ("-2", -2), (".5", 0.5), ("true", True), ("null", None), ("'3'", "3")],
    ],
)
def test_yaml_scalars_are_resolved_as_in_json(tmp_path, text, expected):
    (tmp_path / "spec.yaml").write_text(f"x: {text}\n")
    actual = read_spec(tmp_path / "spec.yaml")["x"]
    assert (actual, type(actual)) == (expected, type(expected))


def test_yaml_anchors_can_be_merged_and_overridden(tmp_path):
    (tmp_path / "spec.yml").write_text(
        "a: &edit {kind: steer, layers: 1}\nb: {<<: *edit, layers: 2}"
    )
    assert read_spec(tmp_path / "spec.yml")["b"] == {"kind": "steer", "layers": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["spec.json", "spec.yaml"])
def test_files_with_a_bom_or_crlf_are_read(tmp_path, name, encoding):
    (tmp_path / name).write_bytes('{"text":\r\n "Zürich"}\r\n'.encode(encoding))
    assert read_spec(tmp_path / name) == {"text": "Zürich"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("spec.json", b'{"a": {"seed": 1, "seed": 2}}', '"seed" is given twice'),
        ("spec.yaml", b"a:\n  seed: 1\n  seed: 2\n", r'(?s)"seed" is given twice.*line 3'),
        ("spec.json", b'{\n"a": 1,\n', "line 3"),
        ("spec.yaml", b"a: \xfc\n", "save it as UTF-8"),
        ("spec.yaml", b"", "expected one experiment"),
        ("spec.yaml", b"a: !!python/object/apply:os.getcwd []", "constructor"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(sx.InvalidSpec, match=message):
        read_spec(tmp_path / name)
