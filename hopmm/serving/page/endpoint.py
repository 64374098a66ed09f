"""`/answer`, for programs that use gradio_client. The page itself does not call it."""

import io
from pathlib import Path

import gradio as gr
from matplotlib.figure import Figure
from PIL import Image

from hopmm.serving.jobs import as_api_error
from hopmm.serving.page.explainer import Explainer
from hopmm.visualization.panels import draw_explanation


def add_answer_endpoint(explainer: Explainer) -> None:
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


def _rendered(figure: Figure) -> Image.Image:
    png = io.BytesIO()
    figure.savefig(png, format='png')
    return Image.open(png)
