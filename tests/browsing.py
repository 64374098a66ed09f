"""Real Chromium, for pages and servers that the tests make themselves."""

import os
import shutil
from contextlib import contextmanager

import pytest

OFFLINE = ['--disable-background-networking', '--disable-component-update', '--disable-quic']
DESKTOP, PHONE = {'width': 1500, 'height': 900}, {'width': 390, 'height': 800}


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    if not (path := shutil.which('chromium') or shutil.which('chromium-browser')):
        (pytest.fail if os.environ.get('CI') else pytest.skip)('Chromium is not on the PATH')
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@contextmanager
def opened(browser, url, viewport=DESKTOP):
    """Fails if the page asks for anything outside `url`."""
    outside = []
    page = browser.new_page(viewport=viewport)
    page.set_default_timeout(90_000)
    page.route(
        lambda target: not target.startswith(url),
        lambda route: (outside.append(route.request.url), route.abort()),
    )
    page.goto(url)
    try:
        yield page
    finally:
        page.close()
    assert not outside


def fits_the_width(page):
    return page.evaluate('document.documentElement.scrollWidth <= innerWidth')
