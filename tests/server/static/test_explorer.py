"""What the explorer shows is what the same experiment gives in Python."""

import json
import math

import pytest
from playwright.sync_api import expect

import stereotax as sx
from stereotax.cli.main import main
from stereotax_store.redis.workers import WorkerRegistry
from tests.server.harness import wait_until
from tests.server.static.page_driver import MARKUP, PROMPT, REMOTE_HOST, mark_spaces
from tests.tiny import CONTEXT


def run_lens_readout(lab, model, prompt=PROMPT, edits=(), **fields):
    conditions = [sx.Condition(name="only", edits=list(edits))]
    measures = [sx.LensReadout(positions="all", **fields)]
    spec = sx.Experiment(model=model, prompts=[prompt], conditions=conditions, measures=measures)
    return lab.run(spec)["lens"].set_index(["layer", "position"])


def get_tracked_ranks(table):
    return table.query("tracked")["rank"].astype(str).to_dict()


def test_the_grid_its_tooltips_and_pinned_ranks_match_python_under_either_lens(driver, model):
    lab = driver.lab
    lens = lab.fit_lens(model, [PROMPT * 3], layers=[1], skip_first=1, progress=False)
    page, table = driver.sign_in(), run_lens_readout(lab, model, top_k=8)
    assert driver.get_tokens() == ["<bos>", "The", "␣capital", "␣of", "␣Italy", "␣is"]
    words = table.query("rank == 1 and token.str.fullmatch(' ?[a-zA-Z]+')")["token"].map(
        mark_spaces
    )
    assert len(words) > 5 and words.to_dict().items() <= driver.get_cells("clean").items()

    def assert_tooltip_shows(layer, position):
        expect(page.locator("#tooltip p")).to_contain_text(f"Layer {layer}, position {position}")
        logprobs = table.query("layer == @layer and position == @position")["logprob"]
        percentages = [f"{math.exp(logprob):.1%}" for logprob in logprobs]
        expect(page.locator("#tooltip td:last-child")).to_have_text(percentages)

    page.hover("#clean-1-4")
    assert_tooltip_shows(1, 4)
    page.mouse.move(0, 0)
    page.locator("#export").press("Tab")
    for key in ["Tab"] * 5 + ["ArrowDown", "ArrowLeft"]:  # past the five next tokens
        page.keyboard.press(key)
    assert_tooltip_shows(2, 4)
    for key in ["Shift+ArrowDown", "Shift+ArrowLeft"]:
        page.keyboard.press(key)
    expect(page.locator("#actions .selection")).to_have_text("Layers 1-2 at ␣of Italy")

    driver.pin_token("Rome")
    assert driver.get_cells("clean") == get_tracked_ranks(
        run_lens_readout(lab, model, tokens=["Rome"])
    )
    page.locator("#lens").select_option(lens.artifact)
    driver.wait_until_idle()
    through_lens = run_lens_readout(lab, model, tokens=["Rome"], lens=lens, layers=[1, 3])
    assert driver.get_cells("clean") == get_tracked_ranks(through_lens)
    expect(page.locator(".ranks circle")).to_have_count(2)


def test_clicked_edits_and_their_code_give_the_numbers_on_the_page(
    driver, model, monkeypatch, tmp_path
):
    page = driver.sign_in()
    driver.pin_token("Rome")
    page.click("#clean-0-4")
    driver.add_edit("Patch", donor='The "capital" \\ of\nJapan is', **{"from": "2"})
    page.click("#clean-1")
    driver.add_edit("Steer", token="Tokyo", strength="0.5")
    page.drag_and_drop("#clean-2-3", "#clean-1-5")
    driver.add_edit("Swap", source='"The"', target="#40")
    page.click("#clean-2")
    driver.add_edit("Lesion", heads="0, 2", neurons="5-6")
    page.locator("[name=fill]").select_option("zero")
    page.click("#clean-at-1")
    page.click("#clean-at-2", modifiers=["Shift"])
    driver.add_edit("Knockout", layers="all")

    donor = sx.Activation(prompts=[sx.Prompt(text='The "capital" \\ of\nJapan is')], position=2)
    the, other = sx.TokenDirection(token=sx.Exact(exact="The")), sx.TokenDirection(token=40)
    edits = [
        sx.ComposedPatch(layers=0, positions=4, vector=donor),
        sx.Steer(layers=1, vector=sx.TokenDirection(token="Tokyo"), strength=0.5, scale="relative"),
        sx.Swap(layers=[1, 2], positions=[3, 4, 5], source=the, target=other),
        sx.LesionSet(heads=[(2, 0), (2, 2)], neurons=[(2, 5), (2, 6)], fill="zero"),
        sx.KnockoutWindow(layers="all", keys=[1, 2]),
    ]
    clean, edited = (driver.get_cells(pane) for pane in ("clean", "edited"))
    assert clean == get_tracked_ranks(run_lens_readout(driver.lab, model, tokens=["Rome"]))
    assert edited == get_tracked_ranks(
        run_lens_readout(driver.lab, model, edits=edits, tokens=["Rome"])
    )
    changed = sum(clean[cell] != edited[cell] for cell in clean)
    assert page.locator(".edited td.changed").count() == changed > 0

    monkeypatch.setenv("STEREOTAX_TOKEN", driver.token)
    namespace, spec = {}, tmp_path / "spec.json"
    exec(driver.get_code("Python"), namespace)
    namespace["lab"].close()
    spec.write_text(driver.get_code("JSON"))
    output_options = ["--out", str(tmp_path / "out"), "--format", "json"]
    assert main(["run", str(spec), "--url", driver.url, *output_options]) == 0
    from_json = json.loads((tmp_path / "out" / "tables" / "next.json").read_text())
    page_logprobs = driver.get_next_logprobs("clean") + driver.get_next_logprobs("edited")
    assert page_logprobs == pytest.approx(list(namespace["result"]["next"]["logprob"]), abs=1e-5)
    assert page_logprobs == pytest.approx([row["logprob"] for row in from_json], abs=1e-5)

    for kind in ["Knockout 5", "Patch 1", "Swap 2", "Lesion 2"]:
        driver.click_button(f"Remove {kind}")
    driver.wait_until_idle()
    assert driver.get_cells("edited") == get_tracked_ranks(
        run_lens_readout(driver.lab, model, edits=edits[1:2], tokens=["Rome"])
    )


def test_invalid_input_shows_an_error_and_no_stale_results(driver):
    page = driver.sign_in()
    edited = page.get_by_role("region", name="Edited")
    page.click("#clean-1-4")
    driver.add_edit("Steer")
    expect(edited).to_have_text("Steer 1: fill in “Towards”.")
    for fields, message in [
        ({"token": MARKUP}, f"Steer 1, vector.token: '{MARKUP}' is"),
        ({"token": "Rome", "strength": "1,5"}, 'Strength: "1,5" is not a number'),
        ({"strength": "1", "layers": "2-99999999999"}, "use 0 to 3"),
    ]:
        driver.fill_last_edit(**fields)
        expect(edited).to_contain_text(message)
        expect(page.locator(".grid")).to_have_count(1)
        expect(page.locator("#export")).to_be_disabled()
    page.locator("#pin").fill("giraffe")
    page.keyboard.press("Enter")
    expect(page.locator("#pin-form .error")).to_contain_text("give a word of one token")
    for prompt, message in [("7" * CONTEXT, "context of 256"), ("7" * 20_001, "20,000 characters")]:
        driver.type_prompt(prompt)
        expect(page.locator("#panes")).to_contain_text(message)
        expect(page.locator(".grid")).to_have_count(0)
    assert (driver.lab.jobs(), page.locator("main :is(img, b)").count()) == ([], 0)


def test_a_long_chat_is_paginated_and_its_markup_is_escaped(driver, model):
    page, text = driver.sign_in(), "<b><img>\t\u202e cat\n"
    page.get_by_label("As a chat message").check()
    driver.type_prompt(text)
    prompt = sx.Prompt(messages=[sx.Message(role="user", content=text)])
    tokens = driver.lab.tokenize(model, [prompt])["tokens"][0]
    assert 24 < len(tokens) < 48
    expected = [mark_spaces(token).replace("\n", "↵").replace("\t", "⇥") for token in tokens]
    assert driver.get_tokens() == expected[-24:]
    driver.click_button("Earlier")
    driver.wait_until_idle()
    assert driver.get_tokens() == expected[:24] and "<|im_start|>" in expected[:24]
    page.get_by_title("Position 0", exact=True).click()
    page.click("#clean-at-23", modifiers=["Shift"])
    expect(page.locator("#actions .selection")).to_contain_text("user↵<b><img>")
    page.locator(".chips > span").last.click()
    driver.wait_until_idle()
    assert driver.get_tokens() == expected[-24:]
    expect(page.locator("#actions .selection")).to_have_text("↵")
    expect(page.locator("main :is(img, b)")).to_have_count(0)


def test_a_new_prompt_aborts_the_previous_run_and_nothing_is_stored(driver, service):
    page = driver.sign_in()
    with service.pause_worker():
        page.locator("#lens").dispatch_event("change")
        (stale_job,) = wait_until(driver.lab.jobs)
        page.locator("#prompt").fill("The cat")
        wait_until(lambda: stale_job.id not in [job.id for job in driver.lab.jobs()])
    driver.wait_until_idle()
    assert driver.get_tokens() == ["<bos>", "The", "␣cat"]
    with service.create_http_client(driver.token) as http:
        assert (http.get("/jobs").json(), http.get("/me").json()["stored_bytes"]) == ([], 0)


def test_only_language_models_are_offered_and_a_lost_connection_can_be_retried(
    driver, service, model
):
    registry, redis = WorkerRegistry(service.store), service.store.redis
    registry.send_heartbeat(
        registry.get_model_info(model).model_copy(update={"name": "/a", "kind": "encoder"})
    )
    try:
        page = driver.sign_in()
        expect(page.locator("#model option")).to_have_text([model])
    finally:
        redis.zrem("sx:models", *(e for e in redis.zrange("sx:models", 0, -1) if b'"/a"' in e))
    page.context.set_offline(True)
    driver.type_prompt("The cat")
    expect(page.locator("#panes")).to_contain_text("The service does not respond")
    page.context.set_offline(False)
    driver.click_button("Try again")
    expect(page.locator(".chips > span")).to_have_text(["<bos>", "The", "␣cat"])


def test_code_is_copied_on_a_remote_host_which_has_no_clipboard_api(driver):
    driver.url = driver.url.replace("127.0.0.1", REMOTE_HOST)
    page = driver.sign_in()
    assert page.evaluate("navigator.clipboard") is None
    driver.click_button("Copy as code")
    driver.click_button("Copy")
    page.keyboard.press("Escape")
    page.locator("#prompt").press("ControlOrMeta+a")
    page.keyboard.press("ControlOrMeta+v")
    pasted = page.locator("#prompt").input_value()
    assert f'sx.connect("{driver.url}")' in pasted and driver.token not in pasted
