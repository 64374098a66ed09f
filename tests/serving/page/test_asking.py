"""Files, questions and answers, against servers that the tests start on loopback."""

import json
import threading
from urllib.request import urlopen

import pytest
from PIL import Image

from hopmm import HoPInferencer
from tests.browsing import PHONE, fits_the_width, opened
from tests.serving.page.visiting import (
    MARKUP,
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
DROP = """async (zone, files) => {
    for (const [name, bytes] of files) {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        zone.dispatchEvent(new DragEvent('drop', {dataTransfer, bubbles: true}));
    }
}"""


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
