"""How many rows each block computes: work sharing and batch sizes, counted and not timed."""

import pytest

from stereotax_worker import loader
from stereotax_worker.models.devices import DeviceProfile
from tests.tiny import LAYERS
from tests.worker.specs import FIRST_TOKEN, ITALY, LONG, steer, swap


def create_doses(count, **fields):
    return {str(i): [steer(positions="last", strength=i + 1, **fields)] for i in range(count)}


def test_a_last_token_edit_costs_one_row_above_its_layer(count_block_rows):
    row_counts, (length,) = count_block_rows([LONG], FIRST_TOKEN, create_doses(50, layers=1))
    assert row_counts == {i: [length if i <= 1 else length - 1 + 50] for i in range(LAYERS)}


def test_identical_cells_and_shared_prefixes_run_once(count_block_rows):
    prompts = [{"token_ids": ids} for ids in ([5, 6, 7, 8], [5, 6, 7, 8], [5, 6, 9], [5, 6])]
    row_counts, _ = count_block_rows(
        prompts, FIRST_TOKEN, {"clean": [], "none": [steer(strength=0)]}
    )
    assert row_counts == {layer: [5] for layer in range(LAYERS)}


def test_cells_share_an_edit_that_they_have_in_common(count_block_rows):
    conditions = {
        name: [steer(layers=0), *edits] for name, edits in create_doses(9, layers=2).items()
    }
    row_counts, (length,) = count_block_rows([ITALY], FIRST_TOKEN, conditions)
    assert row_counts[2] == [length]
    assert row_counts[3] == [length - 1 + 9]


def test_nothing_past_the_last_read_is_computed(count_block_rows):
    row_counts, _ = count_block_rows([LONG], [{"kind": "capture", "layers": 1, "positions": 2}])
    assert row_counts == {0: [3], 1: [3]}


def test_a_generated_token_costs_one_row(count_block_rows):
    generate = {"kind": "generate", "max_new_tokens": 4, "ignore_eos": True}
    row_counts, (length,) = count_block_rows([LONG], [generate], create_doses(6, layers=0))
    assert row_counts[LAYERS - 1] == [length - 1 + 6, 6, 6, 6]


def test_batch_size_depends_on_the_budget_and_not_on_the_job_size(count_block_rows, create_lab):
    lab, max_rows = create_lab(memory_budget=2**22), {}
    for count in (1000, 4000):
        row_counts, _ = count_block_rows(
            [ITALY], FIRST_TOKEN, create_doses(count, layers=0), lab=lab
        )
        assert sum(row_counts[1]) > count
        max_rows[count] = max(row_counts[1])
    assert max_rows[1000] == max_rows[4000] < 1000


def test_matched_and_clamped_edits_share_their_reference_sequences(count_block_rows):
    controls = {
        str(i): [swap(layers=[0, 1], strength=sign, cap=i + 1, match={"condition": "real"})]
        for i, sign in enumerate([1, -1] * 3)
    }
    row_counts, (length,) = count_block_rows(
        [ITALY], FIRST_TOKEN, {"real": [swap(layers=[0, 1])], **controls}
    )
    assert row_counts[0] == [length]
    assert row_counts[1] == [length * (1 + 1 + 6)]


def test_the_reference_sequences_of_donors_count_towards_the_budget(count_block_rows, create_lab):
    lab, max_rows = create_lab(memory_budget=2**20), {}
    donors = [{"token_ids": [token_id, 6, 7, 8]} for token_id in range(10, 70)]
    mean = {"kind": "activation", "prompts": donors, "position": "last", "condition": "swap"}
    for clamp in (False, True):
        conditions = {"swap": [swap(layers=0, clamp=clamp)], "used": [steer(vector=mean)]}
        max_rows[clamp] = max(count_block_rows([ITALY], FIRST_TOKEN, conditions, lab=lab)[0][1])
    assert 20 < max_rows[True] <= max_rows[False] < 240


def test_per_prompt_probe_vectors_count_towards_the_budget(count_block_rows, create_lab):
    vectors = [{"kind": "random", "seed": seed, "per": "prompt"} for seed in range(8)]
    prompts, lab = (
        [{"token_ids": [token]} for token in range(10, 70)],
        create_lab(memory_budget=2**20),
    )
    per_prompt_rows, per_layer_rows = (
        max(count_block_rows(prompts, [{"kind": "probe", "vectors": probes}], lab=lab)[0][0])
        for probes in (vectors, [{**vector, "per": "layer"} for vector in vectors])
    )
    assert per_prompt_rows < per_layer_rows


def test_the_built_in_passages_run_once_and_give_every_job_the_same_means(
    count_block_rows, run, create_lab
):
    def create_lesion(layer):
        return {"lesion": [{"kind": "lesion", "heads": [[layer, 1]]}]}

    warm_lab, cold_lab = create_lab(), create_lab()
    first_counts, (length,) = count_block_rows([ITALY], FIRST_TOKEN, create_lesion(0), lab=warm_lab)
    second_counts, _ = count_block_rows([ITALY], FIRST_TOKEN, create_lesion(2), lab=warm_lab)
    assert sum(first_counts[0]) > 1000
    assert second_counts[0] == [length]
    tables = [
        run("llama", [ITALY], FIRST_TOKEN, create_lesion(2), lab=lab)["lens"]
        for lab in (warm_lab, cold_lab)
    ]
    assert tables[0].equals(tables[1])


@pytest.mark.parametrize("budget", [2**19, 2**21])
def test_a_prompt_that_fills_the_budget_is_not_computed_for_each_cell(
    budget, count_block_rows, create_lab
):
    prompt, lab = {"token_ids": list(range(10, 250))}, create_lab(memory_budget=budget)
    row_counts, _ = count_block_rows([prompt], FIRST_TOKEN, create_doses(200), lab=lab)
    assert len(row_counts[0]) < 30


def test_a_small_remainder_of_cells_joins_the_previous_generation_batch(
    count_block_rows, create_lab, monkeypatch
):
    monkeypatch.setattr(loader, "get_device_profile", lambda *_: DeviceProfile(1e6, 32, 2**24))
    lab, generate = create_lab(), [{"kind": "generate", "max_new_tokens": 4, "ignore_eos": True}]

    def get_batch_sizes(count):
        row_counts, _ = count_block_rows([ITALY], generate, create_doses(count, layers=0), lab=lab)
        return row_counts[LAYERS - 1][1::4]  # the first decode step of each batch

    full_size = get_batch_sizes(700)[0]
    assert full_size < 350
    assert get_batch_sizes(full_size + 10) == [full_size + 10]
