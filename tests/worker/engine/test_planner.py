"""A plan is plain arrays, so the states that it computes can be checked without a model."""

import re
from itertools import pairwise, product
from os.path import commonprefix
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stereotax_worker.engine import planner
from stereotax_worker.engine.edit_ops import EDIT_ROW
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.hooks import HOOKS_PER_LAYER, RESIDUAL, get_hook_index
from stereotax_worker.engine.kv_cache import create_cache_groups
from stereotax_worker.engine.prefix_tree import TokenBatch
from stereotax_worker.engine.tiles import create_prefill_tiles
from stereotax_worker.tensor_ops.ragged import RaggedArray, sort_lists

LAYER_COUNT = 4
ADDRESS_COLUMNS = {
    "edit_set_id",
    "edit_index",
    "layer",
    "is_noop",
    "position_set",
    "vector_entry",
    "row_offset",
    "by_position",
}
"""Listed again here, so that a column which the engine wrongly treats as an address is found."""


def create_edit_rows(edits):
    """`edits[i]` lists the (site, layer, position, strength) of each edit of sequence i."""
    flat_edits = [
        (sequence, *edit)
        for sequence, sequence_edits in enumerate(edits)
        for edit in sequence_edits
    ]
    edit_rows = np.zeros(len(flat_edits), EDIT_ROW)
    for row, (sequence, site, layer, position, strength) in zip(edit_rows, flat_edits, strict=True):
        row["edit_set_id"], row["hook_index"] = sequence, get_hook_index(site, layer)
        row["position_set"], row["strength"] = position, strength
    return edit_rows


def plan_prefill(sequences, edit_rows, layer_count=LAYER_COUNT, vector_rows=(0,)):
    """The plan, and each sequence's node at each position, [sequences, max_length]."""
    lengths = np.array([len(token_ids) for token_ids in sequences])
    texts = np.zeros((len(sequences), lengths.max()), np.int64)
    for text, token_ids in zip(texts, sequences, strict=True):
        text[: len(token_ids)] = token_ids
    position_sets = RaggedArray.from_lists([[position] for position in range(lengths.max())])
    edits = EditTable(edit_rows, position_sets, np.array(vector_rows))
    indices, last_hook_index = np.arange(len(sequences)), get_hook_index("resid", layer_count - 1)
    plan = planner.Planner(indices, edits, last_hook_index).plan_forward(
        TokenBatch(texts, indices), np.zeros_like(lengths), lengths
    )
    positions = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    return plan, plan.get_nodes(indices[:, None], positions)


def get_dependencies(token_ids, edits, layer, position):
    """The tokens and edits that any state of this layer and position depends on."""
    upstream_edits = set()
    for edit in edits:
        site, edit_layer, edit_position, _ = edit
        hook_layer, slot = divmod(get_hook_index(site, edit_layer), HOOKS_PER_LAYER)
        first_layer = hook_layer + (slot != RESIDUAL and edit_position < position)
        if edit_position <= position and first_layer <= layer:
            upstream_edits.add(edit)
    return tuple(token_ids[: position + 1]), frozenset(upstream_edits)


def create_random_sequences(seed, max_prefix_length):
    rng = np.random.default_rng(seed)
    prefix = rng.integers(2, size=max_prefix_length).tolist()
    sequences = [
        prefix[: rng.integers(len(prefix))] + rng.integers(2, size=rng.integers(1, 4)).tolist()
        for _ in range(40)
    ]
    edits = [
        {
            (rng.choice(["resid", "heads"]), rng.integers(LAYER_COUNT), rng.integers(length), dose)
            for dose in rng.integers(1, 3, size=rng.integers(3))
        }
        for length in map(len, sequences)
    ]
    return sequences, edits


@pytest.mark.parametrize("seed", range(20))
def test_states_share_a_row_exactly_when_their_dependencies_are_equal(seed):
    sequences, edits = create_random_sequences(seed, max_prefix_length=4)
    plan, nodes = plan_prefill(sequences, create_edit_rows(edits))
    for layer in range(LAYER_COUNT + 1):
        pairs = {
            (get_dependencies(token_ids, edits[index], layer, position), plan.rows[layer, node])
            for index, token_ids in enumerate(sequences)
            for position, node in enumerate(nodes[index, : len(token_ids)])
        }
        dependencies, rows = map(set, zip(*pairs, strict=True))
        assert len(pairs) == len(dependencies) == len(rows)
        assert rows == set(range(plan.row_counts[layer]))


def test_a_sequence_forks_at_its_first_edit():
    edits = [[], *([("resid", layer, 4, 1)] for layer in range(LAYER_COUNT))]
    plan, _ = plan_prefill([[5, 6, 7, 8, 9]] * len(edits), create_edit_rows(edits))
    assert plan.row_counts == [5, 6, 7, 8, 9]


def count_final_rows(column, value, vector_rows=(0,)):
    """For two one-token sequences, whose edits are equal except that `column` is incremented."""
    edit_rows = create_edit_rows([[("heads", 1, 0, 0)]] * 2)
    edit_rows[column][1] += edit_rows.dtype[column].type(value)
    plan, _ = plan_prefill([[5]] * 2, edit_rows, vector_rows=vector_rows)
    return plan.row_counts[-1]


@pytest.mark.parametrize("column", sorted(set(EDIT_ROW.names) - ADDRESS_COLUMNS))
def test_every_column_that_is_not_an_address_separates_two_states(column):
    assert count_final_rows(column, 0) == 1
    assert count_final_rows(column, 1) == 2


def test_an_address_column_separates_states_only_if_it_refers_to_another_vector():
    for column in ("edit_index", "layer", "by_position"):
        assert count_final_rows(column, 1) == 1
    assert count_final_rows("vector_entry", 1, vector_rows=[3, 3]) == 1
    assert count_final_rows("vector_entry", 1, vector_rows=[3, 4]) == 2
    assert count_final_rows("row_offset", 1) == 2


def test_the_example_in_the_docstring_is_the_real_plan():
    pattern = r"^ +\d +(\w) (\w) +(\d) (\d) +layer \d\D+([\d ]+)$"
    lines = re.findall(pattern, planner.__doc__, re.MULTILINE)
    sequences = [[ord(token) for token in line[:2]] for line in lines]
    documented = np.array([[*line[2:4], *line[4].split()] for line in lines]).astype(int)

    edit_rows = create_edit_rows([[], [], [("resid", 0, 1, 1)]])
    plan, nodes = plan_prefill(sequences, edit_rows, layer_count=2)

    assert nodes.tolist() == documented[:, :2].tolist()
    assert plan.rows.tolist() == documented[:, 2:-1].tolist()
    assert plan.row_counts == documented[:, -1].tolist()


@pytest.mark.parametrize(("seed", "max_scores"), list(product(range(5), [1, 10**6])))
def test_each_query_attends_to_its_ancestors_once_and_to_nothing_else(seed, max_scores):
    sequences, edits = create_random_sequences(seed, max_prefix_length=90)
    plan, nodes = plan_prefill(sequences, create_edit_rows(edits))
    query_nodes = []
    for tiles in create_prefill_tiles(plan, max_scores):
        for tile, query in np.argwhere(tiles.query_nodes >= 0):
            node, rank = tiles.query_nodes[tile, query], tiles.query_ranks[tile, query]
            rank_starts, rank_stops = tiles.key_rank_ranges[:, tile]
            is_visible = (rank_starts <= rank) & (rank < rank_stops)
            ancestors = nodes[plan.tree.owners[node], : plan.positions[node] + 1]
            assert tiles.key_nodes[tile, is_visible].tolist() == ancestors.tolist()
            query_nodes.append(node)
    assert sorted(query_nodes) == list(range(len(plan.positions)))


def test_cells_on_a_long_prefix_share_its_keys():
    cell_count, length = 1000, 500
    edits = [[("resid", 0, length - 1, strength)] for strength in range(cell_count)]
    plan, _ = plan_prefill([list(range(length))] * cell_count, create_edit_rows(edits))
    max_key_count = cell_count * length / 50
    assert plan.row_counts[-1] == length - 1 + cell_count
    assert sum(tiles.key_nodes.size for tiles in create_prefill_tiles(plan, 10**9)) < max_key_count

    adapter = SimpleNamespace(
        layer_count=1, kv_head_count=1, head_dim=1, dtype=torch.float32, device="cpu"
    )
    caches = create_cache_groups(adapter, plan, np.full(cell_count, 4), 10**9)
    assert length <= sum(cache.prefill_nodes.size for cache in caches) < max_key_count


@pytest.mark.parametrize("seed", range(5))
def test_sort_lists_returns_the_order_and_the_common_prefix_lengths(seed):
    rng = np.random.default_rng(seed)
    prefix = rng.integers(3, size=70).tolist()
    lists = [
        [*prefix[: rng.integers(70)], *rng.integers(3, size=rng.integers(3)), 9] for _ in range(200)
    ]
    lengths = np.array([len(items) for items in lists])
    order, common_lengths = sort_lists(
        np.concatenate(lists).astype(np.uint64), lengths.cumsum() - lengths, lengths
    )
    sorted_lists = [lists[i] for i in order]
    assert sorted_lists == sorted(lists)
    expected = [len(commonprefix(pair)) for pair in pairwise([[], *sorted_lists])]  # noqa: RUF071
    assert np.minimum(common_lengths, lengths[order]).tolist() == expected
