"""Built-in studies, and the framework for writing your own.

Every attribute is imported on first use, so listing the studies does not import pandas.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stereotax.studies.catalogue import CATALOGUE

if TYPE_CHECKING:
    from stereotax.studies.bands import compute_depth
    from stereotax.studies.bench import Bench, NotApplicable
    from stereotax.studies.findings import Findings, Rows, Settings
    from stereotax.studies.lens_loading import LensLike
    from stereotax.studies.options import Common
    from stereotax.studies.programmes import Programme, programme
    from stereotax.studies.study import Study, load

__all__ = [
    "Bench",
    "Common",
    "Findings",
    "LensLike",
    "NotApplicable",
    "Programme",
    "Rows",
    "Settings",
    "Study",
    "compute_depth",
    "load",
    "programme",
]

_EXPORTS_BY_MODULE = {
    "bands": ("compute_depth",),
    "bench": ("Bench", "NotApplicable"),
    "options": ("Common",),
    "findings": ("Findings", "Rows", "Settings"),
    "lens_loading": ("LensLike",),
    "programmes": ("Programme", "programme"),
    "study": ("Study", "load"),
}
_ENTRIES_BY_FUNCTION = {entry.function_name: entry for entry in CATALOGUE.values()}


def __getattr__(name: str) -> Any:
    if name in _ENTRIES_BY_FUNCTION:
        return _ENTRIES_BY_FUNCTION[name].load_function()
    for module_name, exported_names in _EXPORTS_BY_MODULE.items():
        if name in exported_names:
            return getattr(import_module(f"{__name__}.{module_name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_ENTRIES_BY_FUNCTION]
