"""With no hints, hopmm is transformers' own model."""

import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from hopmm import UserError
from hopmm.models.llms.templates import build_byte_tokenizer
from hopmm.structures import Sample
from tests.helpers import build, frame
from tests.pretrained import OTHER_SMOLVLMS, SMOLLM, SMOLVLM, downloaded

SYSTEM = (
    'A chat between a curious user and an artificial intelligence assistant. The assistant gives '
    "helpful, detailed, and polite answers to the user's questions."
)
TINY_TEXT = dict(vocab_size=320, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)


def from_checkpoint(folder, encoder, adapter, **llm):
    return build(
        dict(
            type='HoP',
            encoder=dict(type=encoder, pretrained=str(folder)),
            adapter=dict(type=adapter, pretrained=str(folder)),
            llm=dict(type='HFCausalLM', pretrained=str(folder), **llm),
        )
    )


def around_llm(folder):
    tower = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32)
    return build(
        dict(
            type='HoP',
            encoder=dict(type='SigLIPEncoder', pretrained=None, architecture=tower),
            adapter=dict(type='MLPAdapter', pretrained=None),
            llm=dict(type='HFCausalLM', pretrained=str(folder)),
        )
    )


@torch.no_grad()
def assert_same(model, sample, peer, tokenizer, prompt, whole, stop, more=lambda ids: {}, **pixels):
    """`prompt` and `whole` are the peer's ids without and with the answer. `more` adds to them."""
    start = prompt.shape[1]
    labels = whole.clone()
    labels[:, :start] = -100
    expected = peer(
        input_ids=whole,
        attention_mask=torch.ones_like(whole),
        labels=labels,
        **more(whole),
        **pixels,
    )
    assert_close(model([sample]), expected.logits[0, start - 1 : -1], atol=2e-3, rtol=1e-4)
    assert_close(model([sample], mode='loss')['loss'], expected.loss, atol=1e-4, rtol=1e-4)
    generated = peer.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=12,
        do_sample=False,
        eos_token_id=tokenizer.convert_tokens_to_ids(stop),
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **more(prompt),
        **pixels,
    )
    text = tokenizer.decode(generated.sequences[0, start:], skip_special_tokens=True).strip()
    assert text
    (prediction,) = model([sample], mode='predict', max_new_tokens=12)
    assert prediction.answer == text
    log_prob = sum(logits.log_softmax(-1).max().item() for logits in generated.logits)
    assert prediction.log_prob == pytest.approx(log_prob, abs=5e-3)


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False, return_tensors='pt').input_ids


@pytest.mark.parametrize(
    'name', [SMOLVLM, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_SMOLVLMS)]
)
def test_real_smolvlm(name):
    if 'SmolVLM2' in name and not hasattr(transformers, 'SmolVLMModel'):
        pytest.skip('SmolVLM2 needs a newer transformers')
    folder = downloaded(name)
    model = from_checkpoint(folder, 'SigLIPEncoder', 'PixelShuffleAdapter')
    peer = transformers.AutoModelForImageTextToText.from_pretrained(folder).float()
    # SmolVLM2's own processor does the same to images, and needs a further package for videos.
    processor = transformers.Idefics3Processor.from_pretrained(folder, do_image_splitting=False)
    # transformers 5 resizes with torchvision by default, which rounds a few pixels the other way.
    pil = getattr(transformers, 'Idefics3ImageProcessorPil', transformers.Idefics3ImageProcessor)
    processor.image_processor = pil.from_pretrained(folder, do_image_splitting=False)

    def turn(role, text, frames=0):
        return dict(
            role=role, content=[dict(type='image')] * frames + [dict(type='text', text=text)]
        )

    picture = frame(0, 360, 480)
    for sample in (
        Sample('What colours do you see?', [picture], ['Many colours.']),
        Sample('And a green one?', [], ['Go on.'], history=[('What is a red light?', 'Stop.')]),
    ):
        turns = [turn(*x) for q, a in sample.history for x in (('user', q), ('assistant', a))]
        turns.append(turn('user', sample.question, len(sample.frames)))
        text = processor.apply_chat_template(turns, add_generation_prompt=True)
        whole = processor.apply_chat_template([*turns, turn('assistant', sample.references[0])])
        images = [Image.fromarray(f.pixels) for f in sample.frames] or None
        prompt = processor(text=text, images=images, return_tensors='pt')
        whole = processor(text=whole.rstrip('\n'), images=images, return_tensors='pt')
        pixels = {'pixel_values': prompt['pixel_values']} if images else {}
        ids = (prompt['input_ids'], whole['input_ids'])
        assert_same(model, sample, peer, processor.tokenizer, *ids, '<end_of_utterance>', **pixels)


@pytest.mark.parametrize('shard_size', ['1GB', '40KB'])
def test_tiny_llava(tmp_path, shard_size):
    tokenizer = build_byte_tokenizer()
    tokenizer.add_tokens(['<image>'], special_tokens=True)
    layers = dict(num_hidden_layers=3, num_attention_heads=2, intermediate_size=32)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            hidden_size=16, image_size=32, patch_size=8, **layers
        ),
        text_config=transformers.LlamaConfig(
            **TINY_TEXT, intermediate_size=32, initializer_range=0.3
        ),
        image_token_index=tokenizer.convert_tokens_to_ids('<image>'),
        image_seq_length=16,
    )
    torch.manual_seed(0)
    peer = transformers.LlavaForConditionalGeneration(config).eval()
    for parameter in peer.parameters():  # large enough for the picture to matter
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.3)
    peer.save_pretrained(tmp_path, max_shard_size=shard_size)
    tokenizer.save_pretrained(tmp_path)
    model = from_checkpoint(tmp_path, 'CLIPEncoder', 'MLPAdapter')

    sample = Sample('Why?', [frame(0), frame(1)], ['A bus.'], history=[('Stop?', 'Yes.')])
    squares = []
    for picture in sample.frames:
        squares.append(Image.new('RGB', (80, 80), (122, 116, 104)))
        squares[-1].paste(Image.fromarray(picture.pixels), (0, 16))
    pil = getattr(transformers, 'CLIPImageProcessorPil', transformers.CLIPImageProcessor)
    pixels = pil(size={'shortest_edge': 32}, crop_size=32)(
        squares, return_tensors='pt'
    ).pixel_values
    frames = ('<image>' * 16 + '\n') * 2
    text = f'<s>{SYSTEM} USER: {frames}Stop? ASSISTANT: Yes.</s>USER: Why? ASSISTANT:'
    ids = ids_of(tokenizer, text), ids_of(tokenizer, text + ' A bus.</s>')
    assert_same(model, sample, peer, tokenizer, *ids, '</s>', pixel_values=pixels)


def test_tiny_smolvlm_of_the_largest_ones_shape(tmp_path):
    """As at 384 pixels, its patches leave a rim, and squares of three become one token."""
    tokenizer = build_byte_tokenizer()
    tokenizer.add_tokens(['<image>'], special_tokens=True)
    tower = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
    config = transformers.AutoConfig.for_model(
        'smolvlm' if hasattr(transformers, 'SmolVLMModel') else 'idefics3',
        vision_config=dict(tower, image_size=384, patch_size=14),
        text_config=dict(TINY_TEXT, model_type='llama', intermediate_size=32),
        scale_factor=3,
        image_token_id=tokenizer.convert_tokens_to_ids('<image>'),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    peer = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in peer.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.1)
    peer.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = from_checkpoint(tmp_path, 'SigLIPEncoder', 'PixelShuffleAdapter')

    sample = Sample('Why?', [frame(0), frame(1)], ['A bus.'])
    pil = getattr(transformers, 'Idefics3ImageProcessorPil', transformers.Idefics3ImageProcessor)
    processor = pil(
        size={'longest_edge': 1536}, max_image_size={'longest_edge': 384}, do_image_splitting=False
    )
    pixels = processor([[Image.fromarray(f.pixels) for f in sample.frames]], return_tensors='pt')
    picture = f'<fake_token_around_image><global-img>{"<image>" * 81}<fake_token_around_image>'
    text = f'<|im_start|>User:{picture * 2}Why?<end_of_utterance>\nAssistant:'
    ids = ids_of(tokenizer, text), ids_of(tokenizer, text + ' A bus.<end_of_utterance>')
    stop = '<end_of_utterance>'
    assert_same(model, sample, peer, tokenizer, *ids, stop, pixel_values=pixels.pixel_values)


def test_an_llm_with_a_chat_template():
    folder = downloaded(SMOLLM)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sample = Sample('And a green one?', [], ['Go on.'], history=[('What is a red light?', 'Stop.')])
    texts = [*sample.history[0], sample.question]
    roles = ['user', 'assistant', 'user']
    turns = [dict(role=role, content=text) for role, text in zip(roles, texts, strict=True)]
    text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    ids = ids_of(tokenizer, text), ids_of(tokenizer, text + 'Go on.<|im_end|>')
    assert_same(around_llm(folder), sample, peer, tokenizer, *ids, '<|im_end|>')


@pytest.mark.parametrize(
    ('kind', 'settings'),
    [
        ('gpt2', {}),  # learnt positions, tied embeddings
        ('bloom', {}),  # no position ids
        ('gpt_neox', dict(intermediate_size=32)),
        ('qwen2', dict(intermediate_size=32, num_key_value_heads=1)),
        ('cohere', dict(intermediate_size=32, logit_scale=0.3)),  # scales after the head
        ('gemma2', dict(intermediate_size=32, num_key_value_heads=1, final_logit_softcapping=2.0)),
    ],
)
def test_other_causal_lms(tmp_path, kind, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY_TEXT, **settings, initializer_range=0.3)
    peer = transformers.AutoModelForCausalLM.from_config(config).eval()
    peer.save_pretrained(tmp_path)
    build_byte_tokenizer().save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    if kind == 'gemma2' and transformers.__version__.startswith('4.'):
        with pytest.raises(UserError, match='needs transformers 5'):
            around_llm(tmp_path)
        return
    model, sample = around_llm(tmp_path), Sample('Why?', [], ['A bus.'])
    text = '<s>Question: Why?\nAnswer:'
    ids = ids_of(tokenizer, text), ids_of(tokenizer, text + ' A bus.</s>')
    assert_same(model, sample, peer, tokenizer, *ids, '</s>')
    padded = model(
        [sample, Sample('What is that there?', [frame(0)])], mode='predict', max_new_tokens=12
    )
    assert padded[0] == model([sample], mode='predict', max_new_tokens=12)[0]
