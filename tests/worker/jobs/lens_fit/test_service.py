"""A fit of many slices in a real service, whose worker is killed during a slice."""

from collections import Counter

import numpy as np
import pytest
from transformers import AutoTokenizer

import stereotax as sx
from tests.server.fixtures import needs_redis  # noqa: F401
from tests.server.harness import MARKED_TOKEN, TIMEOUT_SECONDS, Service


@pytest.mark.usefixtures("needs_redis")
def test_a_fit_survives_a_worker_crash_and_equals_the_local_fit(tiny_model, tmp_path):
    model = tiny_model("llama")
    marked_text = AutoTokenizer.from_pretrained(model).decode([MARKED_TOKEN])
    texts = [f"The {animal} sat on the mat " * 8 for animal in ("cat", "dog", "spider")]
    fit = sx.LensFit(
        model=model, texts=[*texts[:2], marked_text + texts[0], texts[2]], skip_first=2
    )
    with Service(tmp_path, model, flops=2e7) as service, service.connect_lab() as lab:
        with service.inject_fault("hang") as wait_for_fault:
            job = lab.submit(fit)
            wait_for_fault()
            started_slices = [index for _, index in service.list_started_slices(job.id)]
            service.kill("worker")
        lens = lab.lens(job.wait(TIMEOUT_SECONDS))
        matrices = lens.matrices()
        attempt_counts = Counter(index for _, index in service.list_started_slices(job.id))

    assert 1 < len(started_slices) < len(attempt_counts)
    assert attempt_counts.pop(started_slices[-1]) == 2 and set(attempt_counts.values()) == {1}
    with sx.local("cpu") as local:
        expected = local.lens(local.run(fit, progress=False))
        for layer, matrix in expected.matrices().items():
            np.testing.assert_allclose(matrices[layer], matrix, atol=1e-4)
    assert lens.n_prompts == 4 and lens.agreement == pytest.approx(expected.agreement, abs=1e-5)
