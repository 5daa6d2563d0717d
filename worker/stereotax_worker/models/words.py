"""Encodes words, and the single tokens that lenses and vectors name."""

import unicodedata

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.vectors import Exact
from stereotax_schemas.validation.binding import TokenSpec
from stereotax_worker.models.spacing import is_unspaced
from stereotax_worker.models.tokenizer import Tokenizer, Tokens

_MAX_TOKENS_IN_ERROR = 12


def encode_word(tokenizer: Tokenizer, text: str, path: str) -> Tokens:
    """Encode `text` as written, in the middle of a document."""
    tokens = tokenizer.encode_continuation(text)
    if tokens is None or max(tokens) >= tokenizer.vocab_size:
        raise InvalidSpec(f"{path}: {text!r:.80} has no tokens of its own here; give token ids")
    return tokens


def is_whitespace_token(tokenizer: Tokenizer, token: int) -> bool:
    return tokenizer.decode_token(token).isspace()


def find_first_word_token(tokenizer: Tokenizer, tokens: Tokens) -> int:
    """The index of the first token that is not only whitespace; 0 if there is none."""
    indices = (i for i, token in enumerate(tokens) if not is_whitespace_token(tokenizer, token))
    return next(indices, 0)


def encode_single_token(tokenizer: Tokenizer, word: TokenSpec, path: str) -> int:
    """The id of the token that `word` names. Raises `InvalidSpec` if it is several tokens."""
    if isinstance(word, int):
        return word
    text = word.exact if isinstance(word, Exact) else word
    first = text[0]
    is_punctuation = unicodedata.category(first).startswith("P")
    is_word = isinstance(word, str) and not (
        first.isspace() or is_punctuation or is_unspaced(first)
    )
    tokens = encode_word(tokenizer, " " * is_word + text, path)
    if not first.isspace():
        tokens = tokens[find_first_word_token(tokenizer, tokens) :]
    if len(tokens) > 1:
        listing = ", ".join(
            f"{tokenizer.decode_token(token)!r} ({token})"
            for token in tokens[:_MAX_TOKENS_IN_ERROR]
        )
        raise InvalidSpec(
            f"{path}: {text!r:.80} is {len(tokens)} tokens, {listing}; give a word of one token, "
            "or one piece's id"
        )
    return tokens[0]
