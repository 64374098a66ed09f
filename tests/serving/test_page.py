"""In real Chromium, against servers that the tests start on loopback."""

import json
import os
import re
import shutil
import socket
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from PIL import Image

from tests.helpers import frame
from tests.serving.running import serving, tiny_inferencer

pytestmark = pytest.mark.slow
OFFLINE = ['--disable-background-networking', '--disable-component-update', '--disable-quic']


@pytest.fixture(scope='module')
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which('chromium') or shutil.which('chromium-browser')):
        (pytest.fail if os.environ.get('CI') else pytest.skip)('Chromium is not on the PATH')
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


def open_page(browser, url, outside):
    page = browser.new_page(viewport={'width': 1500, 'height': 900})
    page.set_default_timeout(90_000)
    page.route(
        lambda target: not target.startswith(url),
        lambda route: (outside.append(route.request.url), route.abort()),
    )
    page.goto(url)
    return page


def ask_on(page, files, question):
    from playwright.sync_api import expect

    page.locator('input[type=file]').first.set_input_files(files)
    expect(page.get_by_role('row')).to_have_count(len(files), timeout=90_000)
    page.get_by_label('Question').fill(question)
    page.get_by_role('button', name='Ask').click()
    expect(page.get_by_label('Answer')).to_have_value(re.compile('.'), timeout=90_000)
    return page.get_by_label('Answer').input_value()


def pictures_on(page, count):
    loaded = '[...document.images].filter(i => i.naturalWidth > 1000).map(i => i.src)'
    show_all = "[...document.images].forEach(i => i.loading = 'eager')"
    page.wait_for_function(f'({show_all}, new Set({loaded}).size == {count})')
    return page.evaluate(loaded)


def test_frames_or_a_video_give_the_answer_and_its_pictures_offline(browser, tmp_path, monkeypatch):
    ask, outside = tiny_inferencer(video=dict(num_frames=3)), []
    monkeypatch.setattr(ask.model.llm, 'detokenize', lambda ids: f'<img src=x> {list(ids)}')
    images = [Image.fromarray(frame(seed).pixels) for seed in range(3)]
    files = [tmp_path / f'{number}.png' for number in range(2)]
    for image, file in zip(images, files, strict=False):
        image.save(file)
    images[0].save(tmp_path / 'clip.gif', save_all=True, append_images=images[1:], duration=500)
    (tmp_path / 'notes.png').write_text('no image')
    clips = {2: files, 3: [tmp_path / 'clip.gif']}
    expected = {count: ask(clip, 'Go?', 6)[0]['answer'] for count, clip in clips.items()}

    with serving(ask, ui=True) as url:
        for count, clip in clips.items():
            page = open_page(browser, url, outside)
            assert ask_on(page, clip, 'Go?') == expected[count] and pictures_on(page, count)
            page.close()
        page = open_page(browser, url, outside)
        assert 'cannot read image 1' in ask_on(page, [tmp_path / 'notes.png'], 'Go?')
        page.close()
        assert json.load(urlopen(f'{url}/ui/config'))['analytics_enabled'] is False
    assert not outside


def test_the_key_is_the_pages_password(browser):
    with serving(tiny_inferencer(), api_key='secret', ui=True) as url:
        with pytest.raises(HTTPError, match='401'):
            urlopen(f'{url}/ui/config')
        page = open_page(browser, url, [])
        page.locator('input[type=text]').fill('anyone')
        page.locator('input[type=password]').fill('secret')
        page.get_by_role('button', name='Login').click()
        assert page.get_by_label('Question').input_value() == ''
        page.close()


def test_the_page_opens_no_path_or_url_for_a_client(tmp_path, monkeypatch):
    fetched = []
    monkeypatch.setattr(
        'gradio.processing_utils.async_ssrf_protected_download', lambda *a, **_: fetched.append(a)
    )
    Image.fromarray(frame(0).pixels).save(private := tmp_path / 'private.png')
    with serving(tiny_inferencer(), ui=True) as url, socket.create_server(('127.0.0.1', 0)) as bait:
        own = f'http://127.0.0.1:{bait.getsockname()[1]}/a.png'
        for session, path in enumerate([str(private), own]):
            file = {'path': path, 'meta': {'_type': 'gradio.FileData'}}
            call = {'data': [[file], 'Go?', ''], 'fn_index': 0, 'session_hash': str(session)}
            headers = {'Content-Type': 'application/json'}
            urlopen(Request(f'{url}/ui/gradio_api/queue/join', json.dumps(call).encode(), headers))
            events = urlopen(f'{url}/ui/gradio_api/queue/data?session_hash={session}').read()
            assert b'"success":false' in events
        for route in (f'file={private}', f'file={own}', f'proxy={own}'):
            with pytest.raises(HTTPError, match=r'40[34]'):
                urlopen(f'{url}/ui/gradio_api/{route}')
    assert not fetched
