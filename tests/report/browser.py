"""Headless Chromium, with the network cut off."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs the system's Chromium; install it with `apt install chromium`")
    sync_api = pytest.importorskip("playwright.sync_api")
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        yield browser
        browser.close()


@contextmanager
def viewer(browser):
    """Gives a function that shows HTML in a new page. Any request or script error fails the test."""
    faults = []
    page = browser.new_page(offline=True)
    page.on("request", lambda request: faults.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))

    def show(html, scheme="light", width=1100):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        page.goto("about:blank")
        page.set_content(html)
        return page

    yield show
    page.close()
    assert not faults
