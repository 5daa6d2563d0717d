"""Validates measures, and binds their vectors and tracked tokens."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from stereotax_schemas.errors import InvalidSpec, suggest_name
from stereotax_schemas.specs.measures import (
    Answers,
    AnyMeasure,
    Attention,
    ContinuedMeasure,
    EditSize,
    Generate,
    LensMeasure,
    LensReadout,
    MeasureSpec,
    Probe,
    StateMeasure,
    ValueMeasure,
)
from stereotax_schemas.specs.selectors import Positions, Site, as_selector, selects_generated
from stereotax_schemas.validation.binding import TokenSpec, VectorNode
from stereotax_schemas.validation.context import ValidationContext, collect_lenses
from stereotax_schemas.validation.sites import SiteSelection


@dataclass
class ValidatedMeasure:
    spec: AnyMeasure
    """With the default continuation filled in, and a band narrowed to a lens's layers."""
    vectors: dict[int, list[tuple[str, VectorNode]]] = field(default_factory=dict)
    """By prompt index: the vectors that it reads or probes with, each with its label."""
    tokens: dict[int, list[tuple[TokenSpec, str]]] = field(default_factory=dict)
    """By prompt index: a lens readout's tracked tokens, each with its path."""


def get_measure_site(measure: MeasureSpec) -> Site:
    site: Site = getattr(measure, "site", "resid")
    return site


def validate_measure(
    context: ValidationContext, measure: AnyMeasure, path: str, prompt_indices: Sequence[int]
) -> ValidatedMeasure:
    info, validated = context.info, ValidatedMeasure(measure)
    if measure.table.lower() == "prompts":
        raise InvalidSpec(f'{path}.name: the table "prompts" is built in; choose another name')
    if isinstance(measure, Answers) and not any(
        context.experiment.prompts[i].answers for i in prompt_indices
    ):
        raise InvalidSpec(
            f'{path}: no prompt has answers to score; add "answers": {{"name": "text"}} to them'
        )
    if isinstance(measure, ContinuedMeasure):
        _check_continuation(context, measure, path, prompt_indices)
        if (continuation := measure.get_continuation()) != measure.continuation:
            validated.spec = measure.model_copy(update={"continuation": continuation})
    if isinstance(measure, Attention):
        info.resolve_layers(measure.layers, f"{path}.layers")
        context.check_spans(measure.keys, f"{path}.keys", prompt_indices)
    if isinstance(measure, LensReadout):
        if measure.top_k > info.vocab_size:
            raise InvalidSpec(
                f"{path}.top_k: the model has only {info.vocab_size} tokens; ask for fewer"
            )
        tokens = partial(context.binder.bind_tokens, measure.tokens, f"{path}.tokens")
        validated.tokens = context.binder.map_prompts(tokens, prompt_indices)
        if measure.tokens and measure.vector is None and measure.positions in ("last", -1):
            _check_trailing_spaces(context, validated.tokens)
    if isinstance(measure, StateMeasure):
        site = get_measure_site(measure)
        vector_path = f"{path}.vectors" if isinstance(measure, Probe) else f"{path}.vector"
        info.get_site_width(site, f"{path}.site")
        validated.vectors = _bind_measure_vectors(context, measure, vector_path, prompt_indices)
        nodes = dict.fromkeys(node for each in validated.vectors.values() for _, node in each)
        lenses = collect_lenses(nodes)
        if isinstance(measure, LensMeasure) and measure.lens != "logit":
            lenses[measure.lens] = f"{path}.lens"
        layers = context.resolve_layers(measure.layers, f"{path}.layers", site, lenses)
        context.check_vector_use(nodes, vector_path, SiteSelection(site), layers)
        if lenses and layers:
            validated.spec = validated.spec.model_copy(update={"layers": list(layers)})
    return validated


def _check_trailing_spaces(
    context: ValidationContext, tokens: dict[int, list[tuple[TokenSpec, str]]]
) -> None:
    """A tracked word gets a leading space, so it cannot follow a prompt that ends in one."""
    for index, prompt_tokens in tokens.items():
        prompt = context.experiment.prompts[index]
        if prompt.join == "auto" and prompt.text and prompt.text.endswith(" "):
            for token, path in prompt_tokens:
                if isinstance(token, str) and (token[0].islower() or token[0].isupper()):
                    raise InvalidSpec(
                        f'{path}: prompt "{context.prompt_ids[index]}" ends in a space, which '
                        f"running text encodes as part of {token!r:.80}, so its score would be far "
                        'too low; remove that space from the prompt, or set its join to "exact"'
                    )


def _bind_measure_vectors(
    context: ValidationContext, measure: AnyMeasure, path: str, prompt_indices: Sequence[int]
) -> dict[int, list[tuple[str, VectorNode]]]:
    binder = context.binder
    if isinstance(measure, ValueMeasure) and measure.vector is not None:
        return binder.map_prompts(
            lambda i: [("", binder.bind(measure.vector, path, i))], prompt_indices
        )
    if not isinstance(measure, Probe):
        return {}
    vectors = binder.map_prompts(
        partial(binder.bind_probe_vectors, measure.vectors, path), prompt_indices
    )
    for labelled_nodes in vectors.values():
        if len(dict(labelled_nodes)) < len(labelled_nodes):
            label, count = Counter(label for label, _ in labelled_nodes).most_common(1)[0]
            raise InvalidSpec(f'{path}: {count} vectors would be called "{label}"; keep one')
    return vectors


def _check_continuation(
    context: ValidationContext, measure: ContinuedMeasure, path: str, prompt_indices: Sequence[int]
) -> None:
    name = measure.get_continuation()
    generate_names = [
        each.table for each in context.experiment.measures if isinstance(each, Generate)
    ]
    if not isinstance(measure, EditSize):
        field_name = "queries" if isinstance(measure, Attention) else "positions"
        positions: Positions = getattr(measure, field_name)
        context.check_spans(positions, f"{path}.{field_name}", prompt_indices)
        if name != measure.continuation and name not in generate_names:
            raise InvalidSpec(
                f"{path}.continuation: generated positions need one, and no generate measure is "
                f'named "{name}"; add one, or name another generate measure or an answer'
            )
        if name is not None and not selects_generated(as_selector(positions)):
            raise InvalidSpec(
                f"{path}.continuation: it is not read, since {field_name} are all in the prompt; "
                f'set {field_name} to "generated" or "all", or remove it'
            )
    if name is None:
        return
    for index in prompt_indices:
        answers = context.experiment.prompts[index].answers
        if name in generate_names and name in answers:
            raise InvalidSpec(
                f'{path}.continuation: "{name}" is both a generate measure and an answer of '
                f'prompt "{context.prompt_ids[index]}"; rename one'
            )
        if name not in generate_names and name not in answers:
            raise InvalidSpec(
                f'{path}.continuation: "{name}" is neither a generate measure nor an answer '
                f'of prompt "{context.prompt_ids[index]}"; add it, or '
                + suggest_name(name, [*generate_names, *answers])
            )
