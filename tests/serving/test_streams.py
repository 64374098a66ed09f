"""A stream's pieces add up to the whole answer, whatever the model writes."""

import openai
import pytest
from mmengine.config import Config

from hopmm import HoPInferencer
from hopmm.models.llms.generation import PartialAnswer
from hopmm.structures import Progress
from tests.helpers import needs_base
from tests.serving.running import serving, tiny_inferencer, user
from tests.serving.test_api import chat, text_of


def streamed(url, **options):
    chunks = chat(url, user('Go?'), stream=True, **options)
    return ''.join(chunk.choices[0].delta.content or '' for chunk in chunks)


@needs_base
@pytest.mark.parametrize('thinking', [False, True])
def test_reasoning_is_neither_streamed_nor_searched_for_a_stop(thinking, base_folder, monkeypatch):
    model = dict(type='HoP', base=base_folder('qwen3_5'), llm=dict(thinking=thinking))
    ask = HoPInferencer(Config(dict(model=model, precision='fp32')))
    llm = ask.model.llm

    def generate(samples, visual, length, listener):
        answer = PartialAnswer(llm, samples[0], 1, length, listener)
        all(answer.add(token, 0) for token in [*llm.tokenizer.encode(written), llm.prompts.stop_id])

    monkeypatch.setattr(llm, 'generate', generate)
    with serving(ask) as url:
        for written, stop, expected in [  # noqa: B007  (`generate` reads it)
            ('It is red.</think>\n\nNo.', None, 'No.'),
            ('<think>Hm.</think>Yes?</think>No.', None, 'No.'),
            ('Red. Hm.</think>No. Wait.', '.', 'No'),
            ('</think>No.<think>Or', None, 'No.'),
        ]:
            options = dict(stop=stop, max_tokens=99)
            assert (
                streamed(url, **options) == text_of(chat(url, user('Go?'), **options)) == expected
            )
        if thinking:
            with pytest.raises(openai.BadRequestError, match='set to reason in full'):
                chat(url, user('Go?'), reasoning_effort='none')


def test_text_that_a_later_token_changes_is_not_sent(monkeypatch):
    def generate(samples, visual, length, listener):
        for count, text in enumerate(texts, start=1):
            listener(0, Progress(text, 1, count, count == len(texts)))

    ask = tiny_inferencer()
    monkeypatch.setattr(ask.model.llm, 'generate', generate)
    with serving(ask) as url:
        for texts, expected in [  # noqa: B007  (`generate` reads it)
            (['Do', 'Do n', "Don't", "Don't go"], "Don't go"),  # a tokenizer tidies spaces
            (['', 'Go', '', 'Go', 'Go on'], 'Go on'),  # a failed batch starts again
            (['停', '\ufffd' * 4], '停' + '\ufffd' * 3),  # it ends in half a character
        ]:
            assert streamed(url) == text_of(chat(url, user('Go?'))) == expected
        texts = ['Go', 'Stop']  # only a plugin's LLM would do this
        assert text_of(chat(url, user('Go?'))) == 'Stop'
        with pytest.raises(openai.APIError, match='ask without stream'):
            streamed(url)
