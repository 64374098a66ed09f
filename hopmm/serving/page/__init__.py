"""The web page: frames or a video in, a conversation and its pictures out."""

from hopmm.utils.extras import import_extra

gr = import_extra('gradio', 'ui', 'the web page')

from hopmm.serving.page.mounting import add_page  # noqa: E402  (after the check for Gradio)

__all__ = ['add_page']
