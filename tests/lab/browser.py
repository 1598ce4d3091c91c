"""The system's Chromium, driven by Playwright."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


@contextlib.contextmanager
def chromium(script_errors=False):
    """Yields a page. Any script error, or request to another origin, fails the test.

    `script_errors` allows the first, in pages that are not ours.
    """
    program = shutil.which("chromium") or pytest.fail("install Debian's chromium package")
    expect.set_options(timeout=120_000)
    errors, origins = [], set()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program,
            chromium_sandbox=os.geteuid() != 0,  # it cannot be had as root
            args=["--disable-background-networking", "--no-proxy-server"],
        )
        page = browser.new_page(viewport={"width": 1200, "height": 900}, locale="en-GB")
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
        browser.close()
    assert script_errors or errors == []
    assert len(origins) == 1
