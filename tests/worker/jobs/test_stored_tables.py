"""Labels and prompt texts survive the encodings that make tables fast to build and to store."""

import pyarrow as pa
import pytest

from stereotax.io.frames import read_parquet
from stereotax_store.blobs.blob_store import BlobStore
from stereotax_store.blobs.job_files import JobFiles
from stereotax_store.records import JobRecord
from stereotax_worker.jobs.metadata_tables import attach_labels, build_label_table
from stereotax_worker.tensor_ops.resumable import run_to_completion


# The long labels overflow Parquet's dictionary page, so the writer changes encoding midway.
@pytest.mark.parametrize("label_length", [1, 10_000])
@pytest.mark.parametrize("min_rows_for_thread", [2, 2**16])
def test_labels_are_read_back_as_plain_columns(
    label_length, min_rows_for_thread, tmp_path, monkeypatch
):
    monkeypatch.setattr("stereotax_store.blobs.job_files._MIN_ROWS_FOR_THREAD", min_rows_for_thread)
    labels = [{"word": str(i % 200) * label_length, "n": i} if i % 7 else {} for i in range(400)]
    prompts = build_label_table("prompt", [f"p{i}" for i in range(400)], labels)
    conditions = build_label_table("condition", ["a", "b"], [{"unset": None}, {}])
    partitions = [[], [*range(3, 300), 3, 299], [None], [*range(300, 400)]]
    tables = []
    for indices in partitions:
        columns = {"prompt": indices, "condition": [1] * len(indices)}
        table = pa.table(columns, pa.schema(dict.fromkeys(columns, pa.int32())))
        tables.append(("rows", attach_labels(table, prompts, conditions)))

    files = JobFiles(BlobStore(str(tmp_path), durable=False), "job")
    run_to_completion(files.write_tables("attempt", tables))
    record = JobRecord.model_construct(state="done", tables=["rows"], finished_by="attempt")
    actual = read_parquet(files.read_table(record, "rows"))

    all_indices = [index for indices in partitions for index in indices]
    assert actual.select(prompts.column_names).equals(prompts.take(all_indices))
    assert actual.select(conditions.column_names).equals(conditions.take([1] * len(all_indices)))


def test_prompt_text_is_decoded_whole_where_tokens_split_a_character(
    lab, tiny_model, reference_model
):
    texts = ["The cat is", "日本 🙂 é", " The  dog\n", "a \ufffd"]
    prompts = lab.tokenize(tiny_model("qwen3"), texts)
    tokenizer = reference_model("qwen3").tokenizer
    assert prompts.text.tolist() == [tokenizer.decode(ids) for ids in prompts.token_ids] == texts
