"""Activation patching by layer, position and head, and path patching between the top heads."""

from collections.abc import Iterator, Sequence
from itertools import product, takewhile
from typing import Annotated, Any, Literal, NamedTuple, Unpack

import pandas as pd
from pydantic import Field

import stereotax as sx
from stereotax.studies import Bench, Common, Study
from stereotax.studies.circuits.trace_findings import score
from stereotax.studies.circuits.units import Unit, draw_unit_sets, format_head
from stereotax.studies.options import validate_list_option, validate_option
from stereotax_data.column_mapping import Columns
from stereotax_data.pairs import TRACE_DATASETS, read_traced
from stereotax_data.tables import Source
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import check_index
from stereotax_schemas.specs.base import Int

__all__ = ["score", "trace"]

TracedSite = Literal["resid", "attn_out", "mlp_out"]

_CONTROL_DRAW_COUNT = 16
_CLEAN_ACTIVATION = sx.Activation(prompts=[sx.Var(var="clean")])


class _AlignedPairs(NamedTuple):
    """Prompts with the answers `answer` and `foil`, and two spans.

    `changed` runs from the first corrupted token to the last. `traced` runs from the first to the
    end of the prompt, since earlier states cannot differ.
    """

    clean: list[sx.Prompt]
    corrupted: list[sx.Prompt]
    """With the same ids, and the var `clean`. With noise, they have the clean tokens."""
    rows: pd.DataFrame


def trace(
    lab: "sx.Lab",
    model: str,
    *,
    data: Source = "indirect-objects",
    sites: Sequence[TracedSite] = ("resid", "attn_out", "mlp_out"),
    paths: int | Sequence[Unit] = 16,
    noise: float = 3.0,
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Patch the clean run's states into the corrupted run.

    Args:
        data: Paired prompts, or prompts with a subject to corrupt by noise. The built-in sets are
            `indirect-objects` and `landmarks`.
        sites: The sites to patch by layer and position.
        paths: The heads between which to patch paths: a number of heads with the largest effects,
            or a list of `[layer, head]`. 0 omits path patching.
        noise: The noise on a subject, in standard deviations of block 0's input on all subjects.
    """
    items = read_traced(data, columns=columns)
    bench = Bench("trace", lab, model, **common)
    sites = validate_list_option("sites", sites, TracedSite)
    noise = validate_option("noise", noise, Annotated[float, Field(gt=0, allow_inf_nan=False)])
    paths = _validate_paths(bench, paths)
    is_builtin = isinstance(data, str) and data in TRACE_DATASETS
    bench.data(None if is_builtin else data, str(data), columns=columns)
    if bench.quick:
        items, sites = items[:4], sites[:1]
        paths = min(paths, 6) if isinstance(paths, int) else paths
    uses_noise = items["subject"].iloc[0] != ""
    pairs = _align_pairs(bench, items, uses_noise)
    bench.keep("pairs", pairs.rows)
    corruption = [_build_noise_edit(bench, pairs.clean, noise)] if uses_noise else []
    corrupted = sx.Condition(name="corrupted", edits=[*corruption])

    def measure_margins(table_name: str, conditions: list[sx.Condition]) -> pd.DataFrame:
        """Apply each condition's edits after the corruption, and keep the margins."""
        edited = [c.model_copy(update={"edits": [*corruption, *c.edits]}) for c in conditions]
        result = bench.run(
            prompts=pairs.corrupted, conditions=[corrupted, *edited], measures=[sx.Answers()]
        )
        rows = result.margin("answer", "foil", baseline="corrupted")
        integer_columns = rows.columns.intersection(["layer", "head", "position"])
        rows = rows[rows["condition"] != "corrupted"].astype(dict.fromkeys(integer_columns, int))
        bench.keep(table_name, rows)
        return rows

    result = bench.run(prompts=pairs.clean, measures=[sx.Answers()])
    bench.keep("clean", result.margin("answer", "foil"))

    layers, position_patches = bench.layers("traced", range(bench.info.n_layers)), []
    for position in range(pairs.rows["first"].min(), 0):
        position_patches += sx.sweep(
            lambda site, layer, position: sx.ComposedPatch(
                site=site, layers=layer, positions=position, vector=_CLEAN_ACTIVATION
            ),
            prompts=list(pairs.rows["prompt"][pairs.rows["first"] <= position]),
            site=sites,
            layer=layers,
            position=[position],
        )
    measure_margins("positions", position_patches)

    head_patches = sx.sweep(_build_head_patch, layer=layers, head=range(bench.info.n_heads))
    head_margins = measure_margins("heads", head_patches)
    if path_heads := _select_heads(head_margins, paths).index.tolist():
        measure_margins("paths", list(_build_path_conditions(bench, sorted(path_heads))))
    if len(pairs.rows) > 1 and (joint := _build_joint_conditions(bench, head_margins, paths)):
        measure_margins("together", joint)
    return bench.done(score)


def _validate_paths(bench: Bench, paths: int | Sequence[Unit]) -> int | list[Unit]:
    if not isinstance(paths, Sequence):
        return int(validate_option("paths", paths, Annotated[Int, Field(ge=0)]))
    heads = [
        (
            bench.info.resolve_layer(layer, "paths"),
            check_index(head, bench.info.n_heads, "head", "paths"),
        )
        for layer, head in validate_list_option("paths", paths, Unit)
    ]
    return list(dict.fromkeys(heads))


def _align_pairs(bench: Bench, items: pd.DataFrame, uses_noise: bool) -> _AlignedPairs:
    """Tokenize each pair. Pairs of unequal length are omitted, and recorded as `unequal`.

    The common prefix of the two answers is appended to the prompt, so that it is traced too.
    """
    prompts = [
        sx.Prompt(
            text=item["text"],
            answers={"answer": item["answer"], "foil": item["foil"]},
            spans={"subject": item["subject"]} if uses_noise else {},
            join=item["join"],
        )
        for item in items.to_dict("records")
    ]
    tokenized = corrupted_tokenized = bench.lab.tokenize(bench.model, prompts)
    if not uses_noise:
        corrupted_prompts = [
            prompt.model_copy(update={"text": text})
            for prompt, text in zip(prompts, items["corrupted"], strict=True)
        ]
        corrupted_tokenized = bench.lab.tokenize(bench.model, corrupted_prompts)
    clean, corrupted, rows, unequal = [], [], [], []
    for index, (source_location, item) in enumerate(items.iterrows()):
        clean_ids = tokenized["token_ids"].iloc[index]
        corrupted_ids = corrupted_tokenized["token_ids"].iloc[index]
        if len(clean_ids) != len(corrupted_ids):
            unequal.append(item["text"])
            continue
        answer, foil = (tokenized["answers"].iloc[index][name] for name in ("answer", "foil"))
        equal_pairs = takewhile(lambda pair: pair[0] == pair[1], zip(answer, foil, strict=False))
        prefix = [token_id for token_id, _ in equal_pairs]
        if len(prefix) in (len(answer), len(foil)):
            raise InvalidSpec(
                f'{source_location}: "{item["answer"]}" and "{item["foil"]}" have no differing '
                'token, as one is a prefix of the other; end both with a suffix such as "."'
            )
        differing = [i for i in range(len(clean_ids)) if clean_ids[i] != corrupted_ids[i]]
        changed = tokenized["spans"].iloc[index]["subject"] if uses_noise else differing
        if not changed:
            raise InvalidSpec(
                f"{source_location}: text and corrupted have the same tokens; make them differ"
            )
        first, last, length = changed[0], changed[-1], len(clean_ids) + len(prefix)
        prompt = sx.Prompt(
            id=str(index),
            token_ids=clean_ids + prefix,
            # The second token is scored where the first is only whitespace.
            answers={"answer": answer[len(prefix) :][:2], "foil": foil[len(prefix) :][:2]},
            spans={
                "changed": sx.TokenSpan(tokens=(first, last + 1)),
                "traced": sx.TokenSpan(tokens=(first, length)),
            },
        )
        donor = sx.Passage(token_ids=prompt.token_ids, spans=prompt.spans)
        corrupted_fields = {"token_ids": corrupted_ids + prefix, "vars": {"clean": donor}}
        clean.append(prompt)
        corrupted.append(prompt.model_copy(update=corrupted_fields))
        rows.append({"prompt": prompt.id, **item, "first": first - length, "last": last - length})
    if not rows:
        raise InvalidSpec(
            f"{items.index[0]}: on this model, no prompt has as many tokens as its corrupted one, "
            "so their positions do not match; substitute words with equal token counts"
        )
    bench.record(unequal=unequal)
    tokens = list(bench.lab.tokenize(bench.model, clean)["tokens"])
    return _AlignedPairs(clean, corrupted, pd.DataFrame(rows).assign(tokens=tokens))


def _build_noise_edit(bench: Bench, prompts: list[sx.Prompt], noise: float) -> sx.Steer:
    """The draw depends only on the seed, the prompt and the position, so all jobs share it."""
    result = bench.run(prompts=prompts, measures=[sx.Capture(site="embed", positions="changed")])
    deviation = float(result.array().std(dtype=float))
    bench.record(noise=noise, embedding_deviation=deviation)
    vector = sx.Random(seed=0, std=noise * deviation, per="position")
    return sx.Steer(site="embed", positions="changed", vector=vector)


def _build_head_patch(layer: int, head: int) -> sx.ComposedPatch:
    return sx.ComposedPatch(
        site="heads", layers=layer, heads=[head], positions="traced", vector=_CLEAN_ACTIVATION
    )


def _select_heads(head_margins: pd.DataFrame, paths: int | Sequence[Unit]) -> "pd.Series[float]":
    """Return the mean effects of the heads `paths`, or of that many with the largest effects."""
    effects = head_margins.groupby(["layer", "head"])["delta_margin"].mean()
    heads = effects.abs().nlargest(paths).index if isinstance(paths, int) else map(tuple, paths)
    return effects[list(heads)]


def _build_joint_conditions(
    bench: Bench, head_margins: pd.DataFrame, paths: int | Sequence[Unit]
) -> list[sx.Condition]:
    """On each fold, patch the heads with a positive effect on the other fold, and controls."""
    prompt_ids, conditions = list(head_margins["prompt"].unique()), []
    shape = bench.info.n_layers, bench.info.n_heads
    for fold, test_ids in enumerate((prompt_ids[::2], prompt_ids[1::2])):
        effects = _select_heads(head_margins[~head_margins["prompt"].isin(test_ids)], paths)
        if not (targets := effects.index[effects > 0].tolist()):
            continue
        unit_sets = list(draw_unit_sets(targets, shape, bench, _CONTROL_DRAW_COUNT))
        conditions += [
            sx.Condition(
                name=f"set={role},fold={fold},draw={draw}",
                edits=[_build_head_patch(*head) for head in heads],
                prompts=test_ids,
                labels={"set": role, "fold": fold, "draw": draw},
            )
            for role, draw, heads in unit_sets
        ]
        bench.record(together={role: heads for role, _, heads in unit_sets})
    return conditions


def _build_path_conditions(bench: Bench, heads: Sequence[Unit]) -> Iterator[sx.Condition]:
    """Patch the paths from each head to the logits, and to each later head's q, k and v."""
    info, frozen = bench.info, sx.Activation(prompts=["self"], condition="corrupted")
    group_size = info.n_heads // info.n_kv_heads
    for layer, head in heads:
        sender, later_layers = format_head(layer, head), list(range(layer + 1, info.n_layers))
        edits: list[Any] = [_build_head_patch(layer, head)]
        if later_layers:
            edits.append(
                sx.ComposedPatch(
                    site="heads", layers=later_layers, positions="traced", vector=frozen
                )
            )
        labels: dict[str, Any] = {"sender": sender, "receiver": "logits", "input": "resid"}
        yield sx.Condition(name=sender, edits=edits, labels=labels)

        # With grouped-query attention, the heads of a group are one receiver of k and of v.
        receivers = dict.fromkeys(
            (site, receiver_layer, index if site == "q" else index // group_size)
            for (receiver_layer, index), site in product(heads, ("q", "k", "v"))
            if receiver_layer > layer
        )
        sent = sx.Activation(prompts=["self"], condition=sender)
        for site, receiver_layer, index in receivers:
            receiver = format_head(receiver_layer, index)
            if site != "q" and group_size > 1:
                first_head = index * group_size
                receiver = (
                    f"{format_head(receiver_layer, first_head)}–{first_head + group_size - 1}"
                )
            edit = {"site": site, "layers": receiver_layer, "heads": [index], "positions": "traced"}
            yield sx.Condition(
                name=f"{sender} to {receiver} {site}",
                edits=[sx.ComposedPatch.parse(edit | {"vector": sent})],
                labels=labels | {"receiver": receiver, "input": site},
            )
