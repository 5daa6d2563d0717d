"""Input over a limit is refused in little memory, and a user's mistake is not a server error."""

import json
import resource
import sys

import httpx
import pytest

import stereotax as sx
from stereotax_schemas.limits import CELLS, LABEL_CHARACTERS, TEXT_CHARACTERS
from tests.server.harness import PROCESS_COMMANDS
from tests.server.specs import make_small_spec, make_steered_spec
from tests.server.test_large_files import MIB, read_memory

needs_prlimit = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")

NESTED_VECTORS = {"0": {"kind": "random"}} | {
    str(depth): {"kind": "random", "like": str(depth - 1)} for depth in range(1, 40)
}
LONG_DOCUMENT = "The cat sat. " * 300


def repeat_item(item, count):
    return "[" + ",".join([json.dumps(item)] * count) + "]"


def assert_refused_under_memory_cap(service, http, body, message, route="/jobs"):
    http.post("/jobs", json={})  # starts the server's thread
    server = service.find_child(PROCESS_COMMANDS["server"])
    _, hard_limit = limits = resource.prlimit(server, resource.RLIMIT_DATA)
    cap = read_memory(server, "VmData") + 300 * MIB
    resource.prlimit(server, resource.RLIMIT_DATA, (cap, hard_limit))
    try:
        response = http.post(route, content=body)
    finally:
        resource.prlimit(server, resource.RLIMIT_DATA, limits)
    assert (response.status_code, message in response.text) == (422, True), response.text


@needs_prlimit
@pytest.mark.parametrize(
    ("prompt", "prompt_count", "changes", "message"),
    [
        ({"text": "a"}, CELLS + 1, {}, "limit of 1,000,000 prompts"),
        ("Some words", 4 * CELLS, {}, "limit of 1,000,000 prompts"),
        ("a", CELLS, {"conditions": [{"name": "a"}, {"name": "b"}]}, "2,000,000 cells"),
        ("a", CELLS, {"measures": [{"kind": "generate", "samples": 2000}]}, "samples"),
        ({"token_ids": [300] * 1000}, 12_000, {}, "takes 1000 tokens"),
        ("a", CELLS, {"model": "misspelt"}, "is not served here"),
        ("a", CELLS, {"measures": [{"kind": "lens", "top_k": 13}]}, "50,000,000 rows"),
        ("a b c d", CELLS, {"measures": [{"kind": "lens", "positions": "all"}]}, "50,000,000 rows"),
        (
            "a",
            CELLS,
            {"measures": [{"kind": "capture", "reduce": "gram", "site": "neurons"}]},
            "captures would exceed",
        ),
        ("a", CELLS, {"measures": [{"kind": "generate", "max_new_tokens": 600}]}, "600 more"),
        ("a", CELLS, {"vectors": NESTED_VECTORS}, "nest more than 32"),
    ],
)
def test_a_huge_spec_is_refused_under_a_memory_cap(
    service, http, model, prompt, prompt_count, changes, message
):
    body = json.dumps(make_small_spec(model, prompts=None) | changes)
    body = body.replace("null", repeat_item(prompt, prompt_count))
    assert_refused_under_memory_cap(service, http, body, message)


@needs_prlimit
def test_one_huge_list_of_token_ids_is_refused_under_a_memory_cap(service, http, model):
    body = json.dumps(make_small_spec(model, {"token_ids": None}))
    body = body.replace("null", repeat_item(300, 12 * CELLS))
    assert_refused_under_memory_cap(service, http, body, "takes 12000000 tokens")


@needs_prlimit
@pytest.mark.parametrize(
    ("make_prompt", "message"),
    [
        (lambda: {"text": "a", "labels": {"source": "a" * LABEL_CHARACTERS}}, ".labels: together"),
        (lambda: {"text": "a", "id": "a" * (LABEL_CHARACTERS + 1)}, ".id: "),
        (lambda: "a" * (TEXT_CHARACTERS + 1), ".text: string should have at most"),
        (lambda: LONG_DOCUMENT, ": the prompt takes at least 899 tokens"),
        (lambda: {"messages": [{"role": "user", "content": LONG_DOCUMENT}]}, ": the prompt takes"),
    ],
)
def test_the_last_prompt_is_refused_under_a_memory_cap(service, http, model, make_prompt, message):
    body = json.dumps(make_small_spec(model, prompts=[*["a"] * (CELLS - 1), make_prompt()]))
    assert_refused_under_memory_cap(service, http, body, f"prompts[999999]{message}")


@needs_prlimit
def test_the_last_condition_is_refused_under_a_memory_cap(service, http, model):
    conditions = [{"name": "a"}] * (CELLS - 1) + [{"name": "a" * (LABEL_CHARACTERS + 1)}]
    body = json.dumps(make_small_spec(model, conditions=conditions))
    assert_refused_under_memory_cap(service, http, body, "conditions[999999].name: ")


@needs_prlimit
def test_a_lens_fit_of_too_many_texts_is_refused_under_a_memory_cap(service, http, model):
    body = f'{{"model": {json.dumps(model)}, "texts": {repeat_item("ab", 8 * CELLS)}}}'
    assert_refused_under_memory_cap(service, http, body, "1,000,000 texts", "/lenses")


def test_a_large_spec_at_the_limits_is_accepted(http, model):
    context = http.get("/models").json()[0]["context"]
    prompt = {"token_ids": [100] * context, "labels": {"a": "é" * (LABEL_CHARACTERS - 1)}}
    conditions = [{"name": "all", "prompts": None}, {"name": "one", "prompts": [0]}]
    body = json.dumps(
        make_small_spec(
            model, prompts=[*[prompt] * 10, " the" * (context - 1)], conditions=conditions
        ),
        indent=1,
    )
    assert len(body) > MIB
    assert http.post("/jobs", content=body).status_code == 202


def test_too_many_prompts_are_refused_in_process(local, model):
    with pytest.raises(sx.InvalidSpec, match="limit of 1,000,000 prompts"):
        local.run(make_small_spec(model, prompts=["a"] * (CELLS + 1)))


@pytest.mark.parametrize("is_chat", [False, True])
def test_an_over_long_document_is_refused_without_counting_all_its_tokens(local, model, is_chat):
    text = "The cat sat on the mat. " * 10_000
    prompt = {"messages": [{"role": "user", "content": text}]} if is_chat else text
    with pytest.raises(sx.InvalidSpec, match=r"prompts\[1\]: the prompt takes more than 512 tok"):
        local.run(make_small_spec(model, prompts=["Short", *[prompt] * 100]))


def test_long_labels_do_not_fail_a_job(lab, model):
    prompts = [
        {"token_ids": [5] * 30, "labels": {"source": f"{index:019000}"}} for index in range(100)
    ]
    result = lab.run(
        make_small_spec(model, prompts=prompts, measures=[sx.LensReadout(positions="all")])
    )
    table = result["lens"]
    assert len(table) * 19_000 > 2**31
    assert table["source"].iloc[-1] == f"{99:019000}"
    assert table.memory_usage(deep=False).sum() < 100 * MIB


def test_an_overflow_is_the_users_error(http, model):
    spec = make_steered_spec(model, {"kind": "random"}, strength=1e38)
    response = http.post("/run", json=spec)
    assert (response.status_code, response.json()["error"]["type"]) == (422, "JobFailed")
    assert "overflows" in response.text


def test_a_redirect_names_no_scheme_or_host(service, http):
    assert http.get("/jobs/?limit=1").headers["Location"] == "/v1/jobs?limit=1"
    assert httpx.get(f"{service.address.url}//example.org/", trust_env=False).status_code == 404
