"""The Prometheus metrics."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.server.harness import TIMEOUT_SECONDS
from tests.server.specs import make_small_spec


def scrape_metrics(service, http):
    """Each sample's value, by its name and label values."""
    response = http.get(f"{service.address.url}/metrics").raise_for_status()
    return {
        (sample.name.removeprefix("stereotax_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
    }


def test_metrics_need_a_token(service):
    assert httpx.get(f"{service.address.url}/metrics", trust_env=False).status_code == 401


def test_metrics_count_jobs_and_name_only_models(service, http, remote, model):
    remote.run(make_small_spec(model))
    with service.pause_worker():
        before = scrape_metrics(service, http)
        job = remote.submit(make_small_spec(model, prompts=["The cat", "The dog", "The spider"]))
        remote.submit(make_small_spec(model)).cancel()
        assert (
            scrape_metrics(service, http)["jobs_queued", model] == before["jobs_queued", model] + 1
        )
    job.wait(TIMEOUT_SECONDS)
    after = scrape_metrics(service, http)
    deltas = {key: after[key] - before[key] for key in after}
    assert deltas["jobs_total", model, "done"] == deltas["jobs_total", model, "cancelled"] == 1
    assert deltas["cells_total", model] == 3
    assert deltas["compute_seconds_total", model] > 0 < deltas["stored_bytes",]
    assert after["workers", model] >= 1
    assert {label for key in after for label in key[1:]} == {model, "done", "failed", "cancelled"}
