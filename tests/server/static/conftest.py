import shutil
from uuid import uuid4

import pytest
from playwright.sync_api import expect, sync_playwright

from stereotax_schemas.records.users import NewUser
from stereotax_store.redis.users import UserRepository
from tests.server.harness import TIMEOUT_SECONDS
from tests.server.static.page_driver import REMOTE_HOST, PageDriver

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="package")
def browser_context():
    path = next(filter(None, map(shutil.which, _BROWSERS)), None)
    if not path:
        pytest.skip("needs Chromium on PATH; scripts/install-chromium installs it")
    flags = ["--disable-gpu", "--disable-quic", "--disable-sync", "--no-proxy-server"]
    flags.append(f"--host-resolver-rules=MAP {REMOTE_HOST} 127.0.0.1")
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        context = browser.new_context()
        context.set_default_timeout(TIMEOUT_SECONDS * 1000)
        context.new_page()  # keeps the window open between tests, each of which has its own tab
        yield context
        browser.close()


@pytest.fixture
def add_user(service):
    """Adds a user, and returns their name and token."""

    def add(admin=False):
        name = uuid4().hex
        return name, UserRepository(service.store).add(NewUser(name=name, admin=admin))

    return add


@pytest.fixture
def driver(browser_context, service, add_user):
    """A new user, not yet signed in. The page must not throw, or request another origin."""
    name, token = add_user()
    with browser_context.new_page() as page, service.connect_lab(token) as lab:
        browser_context.set_offline(False)
        driver = PageDriver(page, service.address.url, name, token, lab)
        yield driver
        assert driver.errors == []
        origins = (f"{driver.url}/", f"blob:{driver.url}/")
        assert [url for url in driver.requested_urls if not url.startswith(origins)] == []
        assert [url for url in driver.requested_urls if token in url] == []
