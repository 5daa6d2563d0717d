"""The texts of one experiment, each tokenized once: prompts, donors and reference passages."""

from collections.abc import Sequence
from functools import cached_property

from stereotax_data.passages import read_reference_passages
from stereotax_schemas.specs.experiment import Tokenize
from stereotax_schemas.specs.prompts import Passage
from stereotax_schemas.validation.prompts import validate_passage
from stereotax_worker.compiler.prompt_batches import build_prompt_table
from stereotax_worker.compiler.prompts import PassageTokenizer
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.models.prompt_table import PromptTable, TokenizedPrompt
from stereotax_worker.tensor_ops.resumable import Resumable

_DEFAULT_REFERENCE_PASSAGES = 24
_DEFAULT_REFERENCE_MAX_TOKENS = 512


def tokenize_prompts(
    model: LanguageModel, request: Tokenize, ids: list[str]
) -> Resumable["TokenizedTexts"]:
    """Tokenize `request.prompts`, which have these `ids`, yielding before each batch."""
    tokenizer = PassageTokenizer(model)
    table = yield from build_prompt_table(tokenizer, request.prompts, ids)
    return TokenizedTexts(model, tokenizer, request.prompts, table)


class PromptList:
    """An experiment's prompts, then any other donors that run under a condition.

    Each has one `TokenizedPrompt`, which is created on first use and compared by identity.
    """

    def __init__(self, table: PromptTable) -> None:
        self._table = table
        self._prompts: list[TokenizedPrompt | None] = [None] * len(table.ids)
        self._indices: dict[TokenizedPrompt, int] = {}

    def __getitem__(self, index: int) -> TokenizedPrompt:
        if (prompt := self._prompts[index]) is None:
            prompt = self._prompts[index] = self._table[index]
            self._indices[prompt] = index
        return prompt

    def intern(self, prompt: TokenizedPrompt) -> int:
        """The index of `prompt`, which is appended if it is new."""
        index = self._indices.setdefault(prompt, len(self._prompts))
        if index == len(self._prompts):
            self._prompts.append(prompt)
        return index


class TokenizedTexts:
    """An experiment's tokenized prompts. Donors and references are tokenized on first use."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: PassageTokenizer,
        passages: Sequence[Passage],
        table: PromptTable,
    ) -> None:
        self.table = table
        self.prompts = PromptList(table)
        self._model, self._tokenizer, self._passages = model, tokenizer, passages
        self._donors: dict[int, TokenizedPrompt] = {}
        """By `id(passage)`. The request keeps every passage alive."""
        self._references: dict[tuple[str, ...], tuple[TokenizedPrompt, ...]] = {}

    def get_donor(self, passage: Passage, path: str) -> TokenizedPrompt:
        """A donor that is also a prompt gives the same object as in `prompts`."""
        if (prompt_index := self._prompt_indices.get(id(passage))) is not None:
            return self.prompts[prompt_index]
        if id(passage) not in self._donors:
            validate_passage(passage, self._model.info, path)
            (prompt,) = self._tokenizer.tokenize_batch([passage], [passage.id or path], [path])
            self._donors[id(passage)] = prompt
        return self._donors[id(passage)]

    def get_reference(self, texts: list[str] | None, path: str) -> tuple[TokenizedPrompt, ...]:
        """A lesion's reference passages: `texts`, or the built-in ones if there are none."""
        if not texts:
            return self._default_reference
        key = tuple(texts)
        if key not in self._references:
            passages = [Passage(text=text) for text in texts]
            paths = [f"{path}[{index}]" for index in range(len(texts))]
            self._references[key] = tuple(self._tokenizer.tokenize_batch(passages, paths, paths))
        return self._references[key]

    @cached_property
    def _prompt_indices(self) -> dict[int, int]:
        """By `id(passage)`."""
        return {id(passage): index for index, passage in enumerate(self._passages)}

    @cached_property
    def _default_reference(self) -> tuple[TokenizedPrompt, ...]:
        max_tokens = min(_DEFAULT_REFERENCE_MAX_TOKENS, self._model.info.context)
        texts = list(read_reference_passages()[:_DEFAULT_REFERENCE_PASSAGES])
        token_tuples = self._model.tokenizer.encode_ids(texts, add_special_tokens=True)
        return tuple(
            TokenizedPrompt(f"passage {index}", tokens[:max_tokens])
            for index, tokens in enumerate(token_tuples)
        )
