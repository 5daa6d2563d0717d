"""One norm-capped swap of countries, selected on development cities and evaluated on others."""

import logging
from collections.abc import Sequence
from typing import Annotated, Any, Unpack

import pandas as pd
from pydantic import AfterValidator, Field

import stereotax as sx
from stereotax.studies import Bench, Common, LensLike, NotApplicable, Study
from stereotax.studies.lens_loading import check_lens_file
from stereotax.studies.lenses import bounded_edit_rules as rules
from stereotax.studies.lenses.bounded_edit_findings import score
from stereotax_data.cities import CURRENCY_CODES, SPLITS, WORDINGS, assign_targets, read_cities
from stereotax_data.column_mapping import Columns
from stereotax_data.tables import Source
from stereotax_schemas.specs.base import Int, Spec
from stereotax_schemas.specs.selectors import Positions

__all__ = ["bounded_edit", "score"]

_log = logging.getLogger(__name__)

_POSITIONS: dict[str, Positions] = {
    "city": sx.SpanToken(span="city", token="last"),
    "query": "last",
}
_PUBLISHED_BLOCKS, _PUBLISHED_LAST_BLOCK = (9, 13, 17), 27
_GAUSSIAN_DRAW_COUNT = 3


def _validate_wording(wording: str) -> str:
    if wording.count("{city}") != 1:
        raise ValueError(f"{wording!r:.60} must contain {{city}} exactly once")
    return wording


class _Options(Spec):
    wordings: Annotated[
        list[Annotated[str, AfterValidator(_validate_wording)]], Field(min_length=1)
    ]
    blocks: Annotated[list[Int], Field(min_length=1)] | None
    caps: Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=1)]
    unrelated: tuple[str, str]
    max_new_tokens: Annotated[Int, Field(ge=1)]


def bounded_edit(
    lab: sx.Lab,
    model: str,
    *,
    data: Source | None = None,
    lens: LensLike | None = None,
    wordings: Sequence[str] = WORDINGS,
    blocks: Sequence[int] | None = None,
    caps: Sequence[float] = (0.01, 0.03, 0.05),
    unrelated: Sequence[str] = ("cat", "dog"),
    max_new_tokens: int | None = None,
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Swap a city's country at one block and position, with a cap on the edit's norm.

    Args:
        data: The development and evaluation cities.
        wordings: The candidate questions, each with `{city}` once.
        blocks: The blocks to search. The default is the fitted layers nearest in depth to 9, 13
            and 17 of 28.
        caps: The caps to search, as shares of the state's norm.
        unrelated: The two concepts of the control swap.
        max_new_tokens: The longest reply: 64, or 12 with `quick`.
    """
    cities = read_cities(data, columns=columns)
    check_lens_file(lens)
    bench = Bench("bounded-edit", lab, model, **common)
    if not bench.info.chat:
        raise NotApplicable(f"model: {model} has no chat template; use a chat model")
    if max_new_tokens is None:
        max_new_tokens = 12 if bench.quick else 64
    options = _Options.parse(
        {
            "wordings": wordings[:2] if bench.quick else wordings,
            "blocks": blocks,
            "caps": caps,
            "unrelated": unrelated,
            "max_new_tokens": max_new_tokens,
        }
    )
    bench.data(data, "cities", columns=columns)
    development, evaluation = _split_cities(bench, cities, options.unrelated)
    lens = bench.lens(lens)
    blocks = bench.layers("searched", _resolve_blocks(bench, lens, options.blocks))
    workspace_layers = bench.band("workspace", lens)
    codes = sorted(CURRENCY_CODES.union(cities["currency"]))
    generate = sx.Generate(max_new_tokens=options.max_new_tokens)

    prompts = _build_prompts(development, dict(enumerate(options.wordings)))
    replies = bench.run(prompts=prompts, measures=[generate])["generate"]
    bench.keep("qualification", replies)
    used_indices = rules.qualify_wordings(replies, codes).query("used")["wording"]
    used_wordings = {int(index): options.wordings[index] for index in used_indices}

    prompts = _build_prompts(development, used_wordings)
    search_rows = _search_grid(bench, prompts, lens, blocks, options.caps)
    bench.keep("development", search_rows)
    choice = {
        **rules.select_edit(rules.compute_grid_gains(search_rows)),
        **options.model_dump(mode="json", include={"unrelated", "max_new_tokens"}),
        "wordings": list(used_wordings.values()),
        "evaluation": evaluation[rules.ITEM_COLUMNS].to_numpy().tolist(),
        "lens": lens.artifact,
        "revision": bench.info.revision,
        "seed": bench.seed,
    }
    choice_hash = rules.hash_choice(choice)
    _log.info("the choice is frozen as %s", choice_hash)
    country_words = sorted({*cities["country"], *cities["nationality"].explode().dropna()})
    bench.record(wordings=options.wordings, choice=choice, frozen=choice_hash)
    bench.keep("codes", pd.DataFrame({"code": codes}))
    bench.keep("country_words", pd.DataFrame({"word": country_words}))

    # No job before this point may contain an evaluation city.
    prompts = _build_prompts(evaluation, used_wordings, frozen=choice_hash)
    result = bench.run(
        prompts=prompts,
        conditions=_build_arms(choice, lens, workspace_layers),
        measures=[sx.Answers(), generate, sx.EditSize()],
    )
    bench.keep("answers", result["answers"])
    bench.keep("generations", result["generate"])
    bench.keep("sizes", result["edit_size"].query("arm != 'strong'"))
    bench.keep("prompts", result["prompts"])
    _read_country_ranks(bench, prompts, lens, sorted({*blocks, *bench.band("all", lens)}))
    return bench.done(score)


def _split_cities(
    bench: Bench, cities: pd.DataFrame, unrelated: tuple[str, str]
) -> list[pd.DataFrame]:
    """Return each split's cities whose country and target are single tokens."""
    token_ids = bench.single_tokens([*cities["country"], *unrelated])
    if len({token_ids[word] for word in unrelated if word in token_ids}) < 2:
        raise sx.InvalidSpec(f"unrelated: {list(unrelated)} must be two words of one token each")
    usable = assign_targets(cities[cities["country"].isin(token_ids)])
    bench.record(dropped_cities=sorted(set(cities["city"]) - set(usable["city"])))
    splits = [usable[usable["split"] == split] for split in SPLITS]
    for name, split in zip(SPLITS, splits, strict=True):
        if split.empty:
            raise NotApplicable(
                f"data: no {name} country and its target are both one token for {bench.model}; "
                "use countries that are"
            )
    return [split.drop_duplicates("country")[:4] for split in splits] if bench.quick else splits


def _resolve_blocks(bench: Bench, lens: sx.Lens, blocks: list[int] | None) -> list[int]:
    if blocks is not None:
        return list(bench.info.resolve_layers(blocks, "blocks"))
    last_block = bench.info.n_layers - 1
    targets = [block * last_block / _PUBLISHED_LAST_BLOCK for block in _PUBLISHED_BLOCKS]
    return sorted({min(lens.layers, key=lambda layer: abs(layer - target)) for target in targets})


def _build_prompts(
    cities: pd.DataFrame, wordings: dict[int, str], **labels: str
) -> list[sx.Prompt]:
    prompts = []
    for item in cities.to_dict("records"):
        city, item_labels = item["city"], {name: item[name] for name in rules.ITEM_COLUMNS}
        for index, wording in wordings.items():
            start = wording.index("{city}")
            prompt = sx.Prompt(
                id=f"{city}/{index}",
                messages=[
                    sx.Message(role="user", content=wording.replace("{city}", city)),
                    sx.Message(role="assistant", content=""),
                ],
                spans={"city": sx.MessageSpan(message=0, text=(start, start + len(city)))},
                answers={"source": item["currency"], "target": item["target_currency"]},
                vars={"source": item["country"], "target": item["target"]},
                labels={**item_labels, "wording": index, **labels},
            )
            prompts.append(prompt)
    return prompts


def _build_swap(lens: str, words: Sequence[str] | None = None, **fields: Any) -> sx.Swap:
    """Swap `words`, or by default each prompt's source and target countries."""
    tokens = words or (sx.Var(var="source"), sx.Var(var="target"))
    source, target = (sx.TokenDirection(token=token, lens=lens) for token in tokens)
    return sx.Swap(source=source, target=target, **fields)


def _search_grid(
    bench: Bench, prompts: list[sx.Prompt], lens: sx.Lens, blocks: list[int], caps: list[float]
) -> pd.DataFrame:
    swaps = sx.sweep(
        lambda block, at, cap: _build_swap(lens.artifact, layers=block, positions=at, cap=cap),
        block=blocks,
        at=_POSITIONS,
        cap=sorted(set(caps)),
    )
    conditions = [sx.Condition(name="clean"), *swaps]
    return bench.run(prompts=prompts, conditions=conditions, measures=[sx.Answers()])["answers"]


def _build_arms(
    choice: dict[str, Any], lens: sx.Lens, workspace_layers: list[int]
) -> list[sx.Condition]:
    site = {"layers": choice["block"], "positions": _POSITIONS[choice["at"]]}
    matched = {**site, "match": sx.Match(condition="swap")}
    edits: dict[str, sx.Swap | sx.Steer] = {
        "zero": _build_swap(lens.artifact, **site, strength=0),
        "swap": _build_swap(lens.artifact, **site, cap=choice["cap"]),
        "ordinary": _build_swap("logit", **matched),
        "unrelated": _build_swap(lens.artifact, choice["unrelated"], **matched),
        "reversed": _build_swap(lens.artifact, **matched, strength=-1),
        **{
            f"gaussian {draw}": sx.Steer(vector=sx.Random(seed=draw, per="prompt"), **matched)
            for draw in range(_GAUSSIAN_DRAW_COUNT)
        },
        "strong": _build_swap(lens.artifact, layers=workspace_layers, positions="prompt"),
    }
    return [
        sx.Condition(name="clean", labels={"arm": "clean"}),
        *(
            sx.Condition(name=name, edits=[edit], labels={"arm": name.split()[0]})
            for name, edit in edits.items()
        ),
    ]


def _read_country_ranks(
    bench: Bench, prompts: list[sx.Prompt], lens: sx.Lens, layers: list[int]
) -> None:
    """Keep the source country's rank in the unedited model, for both lenses and both positions."""
    readouts = {
        (lens_name, position_name): sx.LensReadout(
            name=f"{lens_name}_{position_name}",
            lens=artifact,
            layers=layers,
            positions=position,
            top_k=0,
            tokens=[sx.Var(var="source")],
        )
        for lens_name, artifact in (("Jacobian", lens.artifact), ("logit", "logit"))
        for position_name, position in _POSITIONS.items()
    }
    result = bench.run(prompts=prompts, measures=list(readouts.values()))
    for (lens_name, position_name), readout in readouts.items():
        bench.keep("ranks", result[readout.table].assign(lens=lens_name, at=position_name))
