"""A worker's results belong to the revision that it loaded."""

from tests.server.specs import make_small_spec
from tests.server.stepped_worker import SteppedWorker
from tests.worker.checkpoint_files import copy_checkpoint, negate_matrices


def test_overwriting_the_weights_changes_nothing_until_the_worker_restarts(store, model, tmp_path):
    directory = str(copy_checkpoint(model, tmp_path))

    def run_job(worker):
        job = worker.submit(make_small_spec(directory))
        worker.run_until_idle()
        return worker.read_table(job).nll.tolist(), worker.get_record(job).model_info.revision

    worker = SteppedWorker(store, directory)
    losses, revision = run_job(worker)
    negate_matrices(directory)
    assert run_job(worker) == (losses, revision)
    new_losses, new_revision = run_job(SteppedWorker(store, directory))
    assert new_losses != losses and new_revision != revision
