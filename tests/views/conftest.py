import os
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.views.helpers import TIMEOUT_SECONDS, require_program

DESKTOP_VIEWPORT = {"width": 1300, "height": 900}


@pytest.fixture(scope="module")
def chromium():
    """Playwright runs an event loop in this thread, so it must stop before other modules' tests start theirs."""
    executable_path = require_program("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)


@pytest.fixture
def create_page(chromium):
    """Return a factory of pages. The test fails if one raises an exception or makes a network request."""
    pages = []
    faults = []

    def check_request(request):
        if not request.url.startswith(("file:", "data:", "blob:")):
            faults.append(request.url)

    def create(**options):
        page = chromium.new_page(**{"viewport": DESKTOP_VIEWPORT, **options})
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", check_request)
        pages.append(page)
        return page

    yield create
    for page in pages:
        page.close()
    assert not faults


@pytest.fixture
def save_screenshot():
    """Return a function that saves a page or an element as a PNG, if ``HEXP_SCREENSHOTS`` names a directory."""

    def save(target, name, **options):
        if directory := os.environ.get("HEXP_SCREENSHOTS"):
            target.screenshot(path=Path(directory, f"{name}.png"), **options)

    return save
