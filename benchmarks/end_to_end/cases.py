"""An experiment for every edit and every measure, at any size, timed through each interface.

An edit's case measures `answers`, and a measure's case steers. Edits are at the last token of the
last two layers and differ between conditions, so that every cell must be computed.
"""

import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from transformers import AutoConfig

import stereotax as sx
from benchmarks.end_to_end.interfaces import INTERFACE_TITLES, open_interfaces
from benchmarks.report import print_header, print_row, time_call
from tests.tiny import WORDS, save_tiny_model

SHORT_PROMPT_TOKENS, LONG_PROMPT_TOKENS = 24, 2000
TOLERANCE = 1e-3

_COUNTRIES = ("Italy", "Japan", "France", "Spain")
_FILLER_WORDS = [word for word in WORDS if word not in _COUNTRIES]
_SELECTORS = {"layers": [-2, -1], "positions": "last"}


class Size(NamedTuple):
    prompt_count: int
    condition_count: int
    max_tokens: int
    """The approximate length of the longest prompt."""

    @property
    def cell_count(self):
        return self.prompt_count * self.condition_count


def _create_steer(index, **fields):
    return sx.Steer(**_SELECTORS | {"vector": "noise", "strength": 1 + index / 1000} | fields)


def _create_matched_steer(index):
    """Each odd condition is a control, matched to the one before it."""
    if index % 2 == 0:
        return _create_steer(index)
    return _create_steer(index, vector="rome", match=sx.Match(condition=f"step={index - 1}"))


def _create_patch(index):
    """Each cell has its own vector: its prompt's donor plus scaled noise."""
    terms = [sx.Term(vector="donor"), sx.Term(weight=index / 1000, vector="noise")]
    return sx.ComposedPatch(**_SELECTORS, vector=sx.Sum(terms=terms))


def _create_lesion(index, fill):
    neurons = [(-2, neuron) for neuron in range(20) if (index + 1) >> neuron & 1]
    return sx.LesionSet(heads=[(-1, index % 4)], neurons=neurons, fill=fill, positions="last")


def _create_knockout(index):
    """Short prompts have few keys to choose from, so the heads vary too."""
    key, subset_index = divmod(index, 15)
    heads = [head for head in range(4) if (subset_index + 1) >> head & 1]
    return sx.KnockoutWindow(layers=-1, heads=heads, keys=["country", key])


class Case(NamedTuple):
    create_edit: Callable = _create_steer
    """Takes the condition's index."""
    measure: object = sx.Answers()
    max_long_conditions: int | None = None
    """Limits the conditions on long prompts, for a case whose cells compute every token."""


CASES = {
    "steer": Case(),
    "steer-capped": Case(lambda i: _create_steer(i, scale="relative", cap=0.1 + i / 100_000)),
    "steer-matched": Case(_create_matched_steer),
    "patch": Case(_create_patch),
    "lesion": Case(partial(_create_lesion, fill="mean")),
    "lesion-resampled": Case(partial(_create_lesion, fill="resample")),
    "knockout": Case(_create_knockout),
    "ablate": Case(lambda i: sx.Ablate(**_SELECTORS, vectors=["rome", sx.Random(seed=i)])),
    "swap": Case(
        lambda i: sx.Swap(**_SELECTORS, source="rome", target="noise", strength=1 + i / 1000)
    ),
    "answers": Case(measure=sx.Answers(tokens="first")),
    "lens": Case(measure=sx.LensReadout(layers=[-2, -1], top_k=3, tokens=["Rome"])),
    "probe": Case(measure=sx.Probe(vectors=["rome", "noise"])),
    "decompose": Case(measure=sx.Decompose(layers=-1, k=3)),
    "generate": Case(measure=sx.Generate(max_new_tokens=3)),
    "loss": Case(partial(_create_steer, positions="all"), sx.Loss(), max_long_conditions=2),
    "kl": Case(measure=sx.KL()),
    "attention": Case(measure=sx.Attention(keys="country", layers=-1)),
    "edit_size": Case(measure=sx.EditSize()),
    "capture": Case(measure=sx.Capture(layers=-1)),
}


def save_long_context_model(directory):
    model = save_tiny_model("qwen3", directory)
    AutoConfig.from_pretrained(model, max_position_embeddings=2048).save_pretrained(model)
    return model


@cache
def get_texts(count, max_tokens):
    """Texts of mixed lengths, from random one-token words, each with one country."""
    rng = np.random.default_rng(count + max_tokens)
    texts = []
    for index, length in enumerate(rng.integers(max_tokens - 18, max_tokens + 1, count)):
        words = [_FILLER_WORDS[i] for i in rng.integers(len(_FILLER_WORDS), size=length)]
        words[0], words[rng.integers(1, length - 1)] = "The", _COUNTRIES[index % len(_COUNTRIES)]
        texts.append(" ".join(words))
    return texts


def create_experiment(name, model, size):
    case = CASES[name]
    prompts = [
        sx.Prompt(
            text=text,
            spans={"country": _COUNTRIES[index % len(_COUNTRIES)]},
            answers={"source": "Rome", "target": "Tokyo"},
            vars={"other": (index + 1) % size.prompt_count},
            labels={"group": index % 7},
        )
        for index, text in enumerate(get_texts(size.prompt_count, size.max_tokens))
    ]
    return sx.Experiment(
        model=model,
        prompts=prompts,
        vectors={
            "noise": sx.Random(std=0.2),
            "rome": sx.TokenDirection(token="Rome"),
            "donor": sx.Activation(prompts=[sx.Var(var="other")]),
        },
        conditions=sx.sweep(lambda step: case.create_edit(step), step=range(size.condition_count)),
        measures=[case.measure],
    )


def read_tables(result):
    """Everything that a user would read: the DataFrames, and a capture's states."""
    tables = dict(result)
    if "capture" in tables:  # an artifact's id changes with the last bit of any state
        tables["capture"] = tables["capture"].drop(columns="artifact")
        tables["states"] = pd.DataFrame(result.array())
    return tables


def assert_tables_equal(expected, actual):
    assert expected.keys() == actual.keys(), (list(expected), list(actual))
    for name, table in expected.items():
        assert len(table), f"{name} has no rows"
        if not table.equals(actual[name]):
            pd.testing.assert_frame_equal(table, actual[name], atol=TOLERANCE, rtol=0, obj=name)


def time_cases(model, model_title, names, sizes, interfaces, state_directory):
    """Print a row for each case in `names`, with a column for each of `sizes`."""
    with open_interfaces(model, interfaces, state_directory) as (labs, run_command):
        runners = {interface: partial(_time_in_lab, lab) for interface, lab in labs.items()}
        runners["cli"] = partial(_time_in_cli, run_command, state_directory)
        runners = [runners[interface] for interface in interfaces]
        titles = " / ".join(INTERFACE_TITLES[interface] for interface in interfaces)
        columns = ["{:,} × {:,} cells, {:,} tokens".format(*size) for size in sizes]
        print_header("Case", *columns, caption=f"Seconds through {titles}, on {model_title}:")
        for name in names:
            warm_up_size = _clamp_size(name, Size(2, 1, SHORT_PROMPT_TOKENS))
            for lab in labs.values():  # loads the model, and imports what the case needs
                _time_in_lab(lab, create_experiment(name, model, warm_up_size))
            row = []
            for requested_size in sizes:
                size = _clamp_size(name, requested_size)
                times = _time_case(name, model, size, runners)
                text = " / ".join(f"{seconds:.{2 if seconds >= 0.1 else 3}f}" for seconds in times)
                row.append(
                    text if size == requested_size else f"{text} ({size.cell_count:,} cells)"
                )
            print_row(name, *row)


def _clamp_size(name, size):
    """The nearest size that the case supports."""
    case, condition_count = CASES[name], size.condition_count
    if case.create_edit is _create_matched_steer:
        condition_count = max(condition_count, 2)
    if case.max_long_conditions and size.max_tokens > SHORT_PROMPT_TOKENS:
        condition_count = min(condition_count, case.max_long_conditions)
    return size._replace(condition_count=condition_count)


def _time_case(name, model, size, runners):
    """Each runner's seconds. The spec is built once, and that time is added to each."""
    get_texts(size.prompt_count, size.max_tokens)  # cached, and so not timed
    build_seconds, spec = time_call(partial(create_experiment, name, model, size))
    times, expected = [], None
    for run in runners:
        time.sleep(0.1)  # until the previous runner's threads have stopped spinning
        seconds, tables = run(spec)
        times.append(build_seconds + seconds)
        if expected:
            assert_tables_equal(expected, tables)
        expected = expected or tables
    return times


def _time_in_lab(lab, spec):
    return time_call(lambda: read_tables(lab.run(spec, progress=False)))


def _time_in_cli(run_command, directory, spec):
    spec_path, output_directory = directory / "spec.json", directory / "out"

    def run_spec():
        spec_path.write_text(spec.model_dump_json(), encoding="utf-8")
        run_command("run", spec_path, "--out", output_directory)

    return time_call(run_spec)[0], read_tables(sx.load_result(output_directory))
