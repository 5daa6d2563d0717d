"""Rejects knockouts that mask nothing, or that leave a query no key to attend to."""

from collections.abc import Sequence

from stereotax_schemas.errors import InvalidSpec
from stereotax_worker.compiler.edit_lowering import LoweredEdit
from stereotax_worker.compiler.position_resolver import ResolvedEdit
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.models.prompt_table import TokenizedPrompt


def check_knockouts(
    model: LanguageModel,
    prompt: TokenizedPrompt,
    knockouts: Sequence[ResolvedEdit],
    index_sets: Sequence[tuple[int, ...]],
) -> None:
    """Raise `InvalidSpec` unless `knockouts`, which are all those of one cell, are valid."""
    for knockout in knockouts:
        path = f"{knockout.edit.path}.keys"
        queries, keys = index_sets[knockout.position_set], index_sets[knockout.key_set]
        if keys[0] > queries[-1]:
            raise InvalidSpec(
                f"{path}: in {prompt.name} they all come after the queries, which cannot see them "
                "anyway; choose earlier keys or later queries"
            )
        # A query attends to itself, so only one that is also a masked key can lose all its keys.
        for query in sorted(set(queries).intersection(keys)):
            masks = [
                (other.edit, index_sets[other.key_set])
                for other in knockouts
                if query in index_sets[other.position_set]
            ]
            for layer in knockout.edit.layers:
                if _masks_every_key(
                    masks, query, layer, model.adapter.attention_options[layer].window
                ):
                    raise InvalidSpec(
                        f"{path}: position {query} of {prompt.name} would have no key left at "
                        f"layer {layer}; leave it one, such as itself"
                    )


def _masks_every_key(
    masks: Sequence[tuple[LoweredEdit, tuple[int, ...]]], query: int, layer: int, window: int | None
) -> bool:
    """Whether `masks` (knockouts with their keys) cover the window of `query` in some head."""
    visible_keys = range(max(query + 1 - window, 0) if window else 0, query + 1)
    at_layer = [(edit.site_selection.heads, keys) for edit, keys in masks if layer in edit.layers]
    if sum(len(keys) for _, keys in at_layer) < len(visible_keys):
        return False
    # A head that no knockout lists is masked no more than one that is listed.
    for head in {head for heads, _ in at_layer for head in heads or ()} or [0]:
        masked_keys = {
            key for heads, keys in at_layer if not heads or head in heads for key in keys
        }
        if masked_keys.issuperset(visible_keys):
            return True
    return False
