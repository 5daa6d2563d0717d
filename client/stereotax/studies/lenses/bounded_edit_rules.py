"""The measures and selection rules of `bounded-edit`, shared by its run and its scoring."""

import json
import re
from collections.abc import Collection, Mapping
from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd

from stereotax import stats

ITEM_COLUMNS = ["city", "country", "currency", "target", "target_currency"]
REPLY_CLASSES = ("source", "target", "other", "none")
REPLY_FLAGS = ("clean_target", "after_country", "malformed")
GAIN_COLUMNS = ("full", "first", "first_differing", "later")

_MIN_CORRECT_SHARE, _MIN_BARE_SHARE = 6 / 8, 7 / 8
_FALLBACK_WORDING_COUNT = 2
_TIE_TOLERANCE = 0.10  # nats
_CODE_PATTERN = re.compile(r"(?<![A-Za-z])[A-Z]{3}(?![A-Za-z])")


def classify_replies(
    generations: pd.DataFrame, codes: Collection[str], country_words: Collection[str] = ()
) -> pd.DataFrame:
    """Add `class`, by the reply's first valid currency code, and the columns `REPLY_FLAGS`."""
    valid_codes = set(codes)
    country = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, country_words))})(?!\w)", re.I)

    def classify_reply(text: str, source: str, target: str) -> tuple[str, bool, bool, bool]:
        code = next((m for m in _CODE_PATTERN.finditer(text) if m[0] in valid_codes), None)
        if code is None:
            return "none", False, False, True
        reply_class = {source: "source", target: "target"}.get(code[0], "other")
        is_target, is_bare = reply_class == "target", text.strip() == code[0]
        follows_country = bool(country_words and country.search(text[: code.start()]))
        return reply_class, is_target and is_bare, is_target and follows_country, not is_bare

    replies = generations[["text", "currency", "target_currency"]].to_numpy()
    classified = [classify_reply(*reply) for reply in replies]
    return generations.join(pd.DataFrame(classified, generations.index, ["class", *REPLY_FLAGS]))


def qualify_wordings(replies: pd.DataFrame, codes: Collection[str]) -> pd.DataFrame:
    """Return each wording's counts, whether it `qualifies`, and whether it is `used`.

    If none qualifies, the two with the most correct, then the most bare, answers are used.
    """
    replies = classify_replies(replies, codes)
    replies = replies.assign(correct=replies["class"] == "source", bare=~replies["malformed"])
    table = replies.groupby("wording", as_index=False).agg(
        n=("correct", "size"), correct=("correct", "sum"), bare=("bare", "sum")
    )
    qualifies = table["correct"] >= _MIN_CORRECT_SHARE * table["n"]
    qualifies &= table["bare"] >= _MIN_BARE_SHARE * table["n"]
    fallback = table.nlargest(_FALLBACK_WORDING_COUNT, ["correct", "bare"]).index
    used = qualifies if qualifies.any() else table.index.isin(fallback)
    return table.assign(qualifies=qualifies, used=used)


def compute_gains(answers: pd.DataFrame) -> pd.DataFrame:
    """Return `GAIN_COLUMNS` for each cell: target minus source log-odds, edited minus clean."""
    source, target = (
        answers[answers["answer"] == name].set_index(["prompt", "condition"])
        for name in ("source", "target")
    )
    target = target.loc[source.index]
    columns = (rows[name] for name in ("token_ids", "token_logprobs") for rows in (source, target))
    log_odds = pd.DataFrame(map(_compute_log_odds, *columns), source.index, list(GAIN_COLUMNS[:3]))
    gains = log_odds.sub(log_odds.xs("clean", level="condition"), level="prompt")
    gains["later"] = gains["full"] - gains["first"]
    return source.loc[:, :"answer"].drop(columns="answer").join(gains).reset_index()


def _compute_log_odds(
    source_ids: list[int],
    target_ids: list[int],
    source_logprobs: list[float],
    target_logprobs: list[float],
) -> tuple[float, float, float]:
    """Return the log-odds of the whole codes, their first tokens, and the first that differ."""
    index = next(i for i, (a, b) in enumerate(zip(source_ids, target_ids, strict=False)) if a != b)
    full = np.sum(target_logprobs, dtype=np.float64) - np.sum(source_logprobs, dtype=np.float64)
    first_differing = float(target_logprobs[index]) - float(source_logprobs[index])
    return float(full), 0.0 if index else first_differing, first_differing


def compute_grid_gains(development: pd.DataFrame) -> pd.DataFrame:
    """Return the mean `full` gain over cities for each `block`, position (`at`) and `cap`."""
    edited = compute_gains(development).query("condition != 'clean'").astype({"block": int})
    return stats.nested_mean(edited, "full", ["block", "at", "cap"], ["city", "wording"])


def select_edit(grid: pd.DataFrame) -> dict[str, Any]:
    """Return the best cell of the earliest block that is within 0.10 nats of the maximum."""
    tied = grid[grid["full"] >= grid["full"].max() - _TIE_TOLERANCE]
    ranked = tied.sort_values(["block", "full", "cap", "at"], ascending=[True, False, True, True])
    block, position, cap = ranked[["block", "at", "cap"]].iloc[0]
    return {"block": int(block), "at": str(position), "cap": float(cap)}


def hash_choice(choice: Mapping[str, Any]) -> str:
    """Return the SHA-256 of `choice` as JSON with sorted keys."""
    return sha256(json.dumps(choice, sort_keys=True).encode()).hexdigest()
