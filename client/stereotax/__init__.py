"""Stereotax: describe an intervention on a language model as data, and get tables back."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stereotax.lab_factory import connect, local
from stereotax.sweeps import sweep
from stereotax_schemas.errors import (
    Conflict,
    Forbidden,
    InvalidSpec,
    JobCancelled,
    JobFailed,
    NotFound,
    OverQuota,
    StereotaxError,
    StillRunning,
    TooLarge,
    Unauthorized,
    Unavailable,
    VersionMismatch,
)
from stereotax_schemas.records.artifacts import ArtifactInfo
from stereotax_schemas.records.jobs import JobStatus
from stereotax_schemas.records.lenses import LensInfo
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.edits import (
    Ablate,
    ComposedPatch,
    KnockoutWindow,
    LesionSet,
    Match,
    Steer,
    Swap,
)
from stereotax_schemas.specs.experiment import Condition, Experiment, Prompt
from stereotax_schemas.specs.lens_fit import LensFit
from stereotax_schemas.specs.measures import (
    KL,
    Answers,
    Attention,
    Capture,
    Decompose,
    EditSize,
    Generate,
    LensReadout,
    Loss,
    Probe,
)
from stereotax_schemas.specs.prompts import (
    FunctionCall,
    Message,
    MessageSpan,
    Passage,
    TokenSpan,
    ToolCall,
)
from stereotax_schemas.specs.selectors import Range, SpanToken
from stereotax_schemas.specs.sentences import (
    Decode,
    SentenceCondition,
    SentenceExperiment,
    Similarity,
)
from stereotax_schemas.specs.vectors import (
    Activation,
    Exact,
    Project,
    Random,
    Stored,
    Sum,
    Term,
    TokenDirection,
    Values,
    Var,
)
from stereotax_schemas.version import VERSION

if TYPE_CHECKING:
    from stereotax.job import Job
    from stereotax.lab import Lab
    from stereotax.lenses.lens import Lens
    from stereotax.result import Result, load_result
    from stereotax_data.prompt_files import read_prompts
    from stereotax_data.texts import read_texts

__version__ = VERSION

__all__ = [
    "KL",
    "Ablate",
    "Activation",
    "Answers",
    "ArtifactInfo",
    "Attention",
    "Capture",
    "ComposedPatch",
    "Condition",
    "Conflict",
    "Decode",
    "Decompose",
    "EditSize",
    "Exact",
    "Experiment",
    "Forbidden",
    "FunctionCall",
    "Generate",
    "InvalidSpec",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobStatus",
    "KnockoutWindow",
    "Lab",
    "Lens",
    "LensFit",
    "LensInfo",
    "LensReadout",
    "LesionSet",
    "Loss",
    "Match",
    "Message",
    "MessageSpan",
    "ModelInfo",
    "NotFound",
    "OverQuota",
    "Passage",
    "Probe",
    "Project",
    "Prompt",
    "Random",
    "Range",
    "Result",
    "SentenceCondition",
    "SentenceExperiment",
    "Similarity",
    "SpanToken",
    "Steer",
    "StereotaxError",
    "StillRunning",
    "Stored",
    "Sum",
    "Swap",
    "Term",
    "TokenDirection",
    "TokenSpan",
    "TooLarge",
    "ToolCall",
    "Unauthorized",
    "Unavailable",
    "Values",
    "Var",
    "VersionMismatch",
    "connect",
    "load_result",
    "local",
    "read_prompts",
    "read_texts",
    "sweep",
]

# These import pandas or SciPy, which take longer to import than all the rest.
_LAZY_ATTRIBUTES = {
    "Job": "stereotax.job",
    "Lab": "stereotax.lab",
    "Lens": "stereotax.lenses.lens",
    "Result": "stereotax.result",
    "load_result": "stereotax.result",
    "read_prompts": "stereotax_data.prompt_files",
    "read_texts": "stereotax_data.texts",
}
_LAZY_MODULES = ("plots", "stats", "studies")


def __getattr__(name: str) -> Any:
    if name in _LAZY_ATTRIBUTES:
        return getattr(import_module(_LAZY_ATTRIBUTES[name]), name)
    if name in _LAZY_MODULES:
        return import_module(f"stereotax.{name}")
    raise AttributeError(f"module 'stereotax' has no attribute {name!r}")
