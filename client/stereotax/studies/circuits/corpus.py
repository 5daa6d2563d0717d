"""Split a corpus into reference passages, for a lesion's means, and held-out ones, for its loss."""

from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field

import stereotax as sx
from stereotax.studies.bench import Bench
from stereotax.studies.effects import estimate_ratio
from stereotax.studies.options import validate_option
from stereotax.studies.passages import make_passage_prompts, record_corpus, truncate_text
from stereotax.studies.scoring import IntervalOptions
from stereotax_data.column_mapping import Columns
from stereotax_data.stimuli import Passages, read_passages
from stereotax_data.texts import Texts
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.base import Int

PASSAGE_TOKENS = 512
_SPLIT_SIZE = 24
_QUICK_SPLIT_SIZE, _QUICK_PASSAGE_TOKENS = 4, 32


class Corpus(NamedTuple):
    reference: list[str]
    """The first 24 passages, truncated to 512 tokens."""
    held_out: list[sx.Prompt]
    """The next 24 passages."""
    passages: list[str]
    """Both splits, not truncated."""


def read_corpus(source: "Texts | Passages | None", columns: Columns | None = None) -> Passages:
    """Call `read_passages`, and refuse a corpus that is too small to split."""
    corpus = read_passages(source, columns)
    if len(corpus.texts) < 2:
        raise InvalidSpec(
            "corpus: it has one passage, but the lesions' means and the perplexity need separate "
            "passages; put each passage on its own line, and give at least 2, ideally 48"
        )
    return corpus


def split_corpus(bench: Bench, source: "Texts | Passages | None", tokens: int) -> Corpus:
    """Truncate held-out passages to `tokens`. Fewer than 48 passages are split in half."""
    tokens = validate_option("tokens", tokens, Annotated[Int, Field(ge=2)])
    split_size, reference_tokens = _SPLIT_SIZE, PASSAGE_TOKENS
    if bench.quick:
        split_size, reference_tokens = _QUICK_SPLIT_SIZE, _QUICK_PASSAGE_TOKENS
        tokens = min(tokens, reference_tokens)
    texts = record_corpus(bench, read_corpus(source))[: 2 * split_size]
    split_size = len(texts) // 2
    held_out = make_passage_prompts(bench, texts[split_size:], tokens)
    for number, prompt in enumerate(held_out, split_size + 1):
        if len(prompt.token_ids or ()) < 2:
            raise InvalidSpec(f"corpus: passage {number} is one token, so has no loss; remove it")
    reference = [truncate_text(bench, text, reference_tokens) for text in texts[:split_size]]
    bench.record(reference_passages=split_size, held_out_passages=len(held_out), tokens=tokens)
    return Corpus(reference, held_out, texts)


def estimate_perplexity(
    loss: pd.DataFrame, by: list[str], options: IntervalOptions
) -> pd.DataFrame:
    """Return `perplexity` and its `ratio` to the clean one, with `low` and `high`, indexed by `by`.

    `loss` must include the condition `clean`. Over draws, the ratio is a geometric mean.
    """
    clean = loss[loss["condition"] == "clean"].set_index("prompt")
    added_nll = (loss["nll"] - loss["prompt"].map(clean["nll"])) * loss["n_tokens"]
    log_ratios = estimate_ratio(loss.assign(added=added_nll), "added", "n_tokens", by, options)
    table = log_ratios.set_index(by)[["estimate", "low", "high"]].apply(np.exp)
    clean_perplexity = np.exp(np.average(clean["nll"], weights=clean["n_tokens"]))
    table.insert(0, "perplexity", clean_perplexity * table["estimate"])
    return table.rename(columns={"estimate": "ratio"})
