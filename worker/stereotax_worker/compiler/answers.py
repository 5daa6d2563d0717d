"""Encodes a passage's answers as the tokens that follow it in running text."""

from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.prompts import Passage
from stereotax_worker.models.spacing import Ending, classify_ending, is_ambiguous, needs_space
from stereotax_worker.models.tokenizer import Tokenizer, Tokens
from stereotax_worker.models.words import encode_word


class Boundary(NamedTuple):
    """All that the tokens of an answer depend on, besides its text."""

    ending: Ending
    separator: str = ""
    """What a chat template writes before the answer."""
    context_token: int | None = None
    """The prompt's last token, if it is special or the prompt ends in whitespace."""


class AnswerEncoder:
    """Holds one job's cache of encoded answers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._cache: dict[tuple[str, Boundary | None], Tokens] = {}
        self._split_before_word = cache(tokenizer.split_before_word)

    def get_boundary_key(self, passage: Passage, text: str, last_token: int) -> Hashable | None:
        """Equal for texts whose answers are encoded alike; None if `last_token` may be split."""
        if passage.join == "exact" or not passage.answers:
            return "exact"
        ending = classify_ending(text)
        if ending == "blank" and len(self._split_before_word(last_token)) > 1:
            return None
        has_context = ending in ("space", "blank") or last_token in self._tokenizer.added_token_ids
        return (ending, last_token) if has_context else ending

    def split_last_token(self, passage: Passage, text: str, last_token: int) -> Tokens:
        """The tokens that stand for `last_token` when the passage's answers follow it.

        GPT-2 encodes a blank line as one token at the end of a text, but as two before a word. It
        has hardly seen a word after the single token, and scores one about 20 nats lower.
        """
        if passage.join == "auto" and text[-1:].isspace() and not passage.token_ids:
            answers = passage.answers.values()
            if any(isinstance(answer, str) and not answer[0].isspace() for answer in answers):
                return self._split_before_word(last_token)
        return (last_token,)

    def find_boundary(self, text: str, last_token: int, separator: str | None) -> Boundary:
        """`separator` is a chat template's, or None in running text."""
        is_special = last_token in self._tokenizer.special_token_ids
        ending = "joining" if is_special or separator is not None else classify_ending(text)
        has_context = ending in ("space", "blank") or last_token in self._tokenizer.added_token_ids
        return Boundary(ending, separator or "", last_token if has_context else None)

    def encode_answers(self, passage: Passage, boundary: Boundary, path: str) -> dict[str, Tokens]:
        """Raises `InvalidSpec` if an answer cannot follow the passage."""
        join = boundary if passage.join == "auto" else None
        answers = {}
        for name, answer in passage.answers.items():
            if not isinstance(answer, str):
                tokens = tuple(answer)
            elif not (tokens := self._cache.get((answer, join), ())):
                tokens = self._cache[answer, join] = self._encode_text(
                    answer, join, f"{path}.answers.{name}"
                )
            answers[name] = tokens
        return answers

    def _encode_text(self, answer: str, boundary: Boundary | None, path: str) -> Tokens:
        tokenizer = self._tokenizer
        if boundary is None:
            return encode_word(tokenizer, answer, path)
        ending, separator, context_token = boundary
        if answer[0].isspace():
            if ending == "space" and answer[0] == " ":
                raise _make_trailing_space_error(answer, path)
            return encode_word(tokenizer, answer, path)
        if is_ambiguous(ending, answer):
            raise InvalidSpec(
                f"{path}: {answer!r:.80} may be a year or the rest of the number that ends the "
                'prompt; start it with a space for a new number, or set join to "exact"'
            )
        text = (separator or " " * needs_space(ending, answer)) + answer
        if context_token is not None:
            if tokens := tokenizer.encode_after_token(context_token, text):
                return tokens
            if tokenizer.decode_token(context_token).endswith(" "):
                raise _make_trailing_space_error(answer, path)
        return encode_word(tokenizer, text, path)


def _make_trailing_space_error(answer: str, path: str) -> InvalidSpec:
    return InvalidSpec(
        f"{path}: the prompt ends in a space, which running text encodes as part of "
        f"{answer!r:.80}, so its score would be far too low; remove that space from the prompt, "
        'or set join to "exact" to score it as written'
    )
