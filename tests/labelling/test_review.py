"""The review page, opened from its file in Chromium and Firefox."""

import json
import re
from pathlib import Path

import pytest

from hopmm.apis.search import search
from hopmm.readers import read_records
from tests.browsing import webdriver_for
from tests.helpers import write_rows
from tests.labelling.running import output_rows
from tests.layouts import write_picture, write_video
from tests.serving.running import wait_until

LONG = f'{"a_long_name" * 15} #1?.webm'
MARKUP = '</script><img src=x onerror="document.title=1">?'


@pytest.fixture
def report(tmp_path):
    """Its queue starts with: LONG from 4 s, then old.avi, then c.png."""
    write_video(tmp_path / LONG, frames=120, codec='libvpx')
    write_video(tmp_path / 'old.avi', frames=40, codec='mpeg4')
    write_picture(tmp_path / 'c.png')
    rows = output_rows([0.9, 0.51, 0.2], LONG) + output_rows([0.52], 'old.avi', MARKUP)
    rows[0]['checked'] = 'x'
    rows += [
        dict(id='free', file='c.png', question='What?', answer='A bus.', model_answer='A bus.')
        | dict(confidence=0.53, checked='', number=2**60 + 1)
    ]
    search(write_rows(tmp_path / 'l.jsonl', rows), report=tmp_path / 'pages/r.html')
    return tmp_path / 'pages/r.html'


def test_the_page_is_one_file_whose_data_stays_data(report):
    page = report.read_text()
    assert 'has 4 windows, and leaves out 0, as well as 1 that' in page
    assert MARKUP not in page and "default-src 'none'" in page and '://' not in page
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    assert [len(clip['stills']) for clip in data['clips']] == [4, 4, 1, 4]


class Page:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def find(self, selector):
        return self.driver.find_element('css selector', selector)

    def press(self, *keys):
        from selenium.webdriver import ActionChains

        ActionChains(self.driver).send_keys(*keys).perform()

    def shows(self, selector, text):
        wait_until(lambda: text in self.find(selector).text)

    def video_time(self):
        return self.run("return document.querySelector('video')?.currentTime")

    def fits(self, width):
        size = dict(width=width, height=800)
        self.driver.browsing_context.set_viewport(self.driver.current_window_handle, size)
        wait_until(lambda: self.run('return innerWidth') == width)
        return self.run('return document.documentElement.scrollWidth <= innerWidth')


@pytest.mark.slow
@pytest.mark.parametrize('browser', ['chromium', 'firefox'])
def test_a_person_reviews_with_keys_and_saves_a_training_table(report, tmp_path_factory, browser):
    from selenium.webdriver import Keys
    from selenium.webdriver.support.select import Select

    downloads = tmp_path_factory.mktemp('downloads')
    with webdriver_for(browser, downloads) as driver:
        driver.get(report.as_uri())
        page = Page(driver)
        page.shows('#place', '0:04 to 0:08')
        assert page.fits(390) and page.fits(1400)
        wait_until(lambda: 6 < (page.video_time() or 0) < 8.2)
        wait_until(lambda: 4 <= page.video_time() < 6)  # it has looped
        assert page.run('return [clock(1155), clock(3725.5)]') == ['19:15', '1:02:05.5']

        keys = "return [['0', '1'], ['1', '10'], ['Go', 'Gap']].map(c => keysOf(c).join(''))"
        assert page.run(keys) == ['01', 'AB', '12']
        page.press('n')
        page.shows('#question', MARKUP)
        page.shows('#remark', 'cannot play this video, so these are stills')
        still = "return document.querySelector('#stage img').title"
        first = page.run(still)
        wait_until(lambda: page.run(still) != first)
        page.press('n', 'z', 'y')
        page.shows('#question', 'What?')
        page.find('#free input').send_keys(Keys.BACKSPACE, ' and a "van".', Keys.ENTER)
        page.shows('#count', '3 of 4')

        driver.refresh()
        page.shows('#place', '0:08 to 0:12')
        page.press('y', 'z')
        Select(page.find('#filter')).select_by_visible_text('Go?')
        page.shows('#count', '1 of 2')
        page.shows('#tally', 'Yes. 1 · No. 1')
        page.find('.lane button').click()
        page.shows('#place', '0:00 to 0:08')
        page.press('n')  # an event takes no answer
        page.find('#save').click()
        saved = downloads / 'l-checked.jsonl'
        wait_until(lambda: saved.exists() and saved.stat().st_size)
        assert driver.title != '1'

        table = report.parents[1] / 'l.jsonl'
        rows = table.read_bytes()
        search(write_rows(table, output_rows([0.5], LONG, 'Another job?')), report=report)
        driver.refresh()
        page.shows('#save', '(0)')
        table.write_bytes(rows)

    records = read_records(saved)
    assert [(Path(r.footage.files[0]).name, r.footage.start, *r.references) for r in records] == [
        (LONG, 0, 'Yes.'),
        (LONG, 4, 'No.'),
        ('old.avi', 0, 'Yes.'),
        ('c.png', None, 'A bus and a "van".'),
    ]
    assert records[-1].fields['number'] == 2**60 + 1
    events = search(report.parents[1] / 'l.jsonl', corrections=saved)
    assert [(each.start, each.end) for each in events if each.question == 'Go?'] == [(0, 4)]
