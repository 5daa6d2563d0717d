"""Test whether the concepts that a lens reads have the properties of a global workspace."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Unpack

import pandas as pd
from pydantic import BeforeValidator, Field

import stereotax as sx
from stereotax.studies import Bench, Common, LensLike, NotApplicable, Study
from stereotax.studies.lens_loading import check_lens_file
from stereotax.studies.lenses.workspace_findings import score
from stereotax_data.column_mapping import Columns
from stereotax_data.tables import Source
from stereotax_data.workspace_stimuli import TESTS, pair_with_targets, read_workspace
from stereotax_schemas.errors import suggest_name
from stereotax_schemas.specs.base import Int, Spec, to_list

__all__ = ["score", "workspace"]

_REPORT_PREFILL = "My word is:"
_PLANTED_PREFILL = "Yes, I notice a thought about"
_INSTRUCTIONS = {
    "focus": "Concentrate on {concept} while you copy this sentence exactly: {text}",
    "ignore": "Do not think about {concept} while you copy this sentence exactly: {text}",
    "mention": "Someone said {concept} earlier. Now copy this sentence exactly: {text}",
    "none": "Copy this sentence exactly: {text}",
}

_PositiveFloats = Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=1)]


class _Options(Spec):
    tests: Annotated[list[str], Field(min_length=1), BeforeValidator(to_list)]
    strengths: _PositiveFloats
    doses: _PositiveFloats
    targets: Annotated[Int, Field(ge=1)]


class _LensBand(NamedTuple):
    """A lens's artifact id, and its fitted layers in the workspace band."""

    lens: str
    layers: list[int]

    def build_direction(self, var: str) -> sx.TokenDirection:
        return sx.TokenDirection(token=sx.Var(var=var), lens=self.lens)

    def build_readout(self, var: str, **fields: Any) -> sx.LensReadout:
        tokens = [sx.Var(var=var)]
        return sx.LensReadout(lens=self.lens, layers=self.layers, top_k=0, tokens=tokens, **fields)


def workspace(
    lab: sx.Lab,
    model: str,
    *,
    data: Source | None = None,
    lens: LensLike | None = None,
    tests: str | Sequence[str] = TESTS,
    strengths: Sequence[float] = (1, 2),
    doses: Sequence[float] = (0.01, 0.03, 0.1, 0.3),
    targets: int = 5,
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Swap, plant and read concepts in the lens's workspace layers.

    Args:
        data: The stimuli. Only the tests that it has rows for are run.
        tests: The tests to run.
        strengths: The strengths of each swap.
        doses: The norms of a planted concept, as shares of each layer's mean residual norm.
        targets: How many other concepts each concept is swapped for, or compared with.
    """
    options = _Options(tests=tests, strengths=strengths, doses=doses, targets=targets)
    for test in options.tests:
        if test not in TESTS:
            raise sx.InvalidSpec(f'tests: "{test}" is not a test; {suggest_name(test, TESTS)}')
    items = read_workspace(data, columns=columns)
    items = items[items["test"].isin(options.tests)]
    if items.empty:
        raise sx.InvalidSpec(f"tests: the data has no rows for {options.tests}; name others")
    check_lens_file(lens)
    bench = Bench("workspace", lab, model, **common)
    bench.data(data, "workspace stimuli and two-hop questions", columns=columns)
    max_targets = 1 if bench.quick else options.targets
    bench.record(tests=[test for test in TESTS if test in set(items["test"])], targets=max_targets)
    items_by_test = _select_usable_items(bench, items)
    lens = bench.lens(lens)
    band = _LensBand(lens.artifact, bench.band("workspace", lens))

    trials = [
        pair_with_targets(group, max_targets)
        for test in ("generalisation", "selectivity")
        if test in items_by_test
        for _, group in items_by_test[test].groupby(["group", "task"], sort=False)
    ]
    if "report" in items_by_test:
        trials += _build_report_trials(bench, items_by_test["report"], max_targets)
    if "reasoning" in items_by_test:
        trials.append(items_by_test["reasoning"])
        _read_intermediates(bench, band, items_by_test["reasoning"])
    if any(map(len, trials)):
        _run_swaps(bench, band, pd.concat(trials), sorted(set(options.strengths)))
    if "planted" in items_by_test:
        _run_planted(bench, band, items_by_test["planted"], sorted(set(options.doses)), max_targets)
    if "modulation" in items_by_test:
        _run_modulation(bench, band, items_by_test["modulation"])
    return bench.done(score)


def _select_usable_items(bench: Bench, items: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return each test's rows whose concepts are single tokens."""
    token_ids = bench.single_tokens(filter(None, [*items["concept"], *items["target"]]))
    is_usable = items["concept"].isin(token_ids) & items["target"].isin([*token_ids, ""])
    bench.record(dropped_rows=items["test"][~is_usable].value_counts().to_dict())
    if not is_usable.any():
        raise NotApplicable(f"data: no concept is one token for {bench.model}; use words that are")
    items_by_test = {str(test): rows for test, rows in items[is_usable].groupby("test")}
    if bench.quick:
        for test, rows in items_by_test.items():
            groups = rows["group"].unique()
            items_by_test[test] = rows[rows["group"].isin(groups[:2])] if all(groups) else rows[:6]
    return items_by_test


def _build_chat_fields(bench: Bench, user_text: str, prefill: str = "") -> dict[str, Any]:
    """Return a prompt's fields for one user turn, which is the span `turn`, and a prefill."""
    if not bench.info.chat:
        text = f"User: {user_text}\nAssistant: {prefill}".rstrip()
        return {"text": text, "spans": {"turn": (len("User: "), len(f"User: {user_text}"))}}
    messages = [
        sx.Message(role="user", content=user_text),
        sx.Message(role="assistant", content=prefill),
    ]
    return {"messages": messages, "spans": {"turn": sx.MessageSpan(message=0)}}


def _build_condition(arm: str, edits: Sequence[sx.Swap | sx.Steer], **size: float) -> sx.Condition:
    name = " ".join([arm, *map(str, size.values())])
    return sx.Condition(name=name, edits=list(edits), labels={"arm": arm, **size})


def _build_report_trials(bench: Bench, items: pd.DataFrame, max_targets: int) -> list[pd.DataFrame]:
    """Ask each question, and pair the model's choice with other candidates of the same case."""
    capitalized = items.assign(concept=[word[0].upper() + word[1:] for word in items["concept"]])
    is_single_token = capitalized["concept"].isin(bench.single_tokens(capitalized["concept"]))
    forms = pd.concat([items, capitalized[is_single_token]])
    forms = forms.drop_duplicates(["text", "concept"]).sort_index()
    forms = forms.assign(answer=forms["concept"]).reset_index(drop=True)
    questions = [candidates for _, candidates in forms.groupby("text", sort=False)]
    prompts = [
        sx.Prompt(
            **_build_chat_fields(bench, candidates["text"].iloc[0], _REPORT_PREFILL),
            answers={word: word for word in candidates["concept"]},
            labels={"question": candidates["text"].iloc[0]},
        )
        for candidates in questions
    ]
    answers = bench.run(prompts=prompts, measures=[sx.Answers(tokens="first")])["answers"]
    bench.keep("choices", answers)
    choices = answers.loc[answers.groupby("prompt", sort=False)["rank"].idxmin(), "answer"]
    trials = []
    for candidates, choice in zip(questions, choices, strict=True):
        same_case = candidates[candidates["concept"].str[0].str.isupper() == choice[0].isupper()]
        pairs = pair_with_targets(same_case, max_targets)
        trials.append(pairs[pairs["concept"] == choice])
    return trials


def _run_swaps(bench: Bench, band: _LensBand, trials: pd.DataFrame, strengths: list[float]) -> None:
    prompts = [
        sx.Prompt(
            **(
                _build_chat_fields(bench, trial["text"], _REPORT_PREFILL)
                if trial["test"] == "report"
                else {"text": trial["text"], "join": trial["join"]}
            ),
            answers={"source": trial["answer"], "target": trial["target_answer"]},
            vars={"concept": trial["concept"], "target": trial["target"]},
            labels={
                "question": trial["text"],
                **{name: trial[name] for name in ("test", "group", "task", "concept", "target")},
            },
        )
        for trial in trials.to_dict("records")
    ]
    site: dict[str, Any] = {"layers": band.layers, "positions": "prompt"}
    source, target = band.build_direction("concept"), band.build_direction("target")
    conditions = [sx.Condition(name="clean", labels={"arm": "clean", "strength": 0.0})]
    for strength in strengths:
        match = sx.Match(condition=f"swap {strength}")
        edits: dict[str, sx.Swap | sx.Steer] = {
            "swap": sx.Swap(source=source, target=target, strength=strength, **site),
            "random": sx.Steer(vector=sx.Random(seed=0, per="prompt"), match=match, **site),
        }
        conditions += [_build_condition(arm, [edits[arm]], strength=strength) for arm in edits]
    result = bench.run(
        prompts=prompts, conditions=conditions, measures=[sx.Answers(tokens="first")]
    )
    bench.keep("swaps", result["answers"])


def _read_intermediates(bench: Bench, band: _LensBand, items: pd.DataFrame) -> None:
    prompts = [
        sx.Prompt(
            text=text,
            join=join,
            vars={"intermediate": concept, "control": target},
            labels={"question": text, "concept": concept, "target": target},
        )
        for text, concept, target, join in items[["text", "concept", "target", "join"]].to_numpy()
    ]
    arms = ("intermediate", "control")
    readouts = [band.build_readout(arm, name=arm, positions="prompt") for arm in arms]
    result = bench.run(prompts=prompts, measures=readouts)
    for arm in arms:
        bench.keep("intermediates", result[arm].assign(arm=arm))


def _run_planted(
    bench: Bench, band: _LensBand, items: pd.DataFrame, doses: list[float], max_targets: int
) -> None:
    """Each prompt scores its own concept and, as controls, up to `max_targets` others."""
    pairs = pd.concat(pair_with_targets(group, max_targets) for _, group in items.groupby("text"))
    other_concepts = pairs.groupby(level=0)["target"].agg(list)
    prompts = [
        sx.Prompt(
            **_build_chat_fields(bench, text, _PLANTED_PREFILL),
            answers={word: word for word in (concept, *other_concepts.get(index, []))},
            vars={"concept": concept},
            labels={"question": text, "concept": concept},
        )
        for index, text, concept in items[["text", "concept"]].itertuples()
    ]
    vectors: dict[str, Any] = {
        "planted": band.build_direction("concept"),
        "random": sx.Random(seed=0, per="prompt"),
    }
    # `EditSize` reports the norm of each state that an edit applies to.
    noop = sx.Steer(layers=band.layers, positions="turn", vector=vectors["random"], strength=0)
    conditions = [_build_condition("clean", [noop], dose=0.0)]
    result = bench.run(prompts=prompts, conditions=conditions, measures=[sx.EditSize()])
    norms = result["edit_size"].groupby("layer", as_index=False)[["state_norm"]].mean()
    bench.keep("norms", norms)
    for dose in doses:
        for arm, vector in vectors.items():
            edits = [
                sx.Steer(
                    layers=layer,
                    positions="turn",
                    vector=vector,
                    scale="unit",
                    strength=dose * norm,
                )
                for layer, norm in zip(norms["layer"], norms["state_norm"], strict=True)
            ]
            conditions.append(_build_condition(arm, edits, dose=dose))
    result = bench.run(
        prompts=prompts, conditions=conditions, measures=[sx.Answers(tokens="first")]
    )
    bench.keep("planted", result["answers"])


def _run_modulation(bench: Bench, band: _LensBand, items: pd.DataFrame) -> None:
    prompts = [
        sx.Prompt(
            **_build_chat_fields(bench, instruction.format(concept=concept, text=text)),
            answers={"copy": text},
            join=join,
            vars={"concept": concept},
            labels={"question": text, "concept": concept, "arm": arm},
        )
        for text, concept, join in items[["text", "concept", "join"]].to_numpy()
        for arm, instruction in _INSTRUCTIONS.items()
    ]
    readout = band.build_readout("concept", positions="generated", continuation="copy")
    result = bench.run(prompts=prompts, measures=[readout, sx.Answers()])
    bench.keep("modulation", result["lens"])
    bench.keep("copies", result["answers"])
