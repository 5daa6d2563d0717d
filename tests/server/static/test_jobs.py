import pandas as pd
from playwright.sync_api import expect

from tests.server.harness import wait_until
from tests.server.specs import make_small_spec
from tests.server.static.page_driver import MARKUP


def test_a_result_is_shown_as_text_in_pages_and_downloads_whole(driver, model):
    labels = {MARKUP: f" {MARKUP}\n\u202e", "large": 2**53 + 1}
    measures = [{"kind": "lens", "top_k": 30}]
    result = driver.lab.run(
        make_small_spec(model, {"text": MARKUP, "labels": labels}, measures=measures)
    )
    page = driver.sign_in("jobs")
    page.get_by_role("link", name=result.id[:8]).click()
    tables = page.get_by_role("region", name="Tables")
    expect(tables).to_contain_text("1–100 of 120 rows")
    expect(tables.locator("th")).to_have_text(list(result["lens"].columns))
    cells = tables.locator("tbody tr").first.locator("td").all_text_contents()
    assert cells[2:4] == [f"␣{MARKUP}↵\\u{{202e}}", "9007199254740993"]
    driver.click_button("Next")
    last = [str(token) for token in result["lens"]["token_id"][100:]]
    column = list(result["lens"].columns).index("token_id") + 1
    expect(tables.locator(f"td:nth-child({column})")).to_have_text(last)
    with page.expect_download() as download:
        driver.click_button("Parquet")
    assert list(pd.read_parquet(download.value.path())["logprob"]) == list(
        result["lens"]["logprob"]
    )
    driver.click_button("prompts")
    expect(tables).to_contain_text(f"<bos>{MARKUP}")
    expect(page.locator("main :is(img, b)")).to_have_count(0)
    page.once("dialog", lambda dialog: dialog.accept())
    driver.click_button("Delete")
    expect(page.locator("#job-list")).to_contain_text("No jobs")


def test_the_queue_counts_others_jobs_and_only_an_admin_lists_and_cancels_them(
    driver, service, add_user, model
):
    page = driver.sign_in()
    name, token = add_user()
    with service.connect_lab(token) as other, service.pause_worker():
        other_job = other.submit(make_small_spec(model))
        driver.click_button("Copy as code")
        driver.click_button("Keep as a job")
        expect(page.locator("#jobs")).to_contain_text("position 2 in the queue")
        page.get_by_role("link", name="Jobs").click()
        expect(page.locator("#queue td:last-child")).to_have_text("2")
        expect(page.locator("#job-list tbody tr")).to_have_count(1)
        assert name not in page.content() and other_job.id[:8] not in page.content()
        driver.click_button("Cancel")
        expect(page.locator("#job-list .state")).to_have_text("cancelled")
        assert [job.state for job in driver.lab.jobs() + other.jobs()] == ["cancelled", "queued"]
        page.goto(f"{driver.url}/#jobs/{other_job.id}")
        expect(page.get_by_role("alert")).to_contain_text("you have no job")

        driver.click_button("Sign out")
        driver.enter_token(add_user(admin=True)[1])
        page.get_by_role("link", name="Jobs").click()
        driver.click_button("Everyone's unfinished")
        page.locator("tr", has_text=name).get_by_role("button", name="Cancel").click()
        wait_until(lambda: other_job.status().state == "cancelled")
