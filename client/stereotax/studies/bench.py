"""`Bench`: runs a study's jobs, collects its raw tables, and records its settings."""

import os
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal, Unpack

import pandas as pd

from stereotax.lab import Lab
from stereotax.lenses.lens import Lens
from stereotax.result import Result
from stereotax.studies import bands
from stereotax.studies.findings import Score
from stereotax.studies.lens_loading import (
    LensLike,
    describe_lens,
    get_or_fit_default_lens,
    load_lens,
)
from stereotax.studies.options import Common, CommonOptions
from stereotax.studies.storage import (
    StudyRecord,
    serialize_table,
    to_json_value,
    validate_table_name,
)
from stereotax.studies.study import Study
from stereotax_data.column_mapping import Columns
from stereotax_data.stimuli import describe_source
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import MODEL_KINDS, ModelKind
from stereotax_schemas.specs.edits import ComposedPatch
from stereotax_schemas.specs.experiment import Condition, Prompt
from stereotax_schemas.specs.measures import KL, Answers
from stereotax_schemas.specs.vectors import Activation
from stereotax_schemas.version import VERSION

_RESERVED_SETTINGS = {
    "model",
    "quick",
    "published",
    "seed",
    "layers",
    "data",
    "lens",
    "floor",
    "split_words",
}
_ROUNDING_FLOOR_QUESTIONS = {
    "The capital of Italy is": "Rome",
    "Two and two make": "four",
    "The number of legs that a spider has is": "eight",
    "On a clear day, the colour of the sky over the sea is": "blue",
}


class NotApplicable(InvalidSpec):
    """The study cannot be run on this kind of model, such as one with no chat template."""


class Bench:
    """One run of a study, from its first job to the finished `Study`."""

    models: ClassVar[tuple[ModelKind, ...]] = ("language",)
    """The model kinds that the study supports."""

    def __init__(self, name: str, lab: Lab, model: str, /, **common: Unpack[Common]) -> None:
        options = CommonOptions.parse(common)
        self.quick, self.published = options.quick, options.published
        self.seed, self.progress = options.seed, options.progress
        self.name, self.lab, self.model = name, lab, os.fspath(model)
        self.info = lab.model(self.model)
        if self.info.kind not in self.models:
            raise NotApplicable(
                f'model: {self.model} is {MODEL_KINDS[self.info.kind]}, and the study "{name}" '
                f"needs {' or '.join(MODEL_KINDS[kind] for kind in self.models)}; choose another"
            )
        self._settings: dict[str, Any] = {
            "model": self.info,
            **options.model_dump(exclude={"progress"}),
            "layers": {},
            "data": {},
        }
        self._rows: dict[str, list[pd.DataFrame]] = {}
        self._jobs: list[dict[str, Any]] = []
        self._started = time.monotonic()

    def run(self, **fields: Any) -> Result:
        """Run an `Experiment` of these `fields`, with the study's model and seed, and record it."""
        experiment = {"model": self.model, "seed": self.seed, **fields}
        return self.log(self.lab.run(experiment, progress=self.progress))

    def log(self, result: Result) -> Result:
        """Record a job that was submitted without `run`, and return its `result`."""
        job = {key: result.provenance[key] for key in ("job", "revision", "dtype", "timings")}
        if (job["revision"], job["dtype"]) != (self.info.revision, self.info.dtype):
            raise InvalidSpec(
                f"model: {self.model} became revision {job['revision']:.12} in {job['dtype']} "
                "during the study; run it again"
            )
        self._jobs.append(job)
        return result

    def keep(self, name: str, rows: pd.DataFrame) -> None:
        """Append `rows` to the raw table `name`. A named index becomes columns."""
        validate_table_name(name)
        rows = rows.reset_index(drop=all(level is None for level in rows.index.names))
        serialize_table(name, rows)  # fails now rather than after the last job
        self._rows.setdefault(name, []).append(rows)

    def record(self, **settings: Any) -> None:
        """Save `settings` for `score`, which receives them after a JSON round trip."""
        if reserved := settings.keys() & _RESERVED_SETTINGS:
            raise InvalidSpec(f'settings: "{min(reserved)}" is reserved by Bench; use another name')
        self._settings |= to_json_value(settings)

    def data(
        self, given: object, builtin: str, role: str = "stimuli", columns: Columns | None = None
    ) -> None:
        """Record the data source: the caller's `given`, or if that is None the data `builtin`."""
        self.record_origin(describe_source(given, builtin, columns), role)

    def record_origin(self, origin: str, role: str = "stimuli") -> None:
        """Record the `origin` of a grid or corpus, which describes its own source."""
        self._settings["data"][role] = origin

    def layers(self, name: str, layers: Iterable[int]) -> list[int]:
        """Record `layers` for the report and as `settings["layers"][name]`, and return them."""
        resolved = [self.info.resolve_layer(int(layer), name) for layer in layers]
        if self._settings["layers"].setdefault(name, resolved) != resolved:
            raise InvalidSpec(
                f'layers: "{name}" is already recorded with other layers; use another name'
            )
        return list(resolved)

    def band(self, name: bands.Band = "workspace", lens: Lens | None = None) -> list[int]:
        """Record and return a band's layers. With `lens`, only its fitted ones, as `lens_NAME`."""
        return self._record_band(name, self._select_band(name, lens), lens)

    def middle(self, lens: Lens | None = None) -> int:
        """Record and return the workspace's middle layer."""
        return self._record_band(
            "middle", [bands.select_middle_layer(self._select_band("workspace", lens))], lens
        )[0]

    def half(self, lens: Lens | None = None) -> list[int]:
        """Record and return the middle half of the workspace."""
        return self._record_band(
            "half", bands.select_half_band(self._select_band("workspace", lens)), lens
        )

    def lens(self, given: LensLike | None = None) -> Lens:
        """Load the lens `given`. With None, return the default lens, fitting it on first use."""
        if given is None:
            lens, origin = get_or_fit_default_lens(
                self.lab, self.model, self.info, self.quick, self.progress
            )
        else:
            lens, origin = load_lens(self.lab, self.model, given)
        lens.info.check_model(self.info, "lens")
        self._settings["lens"] = describe_lens(lens, origin)
        return lens

    def single_tokens(
        self, words: Iterable[str], join: Literal["auto", "exact"] = "auto"
    ) -> dict[str, int]:
        """Return the token id of each word that is one token in running text.

        The other words are recorded in `settings["split_words"]`.
        """
        words = list(dict.fromkeys(words))
        if not words:
            return {}
        # After this text, a word gets a leading space only if its script is written with spaces.
        word_prompts = [Prompt(text="語:", answers={"word": word}, join=join) for word in words]
        token_ids = [
            answers["word"] for answers in self.lab.tokenize(self.model, word_prompts)["answers"]
        ]
        id_prompts = [Prompt(token_ids=word_ids, bos="never") for word_ids in token_ids]
        token_texts = self.lab.tokenize(self.model, id_prompts)["tokens"]
        single_token_ids = {
            word: word_ids[-1]
            for word, word_ids, texts in zip(words, token_ids, token_texts, strict=True)
            # If " 7" is tokenized as a space and a digit, the digit counts as the word's token.
            if all(text.isspace() for text in texts[:-1])
        }
        known_words = {*self._settings.get("split_words", ()), *words}
        self._settings["split_words"] = sorted(known_words - single_token_ids.keys())
        return single_token_ids

    def done(self, score: Score, floor: bool = True) -> Study:
        """Return the finished `Study`. `floor=False` skips measuring the rounding floor."""
        if floor:
            self._settings["floor"] = _measure_rounding_floor(self.run, self.info.n_layers)
        rows = {
            name: serialize_table(name, pd.concat(parts, ignore_index=True))
            for name, parts in self._rows.items()
        }
        record = StudyRecord(
            study=self.name,
            scored_by=score.__module__,
            version=VERSION,
            ended=datetime.now(UTC),
            seconds=time.monotonic() - self._started,
            settings=to_json_value(self._settings),
            jobs=self._jobs,
            rows=list(rows),
        )
        return Study(record, rows, score)

    def _select_band(self, name: bands.Band, lens: Lens | None) -> list[int]:
        return bands.select_band(
            self.info, name, self.published, None if lens is None else lens.layers
        )

    def _record_band(self, name: str, layers: list[int], lens: Lens | None) -> list[int]:
        return self.layers(name if lens is None else f"lens_{name}", layers)


def _measure_rounding_floor(run: Callable[..., Result], n_layers: int) -> dict[str, float]:
    """Return the largest `logprob` change and `kl`, in nats, from patching a state with itself."""
    own_state = Activation(prompts="self")
    patches = [
        Condition(name=str(layer), edits=[ComposedPatch(layers=layer, vector=own_state)])
        for layer in sorted({n_layers * quarter // 4 for quarter in range(4)})
    ]
    result = run(
        prompts=[
            Prompt(text=text, answers={"a": answer})
            for text, answer in _ROUNDING_FLOOR_QUESTIONS.items()
        ],
        conditions=[Condition(name="clean"), *patches],
        measures=[Answers(tokens="first"), KL()],
    )
    logprobs = result["answers"]["logprob"].to_numpy().reshape(len(_ROUNDING_FLOOR_QUESTIONS), -1)
    return {
        "logprob": float(abs(logprobs[:, 1:] - logprobs[:, :1]).max()),
        "kl": float(result["kl"]["kl"].abs().max()),
    }
