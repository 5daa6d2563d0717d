"""Finds patches that change nothing, because a clean donor has the prompt's own states there.

In a patching grid, these are the positions before the first token in which the donor differs.
"""

from typing import NamedTuple

from stereotax_schemas.specs.vectors import Activation
from stereotax_schemas.validation.context import BoundVector, PerPromptVector, get_representatives
from stereotax_worker.compiler.conditions import ResolvedCondition
from stereotax_worker.compiler.position_resolver import PositionResolver
from stereotax_worker.compiler.texts import TokenizedTexts
from stereotax_worker.compiler.vector_requests import LesionFill


class DonorPatch(NamedTuple):
    vector: BoundVector
    noop_prefix_length: int
    """It is a no-op if the prompt and the donor have this many leading states in common."""


def find_donor_patch(
    condition: ResolvedCondition, positions: PositionResolver
) -> DonorPatch | None:
    """None unless all that `condition` does is to copy one clean donor's states, each to the
    corresponding site, layer and position."""
    active = [resolved for resolved in condition.edits if not resolved.edit.is_noop]
    vectors = {resolved.edit.vector if resolved.edit.is_patch else None for resolved in active}
    vector = vectors.pop() if len(vectors) == 1 else None
    if vector is None or isinstance(vector, LesionFill):
        return None
    sites = {resolved.edit.site_selection.site for resolved in active}
    for node in get_representatives(vector):
        spec = node.spec
        if not isinstance(spec, Activation) or node.condition is not None:
            return None
        if spec.position is not None or spec.from_layer is not None:
            return None
        if spec.site is not None and sites != {spec.site}:
            return None
    return DonorPatch(vector, 1 + max(positions.get_positions(each)[-1] for each in active))


def count_states_shared_with_donor(
    texts: TokenizedTexts, vector: BoundVector, prompt_index: int
) -> int:
    """The number of leading states that a prompt and its donor have at the same positions.

    Zero if they are equal throughout: a self-patch is computed, since it measures rounding.
    """
    node = vector.nodes[prompt_index] if isinstance(vector, PerPromptVector) else vector
    if len(node.donors) > 1:
        return 0
    prompt, donor = texts.prompts[prompt_index], texts.get_donor(*node.donors[0])
    spans_align = all(prompt.spans.get(name, span) == span for name, span in donor.spans.items())
    if not spans_align or len(prompt.tokens) != len(donor.tokens) or prompt.tokens == donor.tokens:
        return 0
    return prompt.count_common_tokens(donor)
