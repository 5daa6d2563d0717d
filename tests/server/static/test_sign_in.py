from playwright.sync_api import expect

from stereotax_store.redis.users import UserRepository


def test_a_token_lasts_through_a_reload_and_signing_out_leaves_nothing(driver):
    page = driver.page
    page.goto(driver.url)
    expect(page.locator("#sign-in")).to_contain_text("~/.stereotax/service/token")
    for invalid_token, message in [
        ("wrong", "does not know that token"),
        ("“token”", "is not a token"),
    ]:
        driver.enter_token(invalid_token)
        expect(page.get_by_role("alert")).to_contain_text(message)
    driver.enter_token(f" {driver.token} ")
    driver.type_prompt("The cat")
    page.reload()
    driver.wait_until_idle()
    assert driver.get_tokens() == ["<bos>", "The", "␣cat"]
    driver.click_button("Sign out")
    expect(page.locator("#sign-in")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length + document.cookie") == "0"


def test_a_revoked_token_returns_to_sign_in(driver, service):
    page = driver.sign_in()
    UserRepository(service.store).revoke(driver.name)
    page.locator("#prompt").fill("The cat")
    expect(page.locator("#sign-in .error")).to_contain_text("revoked")
    expect(page.locator("#explore")).to_be_hidden()


def test_the_api_reference_needs_no_token_and_describes_routes_and_fields(driver):
    page = driver.page
    policy = page.goto(f"{driver.url}/docs").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    expect(page.locator("#Steer")).to_contain_text("zero changes nothing")
    submit = page.locator("section", has=page.get_by_text("POST /v1/jobs", exact=True))
    expect(submit).to_contain_text('"kind": "knockout"')
