import string

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hopmm.models.llms import FRAME, TEMPLATES
from hopmm.models.llms.prompt import PromptEncoder
from hopmm.models.llms.templates import build_byte_tokenizer
from hopmm.models.pretrained.hub import read_tokenizer
from hopmm.structures import Sample
from tests.helpers import frame, tiny_model
from tests.pretrained import SMOLLM, SMOLVLM, downloaded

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


def sentencepiece_tokenizer(scheme):
    """`prepend` is llava-hf's form, `always` is transformers 5's for it, and `first` is LLaVA's."""
    merges = [('U', 'S'), ('E', 'R'), ('\u2581', 'US'), ('\u2581', 'A')]
    symbols = ['\u2581', '\n', *string.ascii_letters, *string.punctuation, *map(''.join, merges)]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges))
    if scheme == 'prepend':
        steps = [normalizers.Prepend('\u2581'), normalizers.Replace(' ', '\u2581')]
        core.normalizer = normalizers.Sequence(steps)
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    core.add_special_tokens(['<s>', '</s>'])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token='<s>', eos_token='</s>')


@pytest.mark.parametrize('scheme', ['prepend', 'always'])
@pytest.mark.parametrize('template', ['vicuna_v1', 'plain'])
def test_no_word_start_mark_follows_a_special_token(scheme, template):
    def tokens(tokenizer):
        sample = Sample('Why?', [], ['A bus.'], [('Stop?', 'Yes.'), ('</s>?', 'No.')])
        prompt = PromptEncoder(tokenizer, TEMPLATES[template]).encode(sample, True)
        return ' '.join(tokenizer.convert_ids_to_tokens(prompt.ids + prompt.answer))

    legacy = sentencepiece_tokenizer(scheme)
    assert legacy.tokenize('</s>USER') == ['</s>', '\u2581US', 'ER']
    assert tokens(legacy) == tokens(sentencepiece_tokenizer('first'))
    if template == 'vicuna_v1':
        assert tokens(legacy).startswith('<s> \u2581A') and tokens(legacy).count('</s> US ER') == 2


def test_training_and_generation_share_the_prompt(encoder):
    sample = Sample('Go?', [frame(0)] * 2, ['Yes.'])
    assert encoder.encode(sample, True).ids == encoder.encode(sample, False).ids
    assert encoder.encode(sample, False).with_frames([3, 5]).ids.count(FRAME) == 8


def test_vicunas_prompt_and_loss_mask():
    encoder = PromptEncoder(build_byte_tokenizer(), TEMPLATES['vicuna_v1'])
    prompt = encoder.encode(Sample('Why?', [frame(0)], ['A bus.'], [('Stop?', 'Yes.')]), True)
    cut = prompt.ids.index(FRAME)
    assert [encoder.tokenizer.decode(ids) for ids in (prompt.ids[:cut], prompt.ids[cut + 1 :])] == [
        '<s>A chat between a curious user and an artificial intelligence assistant. The assistant '
        "gives helpful, detailed, and polite answers to the user's questions. USER: ",
        '\nStop? ASSISTANT: Yes.</s>USER: Why? ASSISTANT:',
    ]
    assert encoder.tokenizer.decode(prompt.answer) == ' A bus.</s>'  # all that the loss covers


@pytest.mark.parametrize(
    ('template', 'system'),
    [
        ('qwen2', 'You are a helpful assistant.'),
        ('qwen2.5', 'You are Qwen, created by Alibaba Cloud. You are a helpful assistant.'),
    ],
)
def test_the_qwens_prompts_are_chatml(template, system):
    tokenizer = read_tokenizer(downloaded(SMOLLM))  # whose own chat template is ChatML
    texts = [system, 'Stop?', 'Yes.', 'Why?']
    roles = ['system', 'user', 'assistant', 'user']
    turns = [dict(role=role, content=text) for role, text in zip(roles, texts, strict=True)]
    expected = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    sample = Sample('Why?', [], ['A bus.'], [('Stop?', 'Yes.')])
    prompt = PromptEncoder(tokenizer, TEMPLATES[template]).encode(sample, True)
    assert prompt.ids == tokenizer.encode(expected)
    assert prompt.answer == tokenizer.encode('A bus.<|im_end|>')


@pytest.mark.parametrize('stop', ['<|im_end|>', '<|endoftext|>'])
def test_chatml_generation_stops_at_either_end_token(stop):
    model = tiny_model(llm=dict(type='HFCausalLM', template='qwen2'))
    tokenizer = model.llm.tokenizer
    tokenizer.add_tokens(['<|endoftext|>'], special_tokens=True)
    model.llm.prompts = PromptEncoder(tokenizer, TEMPLATES['qwen2'])
    script = iter(tokenizer.encode(f'No{stop}more'))
    model.llm.lm.model.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(script)), 99)
    )
    assert model([Sample('Go?', [frame(0)])], mode='predict')[0].answer == 'No'
    assert tokenizer.decode(list(script)) == 'more'
