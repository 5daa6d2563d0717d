"""The names that `stereotax` exports, and the modules that importing it loads."""

import subprocess
import sys
from typing import get_args

import stereotax as sx
from stereotax_schemas import errors
from stereotax_schemas.specs.edits import AnyEdit
from stereotax_schemas.specs.measures import AnyMeasure
from stereotax_schemas.specs.vectors import AnyVector


def list_imported_modules(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(process.stdout.split())


def test_every_spec_and_error_is_exported():
    spec_classes = {*get_args(AnyEdit), *get_args(AnyMeasure), *get_args(AnyVector)}
    classes = [value for value in vars(errors).values() if isinstance(value, type)]
    error_classes = {value for value in classes if issubclass(value, Exception)}
    exported = {name: getattr(sx, name) for name in sx.__all__}
    assert spec_classes | error_classes <= set(exported.values())
    others = exported.keys() - {kind.__name__ for kind in spec_classes | error_classes}
    assert others == {
        *("load_result", "read_prompts", "read_texts"),
        *("connect", "local", "sweep", "Lab", "Job", "JobStatus", "Result", "ModelInfo"),
        *("Experiment", "Condition", "Prompt", "Passage", "Message", "MessageSpan", "TokenSpan"),
        *("Range", "SpanToken", "Term", "Var", "Exact", "ArtifactInfo"),
        *("Lens", "LensFit", "LensInfo", "Match", "ToolCall", "FunctionCall"),
        *("SentenceExperiment", "SentenceCondition", "Similarity", "Decode"),
    }


def test_importing_loads_no_heavy_dependency():
    modules = list_imported_modules(
        "from stereotax.cli import main, parser; parser.parse_arguments(['demo'])"
    )
    assert not modules & {"torch", "pandas", "pyarrow", "httpx", "scipy", "matplotlib"}


def test_studies_and_statistics_are_attributes():
    assert (sx.studies.__name__, sx.stats.__name__) == ("stereotax.studies", "stereotax.stats")


def test_a_remote_lab_needs_no_extra():
    modules = list_imported_modules(
        "import stereotax.cli.run; stereotax.connect('http://127.0.0.1:0', 't')"
    )
    assert "stereotax.backends.remote" in modules
    assert not modules & {"torch", "redis", "rq", "fastapi", "fsspec", "stereotax_store"}


def test_a_missing_extra_is_named():
    code = "import sys, stereotax; sys.modules['torch'] = None; stereotax.local()"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (
        "Unavailable: torch is not installed" in process.stderr and '".[worker]"' in process.stderr
    )
