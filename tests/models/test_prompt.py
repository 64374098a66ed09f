import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hopmm.models.checkpoints.hub import read_tokenizer
from hopmm.models.llms import FRAME, TEMPLATES
from hopmm.models.llms.byte_tokenizer import build_byte_tokenizer
from hopmm.models.llms.prompt import PromptEncoder
from hopmm.structures import Sample
from tests.helpers import frame
from tests.pretrained import SMOLVLM, downloaded

MARKUP = ['<image>', '<end_of_utterance>', '<|im_start|>', '</s>', '<global-img>', '{{ x }}', '<']
words = st.text('ab Z.>|\n\u00e9\u8eca\U0001f697', max_size=4)
texts = st.lists(st.sampled_from(MARKUP) | words, min_size=1, max_size=5).map(''.join)


@pytest.fixture(scope='module', params=['bytes', 'smolvlm'])
def encoder(request):
    is_real = request.param == 'smolvlm'
    tokenizer = read_tokenizer(downloaded(SMOLVLM)) if is_real else build_byte_tokenizer()
    return PromptEncoder(tokenizer, TEMPLATES['smolvlm'])


@given(question=texts, answer=texts, earlier=texts)
def test_users_text_stays_text(encoder, question, answer, earlier):
    def markup(prompt):
        special = {*encoder.tokenizer.added_tokens_decoder, FRAME}
        return [token for token in prompt.ids + prompt.answer if token in special]

    prompt = encoder.encode(Sample(question, [frame(0)], [answer], [(earlier, earlier)]), True)
    harmless = encoder.encode(Sample('q', [frame(0)], ['a'], [('q', 'a')]), True)
    assert markup(prompt) == markup(harmless)
    assert encoder.tokenizer.decode(encoder.tokenize(question)) == question
    assert encoder.tokenizer.decode(prompt.answer) == f' {answer}<end_of_utterance>'


def test_a_sentencepiece_tokenizer_adds_no_spaces():
    symbols = ['\u2581', '\n', *string.ascii_letters, *string.punctuation]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme='first', split=False)
    core.decoder = decoders.Metaspace(prepend_scheme='never')
    core.add_special_tokens(['</s>', '<image>'])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token='</s>')
    sample = Sample('Go?', [frame(0)], ['a<image>b </s>'])
    answer = PromptEncoder(tokenizer, TEMPLATES['vicuna_v1']).encode(sample, True).answer
    assert tokenizer.convert_ids_to_tokens(answer) == [*'\u2581a<image>b\u2581</s>', '</s>']


def test_training_and_generation_share_the_prompt(encoder):
    sample = Sample('Go?', [frame(0)] * 2, ['Yes.'])
    assert encoder.encode(sample, True).ids == encoder.encode(sample, False).ids
    assert encoder.encode(sample, False).with_frames([3, 5]).ids.count(FRAME) == 8
