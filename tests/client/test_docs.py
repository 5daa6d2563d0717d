"""The manual's examples run, and its links resolve."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import stereotax as sx
from scripts.spec_reference import render_reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL)


@pytest.fixture(scope="module")
def lab():
    with sx.local() as local_lab:
        yield local_lab


@pytest.fixture
def run_page(lab, monkeypatch, tmp_path):
    """Runs a page's Python blocks and returns their globals. The pages share one loaded model."""
    monkeypatch.setattr(sx, "local", lambda: lab)
    monkeypatch.chdir(tmp_path)

    def run_page(page):
        namespace = {"sx": sx}
        assert find_code_blocks(page, "python")
        for block in find_code_blocks(page, "python"):
            exec(block, namespace)
        return namespace

    return run_page


@pytest.mark.real_weights
class TestExamples:
    def test_the_readme(self, run_page):
        margins = run_page("README.md")["result"].margin("a", "b")["margin"]
        assert margins.iloc[0] < 0 < margins.iloc[-1]

    def test_the_experiments_page(self, lab):
        result = lab.run(json.loads(find_code_blocks("docs/experiments.md", "json")[0]))
        margins = result.margin("target", "source", baseline="clean")
        assert (margins.query("condition == 'patched'")["delta_margin"] > 5).all()

    def test_the_client_page(self, run_page):
        margins = run_page("docs/client.md")["result"].margin("a", "b")
        margins = margins.set_index("condition")["margin"]
        assert margins["clean"] < 0 < margins["block=29"]

    def test_the_recipes(self, run_page):
        namespace = run_page("docs/recipes.md")
        axes = {
            "grid": ("token", "layer"),
            "ranks": ("layer", "rank at position 4"),
            "dose_curve": ("strength", "Δ logit target − source"),
            "patching": ("token", "layer"),
            "heads": ("head", "layer"),
            "window_sweep": ("middle of the window of layers", "Δ log-probability of capital"),
        }
        for name, labels in axes.items():
            assert (
                namespace[name].axes[0].get_xlabel(),
                namespace[name].axes[0].get_ylabel(),
            ) == labels

    def test_the_lenses_page(self, run_page):
        assert run_page("docs/lenses.md")["result"]["lens"]["layer"].tolist() == [28] * 3

    def test_the_notebook(self, tmp_path):
        book = nbformat.read(ROOT / "examples/tour.ipynb", as_version=4)
        NotebookClient(book, resources={"metadata": {"path": tmp_path}}).execute()
        outputs = [out for cell in book.cells for out in cell.get("outputs", [])]
        results = [out["data"] for out in outputs if out["output_type"] == "execute_result"]
        assert sum("image/png" in data for data in results) == 3
        assert sum("text/html" in data for data in results) == 4


def test_the_files_page_reads_its_table(capsys):
    (block,) = find_code_blocks("docs/files.md", "python")
    exec(block, {})
    assert "Namibia ['NAM', '516']" in capsys.readouterr().out


def test_the_reference_is_current():
    assert read_page("docs/reference.md") == render_reference(), "run scripts/spec-reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```", "", read_page(page), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{path} is missing"
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(target), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{path} has no heading {anchor}"
