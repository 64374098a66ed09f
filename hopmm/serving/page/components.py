"""The page's components, and what happens when a visitor uses them."""

import base64
import io
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr
import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from PIL import Image

from hopmm.analysis.explanation import Explanation
from hopmm.datasets.toy import Scene, draw_scene
from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.serving.batching import as_api_error
from hopmm.serving.page.explainer import Explainer
from hopmm.serving.page.state import (
    KEEP_SECONDS,
    SWEEP_SECONDS,
    Conversation,
    Thumbnail,
    Upload,
    UploadList,
    UploadStore,
)
from hopmm.structures import Frame
from hopmm.visualization.panels import draw_explanation, draw_panel, panels_of

_Updates = dict[Any, Any]
"""New values, by component."""
_ON_BUTTON_CLICK = """element.addEventListener('click', ({target}) => {
    const button = target.closest('button');
    if (button && !document.getElementById('ask').disabled) trigger('click', {value: button.value});
})"""
_SCROLL_TO_LATEST = """watch('value', () => {
    const latest = element.querySelector('.mistake, .reply:last-child');
    latest?.scrollIntoView({block: 'nearest'});
})"""
# Gradio reloads the page when its connection returns, so the tab's own storage keeps the visit.
_SAVE = '(...visit) => sessionStorage.setItem("hopmm", JSON.stringify(visit))'
_ON_LOAD = Path(__file__).with_name('page.js').read_text('utf-8')
_CLEAR_IF_ANSWERED = '(typed, chat) => typed.trim() == chat.turns.at(-1)?.question ? "" : typed'
_environment = Environment(loader=PackageLoader('hopmm.serving.page', '.'), autoescape=True)


class _Example(NamedTuple):
    png: bytes
    thumbnail: Thumbnail
    question: str
    choices: str


def build_page(explainer: Explainer, store: UploadStore, name: str) -> gr.Blocks:
    with gr.Blocks(
        title='hopmm',
        analytics_enabled=False,
        fill_width=True,
        delete_cache=(SWEEP_SECONDS, KEEP_SECONDS),
    ) as blocks:
        _add_answer_endpoint(explainer)
        _Page(explainer, store, name).listen(blocks)
    return blocks


class _Page:
    """One object serves all visitors. Each handler gets a visit's state from its browser."""

    def __init__(self, explainer: Explainer, store: UploadStore, name: str) -> None:
        self.explainer, self.store, self.examples = explainer, store, _toy_examples()
        reads_fields = any('fields' in hint.reads for hint in explainer.model.hints.values())
        self.clip = gr.JSON(UploadList().model_dump(), visible=False)
        self.chat = gr.JSON(Conversation().model_dump(), visible=False)
        _view(_render('heading', name))
        with gr.Row():
            with gr.Column(scale=1, min_width=340):
                self.drop_zone = gr.File(
                    label='Frames, in order, or one video',
                    file_count='multiple',
                    height=150,
                    elem_id='drop-zone',
                )
                self.example_list = _view(_render('examples', self.examples), _ON_BUTTON_CLICK)
                self.upload_list = _view('', _ON_BUTTON_CLICK)
                self.chat_view = _view('', _SCROLL_TO_LATEST)
                self.error_view = _view('', _SCROLL_TO_LATEST)
                self.question = _box('Question')
                self.choices = _box('Choices', 'Optional, as in: Yes.; No.')
                self.fields = _box('Fields', 'COLUMN=VALUE ...', visible=reads_fields)
                with gr.Row():
                    self.ask_button = gr.Button('Ask', variant='primary', elem_id='ask')
                    self.new_button = gr.Button('New chat')
                with gr.Accordion("Each file's camera and time", open=False):
                    self.cameras = _box('Cameras', 'CAM_FRONT; CAM_BACK')
                    self.times = _box('Times', 'In seconds, as in: 0; 0.5')
            with gr.Column(scale=2, min_width=340):
                self.panel_view = _view(_render('no_panels'))

    def listen(self, blocks: gr.Blocks) -> None:
        boxes = [self.question, self.fields, self.choices, self.cameras, self.times]
        visit = [self.clip, self.chat, *boxes]
        views = [self.upload_list, self.chat_view, self.error_view, self.panel_view]
        outputs = [*visit, *views, self.example_list, self.drop_zone]
        outputs += [self.ask_button, self.new_button]
        # The model's own queue bounds the requests, so that one visitor never blocks the page.
        options: Any = dict(outputs=outputs, concurrency_limit=None)
        options.update(show_progress='hidden', api_visibility='private')
        asking = [self.ask_button.click, *(box.submit for box in boxes)]
        answered = gr.on(asking, self.ask, visit, **options)
        chosen = self.example_list.click(self.choose_example, **options)
        changes = [
            answered.then(None, [self.question, self.chat], self.question, js=_CLEAR_IF_ANSWERED),
            chosen.then(None, js='() => document.getElementById("ask").click()'),
            self.drop_zone.upload(self.add_files, [self.clip, self.drop_zone], **options),
            self.upload_list.click(self.remove_file, self.clip, **options),
            self.new_button.click(self.forget, **options),
        ]
        gr.on(asking, None, visit, js=_SAVE)
        for change in changes:
            change.then(None, visit, js=_SAVE)
        blocks.load(None, visit, visit, js=_ON_LOAD).then(self.redraw, visit[:2], **options)

    def redraw(self, clip_state: dict, chat_state: dict) -> _Updates:
        return self._show_clip(UploadList(**clip_state)) | self._show_chat(
            Conversation(**chat_state)
        )

    def forget(self) -> _Updates:
        blank = {self.panel_view: _render('no_panels')}
        return blank | self._show_chat(Conversation()) | self._show_errors()

    def add_files(self, clip_state: dict, files: list[str]) -> _Updates:
        """Adds the files that can be read, in place of an example, and names the others."""
        clip, errors = UploadList(**clip_state), []
        uploads = [] if clip.is_example else clip.uploads
        for path in map(Path, files):
            try:
                uploads = [*uploads, self._accept(path, uploads)]
            except Exception as error:
                message = str(as_api_error(error))
                errors.append(message if path.name in message else f'{path.name}: {message}')
        updates: _Updates = {self.drop_zone: None}
        if len(errors) < len(files):
            updates |= self.forget() | self._show_clip(UploadList(uploads=uploads))
            updates |= {self.choices: ''} if clip.is_example else {}
        return updates | self._show_errors(errors)

    def remove_file(self, clip_state: dict, click: gr.EventData) -> _Updates:
        kept = [
            upload for upload in UploadList(**clip_state).uploads if upload.token != click.value
        ]
        return self.forget() | self._show_clip(UploadList(uploads=kept))

    def choose_example(self, click: gr.EventData) -> _Updates:
        png, thumbnail, question, choices = self.examples[int(click.value)]
        upload = Upload(token=self.store.add(thumbnail.name, png), thumbnail=thumbnail)
        boxes = {self.question: question, self.choices: choices, self.cameras: '', self.times: ''}
        return (
            self.forget() | self._show_clip(UploadList(uploads=[upload], is_example=True)) | boxes
        )

    def ask(self, clip_state: dict, chat_state: dict, *typed: str | None) -> Iterator[_Updates]:
        question, fields, choices, cameras, times = ((text or '').strip() for text in typed)
        uploads, earlier = UploadList(**clip_state).uploads, Conversation(**chat_state)
        files = [self.store.find(upload.token) for upload in uploads]
        if None in files:
            yield self._drop_expired(uploads, files)
            return
        subject = [*(upload.token for upload in uploads), cameras, times]
        chat = earlier if earlier.subject == subject else Conversation(subject=subject)
        pending = {self.chat_view: _render('conversation', chat, question)}
        yield pending | self._show_errors() | self._show_button('Answering…')
        try:
            if not question:
                raise UserError('type a question first')
            paths = [file for file in files if file]
            history = [(turn.question, turn.answer) for turn in chat.turns]
            seen = self.explainer.explain(paths, question, fields, choices, cameras, times, history)
            chat.add(seen, [path.name for path in paths])
            yield self.forget() | self._show_chat(chat) | self._show_button('Drawing…')
            frames = [_drawn_panels(seen, number) for number in range(len(seen.frames))]
            outcome = {self.panel_view: _render('panels', chat, frames, seen.frame_shares())}
        except Exception as error:
            outcome = self._show_chat(earlier) | self._show_errors([str(as_api_error(error))])
        yield outcome | self._show_button('Ask')

    def _accept(self, path: Path, others: Sequence[Upload]) -> Upload:
        with self.explainer.batcher.slot():
            thumbnail = Thumbnail.of(self.explainer.read_frames([path])[0], path.name)
        Footage.of([*(upload.thumbnail.name for upload in others), path.name])  # a video is alone
        return Upload(token=self.store.add(path.name, path.read_bytes()), thumbnail=thumbnail)

    def _drop_expired(self, uploads: Sequence[Upload], files: Sequence[Path | None]) -> _Updates:
        kept = [upload for upload, file in zip(uploads, files, strict=True) if file]
        names = ', '.join(upload.thumbnail.name for upload in uploads if upload not in kept)
        message = f'The upload has expired; drop it in again ({names}).'
        return self._show_clip(UploadList(uploads=kept)) | self._show_errors([message])

    def _show_clip(self, clip: UploadList) -> _Updates:
        return {
            self.clip: clip.model_dump(),
            self.upload_list: _render('uploads', clip),
            self.example_list: gr.update(visible=clip.is_example or not clip.uploads),
        }

    def _show_chat(self, chat: Conversation) -> _Updates:
        return {self.chat: chat.model_dump(), self.chat_view: _render('conversation', chat)}

    def _show_errors(self, messages: Sequence[str] = ()) -> _Updates:
        return {self.error_view: _render('errors', messages)}

    def _show_button(self, text: str) -> _Updates:
        """While Ask is disabled, nothing may change the clip or the conversation."""
        is_idle = text == 'Ask'
        return {
            self.ask_button: gr.update(value=text, interactive=is_idle),
            self.new_button: gr.update(interactive=is_idle),
        }


def _toy_examples() -> list[_Example]:
    return [
        _example(Scene('red', True, 'left'), 'What colour is the traffic light?', 'Red.; Green.'),
        _example(Scene('green', False, 'right'), 'Is there a car ahead?', 'Yes.; No.'),
        _example(Scene('green', True, 'left'), 'On which side is the pedestrian?', ''),
    ]


def _add_answer_endpoint(explainer: Explainer) -> None:
    """Call it inside `gr.Blocks` before any other event, since clients may give its index, 0."""

    def answer(files: list[str] | None, question: str, fields: str | None) -> tuple[str, list]:
        try:
            seen = explainer.explain(list(map(Path, files or [])), question, fields or '')
        except Exception as error:
            return f'No answer: {as_api_error(error)}', []
        return seen.answer, [_rendered(draw_explanation(seen, n)) for n in range(len(seen.frames))]

    with gr.Group(visible=False):
        inputs = [gr.File(file_count='multiple'), gr.Textbox(), gr.Textbox()]
        pictures = gr.Gallery(label='Hints and attention', format='png')
        gr.Button().click(answer, inputs, [gr.Textbox(label='Answer'), pictures])


def _render(macro: str, *arguments: Any) -> str:
    return str(getattr(_environment.get_template('views.html').module, macro)(*arguments))


def _drawn_panels(seen: Explanation, frame: int) -> list[dict[str, str]]:
    """Each has a `title`, a `meaning`, and either its `text` or a base64 `jpeg`."""
    panels = []
    for title, meaning, content in panels_of(seen, frame):
        if isinstance(content, str):
            panels.append(dict(title=title, meaning=meaning, text=content))
            continue
        jpeg, figure = io.BytesIO(), draw_panel(content, seen.frames[frame])
        figure.savefig(jpeg, format='jpeg', dpi=140, bbox_inches='tight', pad_inches=0.02)
        encoded = base64.b64encode(jpeg.getvalue()).decode()
        panels.append(dict(title=title, meaning=meaning, jpeg=encoded))
    return panels


def _example(scene: Scene, question: str, choices: str) -> _Example:
    picture, png = draw_scene(scene, random.Random(0))[0], io.BytesIO()
    picture.save(png, 'PNG')
    thumbnail = Thumbnail.of(Frame(np.asarray(picture)), 'toy-scene.png')
    return _Example(png.getvalue(), thumbnail, question, choices)


def _view(html: str, script: str | None = None) -> gr.HTML:
    return gr.HTML(html, js_on_load=script, apply_default_css=False, elem_classes='view')


def _box(label: str, example: str | None = None, visible: bool = True) -> gr.Textbox:
    return gr.Textbox('', label=label, placeholder=example, max_lines=1, visible=visible)


def _rendered(figure: Figure) -> Image.Image:
    png = io.BytesIO()
    figure.savefig(png, format='png')
    return Image.open(png)
