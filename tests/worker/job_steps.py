"""Calls the steps of a job directly, as a scheduler does."""

from collections import defaultdict

from stereotax_store.blobs.artifacts import ArtifactFiles
from stereotax_store.blobs.blob_store import BlobStore
from stereotax_worker.jobs.driver import Execution
from stereotax_worker.jobs.registry import KINDS
from stereotax_worker.tensor_ops.resumable import run_to_completion


def open_local_artifacts(home):
    """The artifacts of any local lab whose STEREOTAX_HOME is `home`."""
    return ArtifactFiles(BlobStore(str(home / "local"), durable=False), "local")


def run_chunks(model, kind, chunks, artifacts):
    """The partial results of `chunks`, which may belong to several jobs."""
    with model.in_use():
        return run_to_completion(KINDS[kind].run(model, chunks, [artifacts] * len(chunks)))


class PreparedJob:
    def __init__(self, model, kind, request, artifacts):
        self.model, self.kind, self.artifacts = model, kind, artifacts
        chunks = []
        with model.in_use():
            task = KINDS[kind].prepare(model, request, artifacts, chunks.append)
            self.metadata = run_to_completion(task)
        self.chunks = [chunk.data for chunk in chunks]

    def run(self):
        return run_chunks(self.model, self.kind, self.chunks, self.artifacts)

    def start(self):
        """The `run` step, which `resume(0)` advances to its next yield."""
        task = KINDS[self.kind].run(self.model, self.chunks, [self.artifacts] * len(self.chunks))
        return Execution(self.model, task)

    def finish(self, partial_results):
        """A list of row dicts for each table. An array appears as its artifact's content hash."""
        tables = defaultdict(list)
        stream = KINDS[self.kind].finish(self.metadata, iter(partial_results), self.artifacts)
        for name, table in filter(None, stream):
            tables[name] += table.to_pylist()
        return dict(tables)
