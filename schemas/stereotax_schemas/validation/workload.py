"""Estimates and limits of an experiment's size, from its spec alone."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from itertools import compress
from operator import not_

from stereotax_schemas import limits
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.edits import LesionSet
from stereotax_schemas.specs.experiment import Experiment
from stereotax_schemas.specs.measures import (
    KL,
    AnyMeasure,
    Attention,
    Capture,
    ContinuedMeasure,
    Decompose,
    Generate,
    LensReadout,
    Loss,
    Probe,
    StateMeasure,
)
from stereotax_schemas.specs.prompts import Passage
from stereotax_schemas.specs.selectors import Positions, Range, as_selector
from stereotax_schemas.specs.sentences import SentenceExperiment
from stereotax_schemas.validation.measures import get_measure_site
from stereotax_schemas.validation.prompts import iter_answers, iter_field

CHARACTERS_PER_TOKEN = 4


def count_cells(experiment: Experiment | SentenceExperiment) -> int:
    return sum(len(each.prompts or experiment.prompts) for each in experiment.conditions)


def check_cell_count(cell_count: int) -> None:
    if cell_count > limits.CELLS:
        raise InvalidSpec(
            f"conditions: {cell_count:,} cells are past the limit of {limits.CELLS:,}; "
            "split the job"
        )


def check_row_count(row_count: int) -> None:
    if row_count > limits.RESULT_ROWS:
        raise InvalidSpec(
            f"measures: the tables would pass the limit of {limits.RESULT_ROWS:,} rows; read "
            "fewer layers, positions or tokens, or split the job"
        )


def compute_min_result_size(
    measures: Sequence[AnyMeasure],
    info: ModelInfo,
    cell_count: int,
    count_tokens: Callable[[], int],
    has_fitted_lens: bool,
) -> tuple[int, int]:
    """Lower bounds on the result's rows and on its captures' bytes.

    `count_tokens` returns a lower bound on the prompt tokens of all cells. A fitted lens may
    narrow a band to one layer.
    """
    count_tokens = cache(count_tokens)
    generates = {each.table: each for each in measures if isinstance(each, Generate)}
    row_count = capture_bytes = 0
    for index, measure in enumerate(measures):
        if isinstance(measure, Generate | Loss):
            row_count += cell_count * getattr(measure, "samples", 1)
        if not isinstance(measure, ContinuedMeasure):
            continue
        generate = generates.get(measure.get_continuation() or "")
        read_count = generate.samples if generate else 1  # for each position
        if isinstance(measure, StateMeasure | Attention):
            site, path = get_measure_site(measure), f"measures[{index}].layers"
            if not (has_fitted_lens and isinstance(measure.layers, str)):
                read_count *= len(info.resolve_layers(measure.layers, path, site))
        position_count = cell_count
        if isinstance(measure, StateMeasure | KL) and not getattr(measure, "reduce", None):
            generated_count = generate.max_new_tokens if generate else 0
            position_count = _count_min_positions(
                measure.positions, cell_count, count_tokens, generated_count
            )
        measure_rows = read_count * position_count * _count_rows_per_state(measure, info)
        row_count += measure_rows
        if isinstance(measure, Capture):
            width = info.get_site_width(measure.site, f"measures[{index}].site")
            capture_bytes += 4 * measure_rows * width ** (2 if measure.reduce == "gram" else 1)
    return row_count, capture_bytes


def _count_rows_per_state(measure: AnyMeasure, info: ModelInfo) -> int:
    match measure:
        case LensReadout():
            return measure.top_k + len(measure.tokens)
        case Decompose():
            return measure.k
        case Probe():
            return len(measure.vectors)
        case Attention():
            return info.n_heads
        case KL() | Capture(over="positions"):
            return 1
    return 0


def _count_min_positions(
    positions: Positions, cell_count: int, count_tokens: Callable[[], int], generated_count: int
) -> int:
    """Over all cells. The items of a selector may overlap, so the largest counts."""
    selector = as_selector(positions)
    indices = {item for item in selector if isinstance(item, int)}
    negative_count = sum(index < 0 for index in indices)
    counts = [cell_count * max(1, negative_count, len(indices) - negative_count)]
    for item in selector:
        if item in ("generated", "all"):
            prompt_token_count = count_tokens() if item == "all" else 0
            counts.append(prompt_token_count + cell_count * generated_count)
        elif item == "prompt":
            counts.append(count_tokens())
        elif isinstance(item, Range):
            length = (item.stop or 0) - item.start
            if item.start >= 0 and (item.stop is None or item.stop < 0):
                counts.append(count_tokens() + cell_count * length)
            elif item.start >= 0 or (item.stop or 0) <= 0:
                counts.append(cell_count * length)
    return max(counts)


def estimate_token_count(experiment: Experiment, donors: Collection[Passage]) -> int:
    """The approximate number of tokens that the model would compute if cells shared nothing.

    The built-in reference is left out, so that one lesioned cell still counts as a small job.
    """
    prompts, measures = experiment.prompts, experiment.measures
    prompt_tokens = _estimate_passage_tokens(prompts) + _estimate_tokens(iter_answers(prompts))
    generated_tokens = sum(
        each.max_new_tokens * each.samples for each in measures if isinstance(each, Generate)
    )
    cell_tokens = count_cells(experiment) * (prompt_tokens / len(prompts) + generated_tokens)
    references = {
        text
        for condition in experiment.conditions
        for edit in condition.edits
        if isinstance(edit, LesionSet)
        for text in edit.reference or ()
    }
    return round(cell_tokens + _estimate_passage_tokens(donors) + _estimate_tokens(references))


def _estimate_passage_tokens(passages: Collection[Passage]) -> float:
    items = list(iter_field(passages, "text"))
    for passage in compress(passages, map(not_, items.copy())):
        messages = passage.messages or []
        extras = [passage.tools, passage.template_kwargs, *(each.tool_calls for each in messages)]
        items += [passage.token_ids, *(each.content for each in messages)]
        items += map(str, filter(None, extras))
    return _estimate_tokens(filter(None, items))


def _estimate_tokens(items: Iterable[str | list[int]]) -> float:
    """Each item is a text or a list of token ids."""
    items = list(items)
    id_count = sum([len(item) for item in items if type(item) is list])
    return id_count + (sum(map(len, items)) - id_count) / CHARACTERS_PER_TOKEN
