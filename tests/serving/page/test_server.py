"""The page's server: restarts, expiry, the login, and what Gradio's routes allow."""

import json
import os
import re
import socket
import sys
import time
from contextlib import ExitStack
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import pytest
from PIL import Image

from tests.browsing import PHONE, fits_the_width, opened
from tests.engine.launching import running
from tests.helpers import frame
from tests.serving.page.visiting import (
    answer_of,
    click,
    expect,
    expect_answers,
    expect_uploads,
    type_and_enter,
    upload,
)
from tests.serving.running import serving, tiny_inferencer, wait_until

pytestmark = pytest.mark.slow


def test_it_keeps_its_files_through_a_lost_connection_and_a_restart(browser, ask, files):
    first = answer_of(ask, files, 'Go?')
    second = answer_of(ask, files, 'Why?', history=[('Go?', first)])

    def ask_in_vain(question):
        type_and_enter(page, question)
        expect(page.get_by_text('Attempting reconnection')).to_be_visible()

    def ask_again(question):
        expect(page.get_by_text('Attempting reconnection')).to_be_hidden()
        expect_uploads(page, files)
        expect(page.get_by_label('Question', exact=True)).to_have_value(question)
        click(page, 'Ask')

    with ExitStack() as server:
        url = server.enter_context(serving(ask, ui=True))
        with opened(browser, url) as page:
            upload(page, files)
            expect_uploads(page, files)
            page.context.set_offline(True)
            ask_in_vain('Go?')
            page.context.set_offline(False)
            ask_again('Go?')
            expect_answers(page, [first])

            server.close()
            ask_in_vain('Why?')
            server.enter_context(serving(ask, ui=True, port=urlsplit(url).port))
            ask_again('Why?')
            expect_answers(page, [first, second])


SLOW_SERVER = """
import sys, time
from hopmm.serving import server
from tests.serving.running import tiny_inferencer

stall = lambda *_, **__: (print('answering', file=sys.stderr, flush=True), time.sleep(600))
server.HoPInferencer.explain = stall
server.HoPInferencer = lambda *_, **__: tiny_inferencer()
server._STOP_SECONDS = 1
server.serve('tiny', port=0, ui=True)
"""


def test_sigterm_in_mid_answer_gives_the_notice_and_then_recovers(browser, ask, files):
    expected = answer_of(ask, files[0], 'Go?')
    with running(sys.executable, '-c', SLOW_SERVER) as server:
        url = next(filter(None, (re.search(r'http://[\d.:]+', x) for x in server.stderr)))[0]
        with opened(browser, url) as page:
            upload(page, files[:1])
            type_and_enter(page, 'Go?')
            expect(page.locator('.reply')).to_have_text('Answering…')
            assert 'answering\n' in server.stderr
            server.terminate()
            expect(page.get_by_text('Attempting reconnection')).to_be_visible()
            expect(page.locator('.reply')).to_have_count(0)
            assert 'Traceback' not in server.communicate(timeout=60)[1]
            with serving(ask, ui=True, port=urlsplit(url).port):
                expect(page.get_by_text('Attempting reconnection')).to_be_hidden()
                click(page, 'Ask')
                expect_answers(page, [expected])


def test_an_expired_upload_is_asked_for_again(browser, ask, files, kept_files, monkeypatch, capfd):
    monkeypatch.setattr('hopmm.serving.page.store.SWEEP_SECONDS', 0.1)
    expected = answer_of(ask, files[:2], 'Go?')
    with serving(ask, ui=True) as url, opened(browser, url) as page:
        upload(page, files[:2])
        expect_uploads(page, files[:2])
        (old,) = (f for f in kept_files.glob('*/*') if f.read_bytes() == files[1].read_bytes())
        os.utime(old.parent, (time.time() - 3700,) * 2)
        wait_until(lambda: not old.exists())
        type_and_enter(page, 'Go?')
        message = 'The upload has expired; drop it in again (left.png)'
        expect(page.get_by_role('alert')).to_contain_text(message)
        upload(page, files[1:2])
        expect_uploads(page, files[:2])
        click(page, 'Ask')
        expect_answers(page, [expected])
    assert 'Traceback' not in capfd.readouterr().err


def test_the_key_alone_signs_in_and_is_asked_for_after_a_restart(browser, ask, files):
    def sign_in():
        page.locator('input[type=password]').fill('secret')
        page.get_by_role('button', name='Login').click()

    with ExitStack() as server:
        url = server.enter_context(serving(ask, api_key='secret', ui=True))
        with pytest.raises(HTTPError, match='401'):
            urlopen(f'{url}/ui/config')
        for route in ('upload?name=a.png', 'ask'):
            with pytest.raises(HTTPError, match='401'):
                urlopen(f'{url}/ui/page/{route}', b'{}')
        with opened(browser, url, PHONE) as page:
            page.get_by_role('button', name='Login').click()
            expect(page.get_by_text('Incorrect')).to_be_visible()
            assert fits_the_width(page)
            sign_in()
            upload(page, files)
            expect_uploads(page, files)

            server.close()
            server.enter_context(serving(ask, 'secret', ui=True, port=urlsplit(url).port))
            type_and_enter(page, 'Go?')
            sign_in()
            expect_uploads(page, files)


def test_a_program_asks_through_gradio_client(ask, files):
    from gradio_client import Client, handle_file

    expected = answer_of(ask, files[:2], 'Go?')
    with serving(ask, ui=True) as url:
        client = Client(f'{url}/ui/', analytics_enabled=False, verbose=False)
        uploads = list(map(handle_file, files[:2]))
        answer, pictures = client.predict(files=uploads, question='Go?', fields='')
        client.close()
    assert answer == expected and len(pictures) == 2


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
