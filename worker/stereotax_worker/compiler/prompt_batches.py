"""Tokenizes all prompts of a request into a `PromptTable`.

Texts are encoded in batches, straight into arrays. Of those that must have the same layout, only
the first, their *representative*, becomes a `TokenizedPrompt`, is checked, and has its answers
encoded. Any other prompt, such as a chat, represents itself.
"""

from collections.abc import Hashable, Sequence
from itertools import count

import numpy as np

from stereotax_schemas.specs.prompts import Passage
from stereotax_worker.compiler.prompts import PassageTokenizer
from stereotax_worker.models.prompt_table import PromptTable, TokenizedPrompt
from stereotax_worker.tensor_ops.intern_table import InternTable
from stereotax_worker.tensor_ops.ragged import RaggedArray
from stereotax_worker.tensor_ops.resumable import Resumable

_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 256, 4096
_CHARACTERS_PER_BATCH, _MAX_CHARACTERS_PER_BATCH = 2**17, 2**20
"""With the sizes above, these bound the time between yields. The second overrides the minimum."""


def build_prompt_table(
    tokenizer: PassageTokenizer, passages: Sequence[Passage], ids: list[str]
) -> Resumable[PromptTable]:
    """Raises `InvalidSpec` for the first invalid passage."""
    max_length = max(tokenizer.check_longest_text(passages, "prompts[{}]".format), 1)
    min_size = min(_MIN_BATCH_SIZE, max(_MAX_CHARACTERS_PER_BATCH // max_length, 1))
    batch_size = min(max(_CHARACTERS_PER_BATCH // max_length, min_size), _MAX_BATCH_SIZE)
    encoded, representatives, is_final = yield from _encode_texts(tokenizer, passages, batch_size)
    rows, prompt_indices = np.unique(representatives, return_inverse=True)

    layout_keys, layouts = InternTable[Hashable](), list[TokenizedPrompt]()
    layout_indices, token_blocks = list[int](), [encoded]
    for start in range(0, len(rows), min_size):
        yield None
        batch = rows[start : start + min_size].tolist()
        prompts = tokenizer.build_prompts(
            [passages[row] for row in batch],
            map(encoded.get_tuple, batch),
            [ids[row] for row in batch],
            [f"prompts[{row}]" for row in batch],
        )
        for prompt in prompts:
            layout_indices.append(layout_keys.intern(prompt.layout_key))
            if len(layouts) < len(layout_keys):
                layouts.append(prompt)
        retokenized = [p.tokens for p, row in zip(prompts, batch, strict=True) if not is_final[row]]
        token_blocks.append(RaggedArray.from_lists(retokenized, np.int32))

    indices, tokens = np.arange(len(passages)), encoded
    if not all(is_final):
        retokenized_rows = len(passages) - 1 + np.logical_not(is_final).cumsum()
        tokens = RaggedArray.concatenate(token_blocks).take(
            np.where(is_final, indices, retokenized_rows)
        )
    return PromptTable(indices, ids, tokens, np.array(layout_indices)[prompt_indices], layouts)


def _encode_texts(
    tokenizer: PassageTokenizer, passages: Sequence[Passage], batch_size: int
) -> Resumable[tuple[RaggedArray, list[int], list[bool]]]:
    """By passage: its `encode_texts`, its representative, and whether those token ids are final."""
    first_rows: dict[Hashable, int] = {}
    token_blocks, representatives, is_final = [], list[int](), list[bool]()
    for start in range(0, len(passages), batch_size):
        yield None
        batch = passages[start : start + batch_size]
        token_blocks.append(tokenizer.encode_texts(batch))
        keys = tokenizer.get_layout_keys(batch, token_blocks[-1])
        representatives += [
            row if key is None else first_rows.setdefault(key, row)
            for key, row in zip(keys, count(start))
        ]
        is_final += [key is not None for key in keys]
    return RaggedArray.concatenate(token_blocks), representatives, is_final
