"""Drives the web page through Playwright, as one user."""

from playwright.sync_api import expect

REMOTE_HOST = "gpu-box.test"
"""The browser resolves this name to the tests' service, and treats it as a remote host."""
PROMPT = "The capital of Italy is"
MARKUP = "<img/src=x><b>bold</b>"


def mark_spaces(token):
    return token.replace(" ", "␣")


class PageDriver:
    def __init__(self, page, url, name, token, lab):
        self.page, self.url, self.name, self.token, self.lab = page, url, name, token, lab
        self.errors, self.requested_urls = [], []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", self._record_console_error)
        page.on("request", lambda request: self.requested_urls.append(request.url))

    def _record_console_error(self, message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            self.errors.append(message.text)

    def sign_in(self, view=""):
        self.page.goto(f"{self.url}/#{view}")
        self.enter_token(self.token)
        expect(self.page.locator("#user-name")).to_have_text(self.name)
        if not view:
            self.wait_until_idle()
        return self.page

    def enter_token(self, token):
        self.page.get_by_label("Token", exact=True).fill(token)
        self.page.keyboard.press("Enter")

    def wait_until_idle(self):
        self.page.wait_for_selector("#panes[aria-busy=false]")

    def click_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def type_prompt(self, prompt):
        self.page.locator("#prompt").fill(prompt)
        self.wait_until_idle()

    def pin_token(self, word):
        self.page.locator("#pin").fill(word)
        self.page.keyboard.press("Enter")
        expect(self.page.locator("#pin")).to_have_value("")
        self.wait_until_idle()

    def add_edit(self, kind, **fields):
        """Add an edit at the selection."""
        self.click_button(kind)
        self.fill_last_edit(**fields)

    def fill_last_edit(self, **fields):
        for name, text in fields.items():
            self.page.locator(f"#edits li:last-child [name={name}]").fill(text)
        self.wait_until_idle()

    def get_tokens(self):
        return self.page.locator(".clean thead .text").all_text_contents()

    def get_cells(self, pane):
        """Each cell's text, by layer and position."""
        cells = self.page.locator(f".{pane} .grid td").evaluate_all(
            "cells => cells.map(c => [+c.dataset.layer, +c.dataset.position, c.textContent])"
        )
        return {(layer, position): text for layer, position, text in cells}

    def get_next_logprobs(self, pane):
        titles = self.page.locator(f".{pane} .next td[title]").evaluate_all(
            "cells => cells.map(cell => cell.title)"
        )
        return [float(title.split()[-1]) for title in titles]

    def get_code(self, language):
        self.click_button("Copy as code")
        self.click_button(language)
        text = self.page.get_by_label("Code", exact=True).input_value()
        self.page.keyboard.press("Escape")
        return text
