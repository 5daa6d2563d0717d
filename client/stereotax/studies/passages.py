"""Reading a study's corpus, and truncating its passages to a token count."""

import stereotax as sx
from stereotax.studies.bench import Bench
from stereotax_data.stimuli import Passages, read_passages
from stereotax_data.texts import Texts
from stereotax_schemas.errors import InvalidSpec

_MAX_CHARACTERS_PER_TOKEN = 16  # a generous upper bound for prose


def record_corpus(bench: Bench, source: "Texts | Passages | None") -> list[str]:
    """Return the texts of `read_passages(source)`, and record their origin."""
    corpus = read_passages(source)
    bench.record_origin(corpus.origin, "corpus")
    return corpus.texts


def make_passage_prompts(bench: Bench, texts: list[str], max_tokens: int) -> list[sx.Prompt]:
    """Return a prompt of the first `max_tokens` tokens of each text."""
    return [
        sx.Prompt(
            id=f"passage {index}",
            token_ids=_tokenize_prefix(bench, text, max_tokens)[1][:max_tokens],
        )
        for index, text in enumerate(texts)
    ]


def truncate_text(bench: Bench, text: str, max_tokens: int) -> str:
    """Return the prefix of `text` that has `max_tokens` tokens.

    The original string is sliced, because decoded tokens need not encode to the same ids.
    """
    text, token_ids = _tokenize_prefix(bench, text, max_tokens)
    if len(token_ids) <= max_tokens:
        return text
    prompts = [sx.Prompt(token_ids=token_ids), sx.Prompt(token_ids=token_ids[:max_tokens])]
    full_text, prefix = bench.lab.tokenize(bench.model, prompts)["text"]
    return text[: len(text) - len(full_text) + len(prefix.rstrip("\ufffd"))]


def _tokenize_prefix(bench: Bench, text: str, max_tokens: int) -> tuple[str, list[int]]:
    """Return a prefix of `text` that fits the model's context, and its token ids."""
    text = text[: _MAX_CHARACTERS_PER_TOKEN * max_tokens]
    while True:
        try:
            return text, bench.lab.tokenize(bench.model, text)["token_ids"].iloc[0]
        except InvalidSpec:
            if len(text) < bench.info.context // 8:
                raise
            text = text[: len(text) * 3 // 4]
