"""Compare a lens with the logit lens and with two control lenses, on four readout tasks."""

from collections.abc import Sequence
from typing import Unpack

from stereotax.lab import Lab
from stereotax.studies import Bench, Common, Findings, LensLike, Rows, Settings, Study
from stereotax.studies.effects import record_draw_count
from stereotax.studies.lens_loading import check_lens_file
from stereotax.studies.lenses import concept_planes, number_probe, pass_at_k, surface_forms
from stereotax.studies.lenses.compared_lenses import DRAW_COUNT, ComparedLenses
from stereotax.studies.lenses.parts import index_items, validate_parts, warn_of_missing_bands
from stereotax_data.column_mapping import Columns, split_columns
from stereotax_data.tables import Source
from stereotax_data.two_hop import read_two_hop
from stereotax_data.word_stimuli import read_concept_pairs, read_nouns, read_surface_forms

_SCORERS = {
    "pass": pass_at_k.score,
    "forms": surface_forms.score,
    "number": number_probe.score,
    "paths": concept_planes.score,
}
_READING_TABLES = ("intermediates", "form_logits", "features", "points")


def readout(
    lab: Lab,
    model: str,
    data: Source | None = None,
    *,
    lens: LensLike | None = None,
    forms: Source | None = None,
    nouns: Source | None = None,
    pairs: Source | None = None,
    parts: Sequence[str] = tuple(_SCORERS),
    ks: Sequence[int] = (1, 5, 10),
    frames: Sequence[str] = ("The {} near the door", "The {} that we saw"),
    random_pairs: int = 20,
    draws: int | None = None,
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Compare four lenses on pass@k, surface forms, a probe of number, and concept-plane paths.

    Args:
        data: The two-hop questions of the part `pass`.
        forms: The right and wrong word forms of the part `forms`.
        nouns: The nouns of the part `number`.
        pairs: The concept pairs of the part `paths`.
        parts: The parts to run.
        ks: The ranks k of pass@k.
        frames: The number probe's prompts, with `{}` for the noun.
        random_pairs: The number of random token pairs that are the control of `paths`.
        draws: The draws of each control lens and of the probe's shuffled labels: 10, or 3 with
            `quick`, or 1 with `published`.
    """
    sources = {
        "pass": ("data", data),
        "forms": ("forms", forms),
        "number": ("nouns", nouns),
        "paths": ("pairs", pairs),
    }
    parts = validate_parts(parts, sources)
    columns, form_columns, noun_columns, pair_columns = split_columns(
        columns, "forms", "nouns", "pairs"
    )
    questions = read_two_hop(data, swaps=False, columns=columns)
    form_items = read_surface_forms(forms, columns=form_columns)
    noun_items = read_nouns(nouns, columns=noun_columns)
    pair_items = read_concept_pairs(pairs, columns=pair_columns)
    pass_at_k.validate_options(ks)
    number_probe.validate_options(noun_items, frames)
    concept_planes.validate_options(random_pairs)

    check_lens_file(lens)
    bench = Bench("readout", lab, model, **common)
    bench.record(parts=parts)
    draw_count = record_draw_count(bench, draws, DRAW_COUNT)
    lenses = ComparedLenses(bench, bench.lens(lens), draw_count)
    if "pass" in parts:
        bench.data(data, "two-hop questions", columns=columns)
        pass_at_k.collect_rows(bench, lenses, index_items(bench, questions, 16), ks)
    if "forms" in parts:
        bench.data(forms, "surface forms", "forms", form_columns)
        surface_forms.collect_rows(bench, lenses, index_items(bench, form_items, 16))
    if "number" in parts:
        bench.data(nouns, "nouns", "nouns", noun_columns)
        number_probe.collect_rows(bench, lenses, index_items(bench, noun_items, 10), frames)
    if "paths" in parts:
        bench.data(pairs, "concept pairs", "pairs", pair_columns)
        concept_planes.collect_rows(bench, lenses, index_items(bench, pair_items, 4), random_pairs)
    return bench.done(score)


def score(rows: Rows, settings: Settings) -> Findings:
    findings, rows = Findings(), dict(rows)
    for name in rows.keys() & _READING_TABLES:  # stored rows without the column have one draw
        rows[name] = rows[name].assign(draw=rows[name].get("draw", 0))
    for part in settings["parts"]:
        _SCORERS[part](findings, rows, settings)
    if {"forms", "number"} & {*settings["parts"]}:
        warn_of_missing_bands(findings, settings)
    if not findings.sentences and not findings.uninterpretable:
        findings.invalidate("No part of the study could be scored on this model.")
    return findings
