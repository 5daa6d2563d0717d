"""docs/architecture.md matches the code: its names, the path of a job, and the planner's arrays."""

import ast
import re
import sys

import numpy as np
import pytest

import stereotax as sx
from stereotax_worker.engine.planner import Planner
from tests.client.test_docs import ROOT, find_code_blocks, read_page

PAGE = "docs/architecture.md"


def find_citations(text):
    """The (name, path) of each phrase of the form "`name` in [file](path)"."""
    citations = re.findall(r"`([\w.]+)`\s+in\s+\[[^]]+\]\(\.\./([^)]+)\)", text)
    return [(name, ROOT / path) for name, path in citations]


def list_definitions(node, prefix=""):
    """The qualified names of the classes, functions and variables in a module or class."""
    for child in node.body:
        if isinstance(child, ast.Assign):
            yield prefix + ast.unparse(child.targets[0])
        elif isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield prefix + child.name
        if isinstance(child, ast.ClassDef):
            yield from list_definitions(child, f"{child.name}.")


@pytest.fixture(scope="module")
def lab():
    with sx.local("cpu") as local_lab:
        yield local_lab


@pytest.fixture(scope="module")
def experiment(lab, tiny_model):
    """The page's own example, with its model loaded."""
    namespace = {"sx": sx, "model": tiny_model("llama")}
    (block,) = find_code_blocks(PAGE, "python")
    exec(block, namespace)
    assert lab.model(namespace["model"]).n_layers == 4
    return namespace["experiment"]


def test_every_cited_name_is_defined_in_its_file():
    citations = find_citations(read_page(PAGE))
    assert len(citations) > 20
    for name, path in citations:
        assert name in set(list_definitions(ast.parse(path.read_bytes()))), f"{name} in {path}"


def test_every_cited_path_exists():
    paths = re.findall(r"`(\w+/[\w/.-]*)`", read_page(PAGE))
    assert len(paths) > 10
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_a_local_job_calls_the_cited_functions_in_the_order_of_the_page(lab, experiment):
    steps = read_page(PAGE).partition("1. **Submit.**")[2].partition("### On a service")[0]
    expected = [name for name, _ in find_citations(steps)]
    called = {}

    def record_call(frame, event, _):
        if event == "call" and "stereotax" in frame.f_globals.get("__name__", ""):
            called.setdefault(frame.f_code.co_qualname)

    sys.setprofile(record_call)
    try:
        lab.run(experiment, progress=False)["answers"]
    finally:
        sys.setprofile(None)
    assert len(expected) > 10
    assert [name for name in called if name in expected] == expected


def test_the_arrays_are_those_of_the_planner(lab, experiment, monkeypatch):
    passes, plan_forward = [], Planner.plan_forward

    def record_plan(planner, tokens, *arguments):
        passes.append((tokens, plan_forward(planner, tokens, *arguments)))
        return passes[-1][1]

    monkeypatch.setattr(Planner, "plan_forward", record_plan)
    conditions = lab.run(experiment, progress=False)["answers"]["condition"]
    ((tokens, plan),) = passes
    sequences, by_node, by_row = (
        [line.split() for line in block.splitlines()[1:]]
        for block in find_code_blocks(PAGE, "text")
    )
    nodes = plan.get_nodes(np.arange(len(conditions))[:, None], np.arange(3))
    assert sequences == [
        list(map(str, [index, *tokens.texts[tokens.text_indices[index]], condition, *nodes[index]]))
        for index, condition in enumerate(conditions)
    ]
    arrays = vars(plan) | {f"rows[{layer}]": rows for layer, rows in enumerate(plan.rows)}
    assert len(by_node) == 6 and len(by_row) == 3
    for name, *values in by_node + by_row:
        assert list(map(int, values)) == list(arrays[name]), name
    prose = " ".join(read_page(PAGE).split())
    assert f"compute {sum(plan.row_counts[:4])} states" in prose
    assert f"would compute {4 * nodes.size}." in prose
