"""In real Chromium, against servers that the tests start on loopback."""

import json
import os
import re
import socket
import sys
import threading
import time
from contextlib import ExitStack
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import pytest
from PIL import Image

from hopmm import HoPInferencer
from tests.browsing import PHONE, chromium, fits_the_width, opened
from tests.engine.launching import running
from tests.helpers import frame
from tests.serving.running import serving, tiny_inferencer, wait_until

pytestmark = pytest.mark.slow
MARKUP = '<img src=x> ${1+1} {{x}} **`a`**'
DROP = """async (zone, files) => {
    for (const [name, bytes] of files) {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        zone.dispatchEvent(new DragEvent('drop', {dataTransfer, bubbles: true}));
    }
}"""


def expect(locator):
    from playwright.sync_api import expect  # not in the pinned environment

    return expect(locator)


@pytest.fixture(scope='module')
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(autouse=True)
def kept_files(tmp_path, monkeypatch):
    monkeypatch.setenv('GRADIO_TEMP_DIR', str(tmp_path / 'gradio'))
    return tmp_path / 'gradio/hopmm'


@pytest.fixture
def ask(monkeypatch):
    """Its answers are token ids, so that they differ, and hold markup."""
    ask = tiny_inferencer(video=dict(num_frames=3), max_new_tokens=4)
    monkeypatch.setattr(ask.model.llm, 'detokenize', lambda ids: f'{MARKUP} {list(ids)}')
    return ask


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f'{name}.png' for name in ('front', 'left', 'back')]
    for seed, path in enumerate(paths):
        Image.fromarray(frame(seed).pixels).save(path)
    return paths


@pytest.fixture
def video(files, tmp_path):
    first, *rest = map(Image.open, files)
    first.save(tmp_path / 'clip.gif', save_all=True, append_images=rest, duration=500)
    return tmp_path / 'clip.gif'


def answer_of(ask, *arguments, **options):
    return ask(*arguments, **options)[0]['answer']


def upload(page, files):
    page.locator('input[type=file]').set_input_files(files)


def expect_uploads(page, files):
    names = [f'{number}. {file.name}' for number, file in enumerate(files, start=1)]
    expect(page.locator('#uploads [aria-busy=false] .name')).to_have_text(names)
    expect(page.locator('#uploads li')).to_have_count(len(files))


def type_and_enter(page, question):
    page.get_by_label('Question', exact=True).fill(question)
    page.get_by_label('Question', exact=True).press('Enter')


def expect_answers(page, answers):
    expect(page.locator('.answer')).to_have_text(answers)
    expect(page.locator('.reply.note')).to_have_count(0)


def click(page, name):
    page.get_by_role('button', name=name).click()


def gate(monkeypatch, method):
    """Holds the page's calls of `explain` or `first_frame` until the event is set."""
    from hopmm.serving.page.explainer import Explainer

    owner = HoPInferencer if method == 'explain' else Explainer
    is_open, call = threading.Event(), getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *a, **k: is_open.wait(90) and call(*a, **k))
    return is_open


def test_frames_or_a_video_give_the_answer_and_its_pictures(browser, ask, files, video):
    cases = [(files[:2], 2, 'Frame 2 of 2 left.png'), ([video], 3, 'Frame 3 of 3 clip.gif, 1.00 s')]
    expected = [answer_of(ask, clip, MARKUP) for clip, _, _ in cases]
    with serving(ask, ui=True) as url:
        for (clip, count, last), answer in zip(cases, expected, strict=True):
            with opened(browser, url, PHONE) as page:
                upload(page, clip)
                expect_uploads(page, clip)
                type_and_enter(page, MARKUP)
                expect_answers(page, [answer])
                expect(page.locator('.question')).to_have_text(MARKUP)
                expect(page.locator('.frames img')).to_have_count(count)
                expect(page.locator('summary').last).to_contain_text(last)
                boxes = [each.bounding_box() for each in page.locator('[open] figure img').all()]
                assert len(boxes) > 5 and len({box['x'] for box in boxes}) == 1
                assert boxes[0]['width'] > 320 and fits_the_width(page)
        assert json.load(urlopen(f'{url}/ui/config'))['analytics_enabled'] is False


def test_questions_queue_and_a_drop_leaves_their_answers_in_view(browser, ask, files, monkeypatch):
    first = answer_of(ask, files[0], 'Go?')
    second = answer_of(ask, files[0], 'Why?', history=[('Go?', first)])
    alone, histories = answer_of(ask, files[:2], 'Stop?'), []
    may_answer = gate(monkeypatch, 'explain')
    with serving(ask, ui=True) as url, opened(browser, url) as page:
        ask.model.register_forward_pre_hook(lambda _, args: histories.append(args[0][0].history))
        upload(page, files[:1])
        type_and_enter(page, 'Go?')
        type_and_enter(page, 'Why?')
        expect(page.locator('.reply')).to_have_text(['Answering…', 'Queued'])
        page.get_by_label('The camera of front.png').fill('Too late')
        upload(page, files[1:2])
        expect_uploads(page, files[:2])
        may_answer.set()
        expect(page.locator('#panels')).to_contain_text('Why?')
        expect_answers(page, [first, second])
        expect(page.locator('.frames img')).to_have_count(1)
        expect(page.get_by_role('log')).to_contain_text('The files have changed')
        assert histories[-1] == [('Go?', first)]
        page.get_by_label('The camera of front.png').clear()

        type_and_enter(page, 'Stop?')
        expect_answers(page, [alone])
        assert not histories[-1]
        click(page, 'New chat')
        expect(page.locator('.question, .answer, .panels')).to_have_count(0)
        expect_uploads(page, files[:2])

        may_answer.clear()
        type_and_enter(page, 'Never mind?')
        click(page, 'Start again')
        may_answer.set()
        expect(page.locator('#uploads li, .question')).to_have_count(0)
        upload(page, files[:1])
        type_and_enter(page, 'Go?')
        expect_answers(page, [first])


def test_abandoned_requests_leave_the_queue_and_do_not_run(browser, ask, files, monkeypatch):
    may_answer, asked = gate(monkeypatch, 'explain'), set()
    with serving(ask, ui=True) as url, opened(browser, url) as page:
        ask.model.register_forward_pre_hook(lambda _, args: asked.add(args[0][0].question))

        def wait_for_requests(count):
            wait_until(lambda: page.request.get(f'{url}/health').json()['requests'] == count)

        upload(page, files[:1])
        expect_uploads(page, files[:1])
        for question in ('Started?', 'Abandoned?'):
            type_and_enter(page, question)
            wait_for_requests(1)
            click(page, 'New chat')
            wait_for_requests(0)
        may_answer.set()
        type_and_enter(page, 'Go?')
        expect(page.locator('.answer')).to_have_count(1)
        assert 'Go?' in asked and 'Abandoned?' not in asked

        may_upload = gate(monkeypatch, 'first_frame')
        with page.expect_request('**/upload?*'):
            upload(page, files[1:2])
        with page.expect_event('requestfailed', lambda request: 'upload' in request.url):
            click(page, 'Start again')
        may_upload.set()


def test_fields_reach_the_hint_and_the_form_stays_in_view(browser):
    hint = dict(type='ColumnWords', template='At {speed:.0f} on {road}.')
    ask = tiny_inferencer(hints=dict(ego=hint), fusion=None, max_new_tokens=2)
    with serving(ask, ui=True) as url, opened(browser, url, dict(width=1366, height=768)) as page:
        click(page, 'Is there a car ahead?')
        expect(page.get_by_role('alert')).to_contain_text('the field speed=VALUE')
        page.get_by_label('Fields').fill(' road=a wet lane  speed=41.7')
        click(page, 'Ask')
        expect(page.locator('.words')).to_have_text('At 42 on a wet lane.')
        for shown in (page.locator('.answer'), page.get_by_label('Question', exact=True)):
            expect(shown).to_be_in_viewport(ratio=1)


def test_ask_waits_for_the_upload(browser, ask, files, video, monkeypatch):
    expected, may_upload = answer_of(ask, video, 'Go?'), gate(monkeypatch, 'first_frame')
    with serving(ask, ui=True) as url, opened(browser, url) as page:
        may_upload.set()
        click(page, 'Is there a car ahead?')
        expect(page.locator('.panels')).to_be_visible()
        may_upload.clear()
        upload(page, [video])
        type_and_enter(page, 'Go?')
        expect(page.locator('.reply').last).to_have_text('Waiting for the upload…')
        may_upload.set()
        expect_answers(page, [expected])

        # A file that is refused leaves the question unasked, not asked about the others.
        click(page, 'Start again')
        may_upload.clear()
        upload(page, [files[0], video])
        type_and_enter(page, 'Why?')
        may_upload.set()
        expect(page.get_by_role('alert')).to_contain_text('“Why?”: clip.gif was not added')
        expect(page.get_by_label('Question', exact=True)).to_have_value('Why?')
        expect_answers(page, [])


def test_a_drop_and_a_removal_both_hold_and_a_camera_stays_with_its_file(
    browser, ask, files, monkeypatch
):
    may_upload = gate(monkeypatch, 'first_frame')
    with serving(ask, ui=True) as url, opened(browser, url) as page:
        may_upload.set()
        upload(page, files[:1])
        page.get_by_label('The camera of front.png').fill('FRONT')
        expect_uploads(page, files[:1])
        may_upload.clear()
        upload(page, files[1:])
        page.get_by_label('Remove front.png').click()
        page.get_by_label('The camera of left.png').fill('LEFT')
        may_upload.set()
        expect_uploads(page, files[1:])
        upload(page, files[:1])
        type_and_enter(page, 'Go?')
        expect(page.get_by_role('alert')).to_contain_text('back.png has no camera')
        page.get_by_label('The camera of back.png').fill('BACK')
        click(page, 'Ask')
        captions = ['left.png, LEFT', 'back.png, BACK', 'front.png, FRONT']
        expect(page.locator('summary')).to_contain_text(captions)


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


def test_drops_replace_an_example_add_up_and_can_be_removed(browser, ask, files):
    expected = answer_of(ask, files[::2], 'Go?')
    with serving(ask, ui=True) as url, opened(browser, url) as page:
        page.get_by_role('button', name='Is there a car ahead?').click()
        expect(page.locator('.panels')).to_be_visible()
        page.locator('#drop-zone').evaluate(DROP, [[f.name, list(f.read_bytes())] for f in files])
        expect_uploads(page, files)
        page.get_by_label('Remove left.png').click()
        expect_uploads(page, files[::2])
        type_and_enter(page, 'Go?')
        expect_answers(page, [expected])

        page.get_by_label('Question', exact=True).press('Enter')
        expect(page.get_by_role('alert')).to_contain_text('type a question first')
        expect_answers(page, [expected])
        expect(page.locator('.panels')).to_have_count(2)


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


def test_an_error_is_in_sight_and_names_its_file(browser, ask, files, tmp_path):
    with serving(ask, ui=True, max_body_mb=1) as url, opened(browser, url, PHONE) as page:
        for name in ('notes.png', 'notes.mp4'):
            (tmp_path / name).write_text('no picture')
        upload(page, [tmp_path / 'notes.png', tmp_path / 'notes.mp4', files[0]])
        lines = page.get_by_role('alert').locator('p')
        expect(lines).to_contain_text(['read image notes.png: it', 'read video notes.mp4: it'])
        expect_uploads(page, files[:1])
        upload(page, files[:1] * 19)
        expect(lines).to_have_text(['Error: 20 frames, and the limit is 16; none was added'])
        expect(lines).to_be_in_viewport(ratio=1)
        (tmp_path / 'big.png').write_bytes(bytes(1_000_001))
        upload(page, [tmp_path / 'big.png'])
        expect(lines).to_have_text(['Error: big.png: it is over the limit of 1 MB'])
        expect_uploads(page, files[:1])


def test_an_examples_choices_have_bars_and_belong_to_its_question(browser, ask, kept_files):
    with serving(ask, ui=True) as url, opened(browser, url) as page:
        expect(page.get_by_text('A hint is extra input')).to_contain_text('affinity, semantic')
        click(page, 'Is there a car ahead?')
        type_and_enter(page, 'Why?')
        page.get_by_label('Choices').fill('A.; B.; C.')
        type_and_enter(page, 'Which?')
        type_and_enter(page, 'And then?')
        expect(page.locator('.answer')).to_have_count(4)
        bars, *later = (
            reply.locator('progress').evaluate_all('all => all.map(bar => bar.value)')
            for reply in page.locator('.reply').all()
        )
    assert list(map(len, later)) == [0, 3, 0]
    picture = Image.open(next(kept_files.glob('*/*')))
    (result,) = ask(picture, 'Is there a car ahead?', choices=['Yes.', 'No.'])
    assert bars == pytest.approx(list(result['probabilities'].values()), abs=1e-5)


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
