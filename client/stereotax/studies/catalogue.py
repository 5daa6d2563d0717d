"""Names and descriptions of the built-in studies. A study's module is imported on demand."""

from collections.abc import Callable
from importlib import import_module
from inspect import Parameter, getdoc, signature
from typing import Any, NamedTuple

from stereotax_schemas.errors import InvalidSpec, suggest_name


class StudyEntry(NamedTuple):
    name: str
    package: str
    description: str

    @property
    def function_name(self) -> str:
        return self.name.replace("-", "_")

    @property
    def module(self) -> str:
        return f"stereotax.studies.{self.package}.{self.function_name}"

    def load_function(self) -> Callable[..., Any]:
        """Import the study's function, which returns a `Study`."""
        function: Callable[..., Any] = getattr(import_module(self.module), self.function_name)
        return function

    def get_options(self) -> dict[str, Parameter]:
        """Return the function's parameters other than `lab`, `model` and the common options."""
        parameters = list(signature(self.load_function()).parameters.values())[2:]
        return {option.name: option for option in parameters if option.kind != option.VAR_KEYWORD}

    def format_help(self) -> str:
        """Return the function's docstring, and the defaults other than None."""
        defaults = [
            f"    {name}={option.default!r}"
            for name, option in self.get_options().items()
            if option.default is not None
        ]
        text = f"{self.name}: {getdoc(self.load_function())}"
        return "\n".join([text, "", "Defaults:", *defaults]) if defaults else text


_DESCRIPTIONS = {
    "lenses": {
        "readout": "What the Jacobian lens reads that the logit lens and control lenses do not",
        "concept-swap": "Whether swapping the unspoken step of a two-hop question moves its answer",
        "workspace": "Whether lens concepts are reported, steered, reused and selective",
        "bounded-edit": "One small edit, chosen on development data, against matched controls",
    },
    "operators": {
        "factorize": "How the residual splits into operand, operator and their interaction",
        "swap": "Whether one vector turns one relation into another, against random vectors",
        "dose": "An operator swap by dose, position and band width, with its side effects",
        "nulls": "An operator swap against shuffled labels, wrong layers and other nulls",
        "layer-sweep": "Where operators are decodable, represented and causal",
        "compose": "Whether a state built from operand and operator works like the real one",
        "vocab-split": "Whether an operator direction is more than a push towards its answers",
    },
    "circuits": {
        "criticality": "Which heads, alone or together, the model cannot do without",
        "induction": "The heads whose lesion ends copying, against matched controls",
        "lesion": "Whether lesions of operator and operand units cause their own kinds of error",
        "knockout": "In which layers the query must attend to the entity",
        "trace": "Activation and path patching, by layer, position and head",
        "contrast": "A contrastive steering vector on a chat model, by layer and dose",
    },
    "embeddings": {
        "analogy": "Whether a change to a sentence is one offset between sentence embeddings",
    },
}
CATALOGUE = {
    name: StudyEntry(name, package, description)
    for package, studies in _DESCRIPTIONS.items()
    for name, description in studies.items()
}
LANGUAGE_STUDIES = tuple(name for name, entry in CATALOGUE.items() if entry.package != "embeddings")
"""The studies that `programme` runs by default."""


def find_study(name: str) -> StudyEntry:
    if (entry := CATALOGUE.get(name.replace("_", "-"))) is None:
        raise InvalidSpec(f'study: unknown study "{name}"; {suggest_name(name, CATALOGUE)}')
    return entry
