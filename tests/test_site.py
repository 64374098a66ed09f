"""The site that `make docs` has built, in real Chromium."""

import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.browsing import chromium, opened
from tests.helpers import ROOT

pytestmark = pytest.mark.slow
SITE = ROOT / 'build/site'
LAPTOP = {'width': 1280, 'height': 800}
FAULTS = """() => {
    const wide = [...document.querySelectorAll('article pre > code')]
        .filter(code => code.scrollWidth > code.clientWidth + 1).map(code => code.textContent);
    const broken = [];
    for (const code of document.querySelectorAll('td code')) {
        for (const text of [...code.childNodes].filter(node => node instanceof Text)) {
            for (const word of text.data.matchAll(/\\w+/g)) {
                const range = new Range();
                range.setStart(text, word.index);
                range.setEnd(text, word.index + word[0].length);
                if (range.getClientRects().length > 1) broken.push(word[0]);
            }
        }
    }
    return [...wide, ...broken];
}"""


@pytest.fixture(scope='module')
def site():
    if not SITE.is_dir():
        (pytest.fail if os.environ.get('CI') else pytest.skip)('`make docs` has not built the site')
    handler = partial(SimpleHTTPRequestHandler, directory=SITE)
    with ThreadingHTTPServer(('127.0.0.1', 0), handler) as server, chromium() as browser:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with opened(browser, f'http://127.0.0.1:{server.server_port}/', LAPTOP) as page:
            yield page, page.url
        server.shutdown()


@pytest.mark.parametrize(('query', 'found'), [('--choices', 'labelling'), ('finetune', 'finetune')])
def test_the_search_finds_a_flag_and_another_spelling(site, query, found):
    page, url = site
    page.goto(url)
    page.get_by_role('textbox', name='Search').press_sequentially(query)
    page.wait_for_timeout(500)  # so that the results are not those of its first letters
    page.locator(f'.md-search-result a[href*="docs/{found}.html"]').first.wait_for(state='attached')


def test_code_fits_the_column_and_no_table_breaks_a_name(site):
    page, url = site
    names = [path.name for path in SITE.glob('docs/*.html')]
    assert 'components.html' in names
    for name in names:
        page.goto(f'{url}docs/{name}')
        assert page.evaluate(FAULTS) == [], name
