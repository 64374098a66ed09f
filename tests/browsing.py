"""Real browsers, for pages and servers that the tests make themselves."""

import os
import shutil
from contextlib import contextmanager

import pytest

OFFLINE = ['--disable-background-networking', '--disable-component-update', '--disable-quic']
DESKTOP, PHONE = {'width': 1500, 'height': 900}, {'width': 390, 'height': 800}


def program(*names):
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get('CI') else pytest.skip)(f'{names[0]} is not on the PATH')
    return path


def webdriver_for(browser, downloads):
    """Selenium, since Playwright drives only its own build of Firefox."""
    from selenium import webdriver

    if browser == 'firefox':
        kind, options = webdriver.Firefox, webdriver.FirefoxOptions()
        service = webdriver.FirefoxService(program('geckodriver'))
        options.binary_location = program('firefox-esr', 'firefox')
        options.set_preference('browser.download.folderList', 2)
        options.set_preference('browser.download.dir', str(downloads))
    else:
        kind, options = webdriver.Chrome, webdriver.ChromeOptions()
        service = webdriver.ChromeService(program('chromedriver'))
        options.binary_location = program('chromium', 'chromium-browser')
        options.add_experimental_option('prefs', {'download.default_directory': str(downloads)})
        options.arguments.extend([*OFFLINE, '--no-sandbox'])  # which refuses to run as root
    options.add_argument('--headless')
    options.enable_bidi = True
    return kind(options=options, service=service)


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    path = program('chromium', 'chromium-browser')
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
