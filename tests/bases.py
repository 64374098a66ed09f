"""A tiny random VLM of each family, saved by transformers with its real processor class.

The tokenizers and chat templates are toys with each family's habits: merged newlines, trimmed
texts, a default system turn, images moved to the front, and a thinking switch.
"""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

KNOWN = [
    *('qwen3_5', 'qwen2_5_vl', 'qwen3_vl_moe', 'internvl', 'gemma3', 'llava_onevision', 'idefics3'),
    *('qwen3_5_moe', 'qwen3_vl', 'smolvlm', 'llava'),
]
MAIN = KNOWN[:7]
VIDEO = ['qwen3_5', 'qwen2_5_vl', 'qwen3_vl', 'internvl', 'llava_onevision', 'smolvlm']
UNKNOWN = ['mistral3', 'lfm2_vl', 'gemma4', 'glm4v']

_TEXT = dict(
    hidden_size=48,
    intermediate_size=64,
    num_hidden_layers=3,
    num_attention_heads=2,
    num_key_value_heads=1,
    max_position_embeddings=4096,
    pad_token_id=None,
)
_VISION = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
_SIGLIP = dict(_VISION, image_size=32, patch_size=8)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
_CHAT_ML = ['<|im_start|>', '<|im_end|>']


def _template(opening, image, closing, ask, start='', text='part.text', video=''):
    media = f"({video!r} if part.type == 'video' else {image!r})"
    return (
        f'{start}{{% for turn in messages %}}{opening}{{% for part in turn.content %}}'
        f"{{{{ {text} if part.type == 'text' else {media} }}}}{{% endfor %}}{closing}"
        f'{{% endfor %}}{{% if add_generation_prompt %}}{ask}{{% endif %}}'
    )


def _chat_ml(image, start='', ask=''):
    opening, closing = '<|im_start|>{{ turn.role }}\n', '<|im_end|>\n'
    video = image.replace('image_pad', 'video_pad').replace('<IMG_CONTEXT>', '<video>')
    return _template(opening, image, closing, f'<|im_start|>assistant\n{ask}', start, video=video)


def _tokenizer(special, eos, bos=None, **named):
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [('Ċ', 'Ċ'), ('ĊĊ', 'Ċ'), ('ĊĊ', 'ĊĊ'), ('Ġ', 't'), ('h', 'e'), ('Ġ', 'Y'), ('.', 'Ċ')]
    symbols += [left + right for left, right in merges]
    core = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(['<pad>', eos, *filter(None, [bos]), *special, *named.values()])
    if bos:
        ids = [(bos, core.token_to_id(bos))]
        core.post_processor = processors.TemplateProcessing(f'{bos} $A', special_tokens=ids)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=bos,
        eos_token=eos,
        pad_token='<pad>',
        extra_special_tokens=named,
        model_input_names=['input_ids', 'attention_mask'],
    )


def _qwen(kind):
    marks = ['<|vision_start|>', '<|image_pad|>', '<|vision_end|>']
    tokenizer = _tokenizer([*_CHAT_ML, *marks, '<|video_pad|>'], '<|endoftext|>')
    rope = dict(rope_type='default', rope_theta=100, mrope_section=[4, 4, 4])
    text = dict(_TEXT, rope_parameters=rope)
    vision = dict(hidden_size=32, intermediate_size=48, depth=3, num_heads=2, out_hidden_size=48)
    template, processor_class = _chat_ml(''.join(marks)), hf.Qwen3VLProcessor
    if kind == 'qwen2_5_vl':
        vision.update(window_size=32, fullatt_block_indexes=[2])
        system = '<|im_start|>system\nBe of help.<|im_end|>\n'
        template, processor_class = _chat_ml(''.join(marks), system), hf.Qwen2_5_VLProcessor
    else:
        text.update(head_dim=24, **_EXPERTS if 'moe' in kind else {})
        vision.update(num_position_embeddings=64)
    if kind.startswith('qwen3_vl'):
        vision.update(deepstack_visual_indexes=[0, 1])
    if kind.startswith('qwen3_5'):
        tokenizer.add_tokens(['<think>', '</think>'])
        switch = '<think>\n{% if enable_thinking is false %}{{ "\\n" }}</think>\n\n{% endif %}'
        template = _chat_ml(''.join(marks), ask=switch)
        rope.update(partial_rotary_factor=0.5, mrope_section=[2, 2, 2])
        text.update(
            layer_types=['linear_attention', 'full_attention', 'linear_attention'],
            linear_num_key_heads=2,
            linear_num_value_heads=2,
            linear_key_head_dim=8,
            linear_value_head_dim=8,
            **dict(shared_expert_intermediate_size=16) if 'moe' in kind else {},
        )
    images = hf.Qwen2VLImageProcessor(patch_size=8, min_pixels=32 * 32, max_pixels=64 * 96)
    ids = tokenizer.get_added_vocab()
    config = dict(
        text_config=text,
        vision_config=dict(vision, patch_size=8),
        image_token_id=ids['<|image_pad|>'],
        video_token_id=ids['<|video_pad|>'],
        vision_start_token_id=ids['<|vision_start|>'],
        tie_word_embeddings=kind == 'qwen3_5',
    )
    videos = hf.Qwen2VLVideoProcessor(patch_size=8, min_pixels=32 * 32, max_pixels=64 * 64)
    if kind != 'qwen2_5_vl':
        size = dict(shortest_edge=32 * 32, longest_edge=4 * 64 * 64)  # of all frames together
        videos = hf.Qwen3VLVideoProcessor(patch_size=8, size=size)
    return config, processor_class(images, tokenizer, videos, chat_template=template)


def _internvl(kind):
    tokenizer = _tokenizer(
        _CHAT_ML,
        '<|im_end|>',
        start_image_token='<img>',
        end_image_token='</img>',
        context_image_token='<IMG_CONTEXT>',
        video_token='<video>',
    )
    images = hf.GotOcr2ImageProcessor(size=dict(height=32, width=32), max_patches=4)
    videos = hf.InternVLVideoProcessor(size=dict(height=32, width=32))
    processor = hf.InternVLProcessor(images, tokenizer, videos, 4, _chat_ml('<IMG_CONTEXT>\n'))
    config = dict(
        text_config=dict(_TEXT, model_type='qwen2'),
        vision_config=dict(_VISION, image_size=[32, 32], patch_size=[8, 8]),
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    return config, processor


def _gemma_template(marker):
    opening = "<start_of_turn>{{ 'model' if turn.role == 'assistant' else 'user' }}\n"
    ask = '<start_of_turn>model\n'
    return _template(opening, marker, '<end_of_turn>\n', ask, '{{ bos_token }}', 'part.text | trim')


def _gemma_tokenizer():
    names = dict(boi_token='<start_of_image>', eoi_token='<end_of_image>', image_token='<soft>')
    names |= dict(audio_token='<sound>', boa_token='<boa>', eoa_token='<eoa>')
    return _tokenizer(['<start_of_turn>', '<end_of_turn>'], '<eos>', '<bos>', **names)


_GEMMA_TEXT = dict(
    _TEXT,
    head_dim=16,
    sliding_window=24,
    layer_types=['sliding_attention', 'sliding_attention', 'full_attention'],
)


def _gemma3(kind):
    tokenizer = _gemma_tokenizer()
    images = hf.Gemma3ImageProcessor(size=dict(height=32, width=32))
    config = dict(
        text_config=_GEMMA_TEXT,
        vision_config=dict(_SIGLIP, vision_use_head=False),
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )
    return config, hf.Gemma3Processor(images, tokenizer, _gemma_template('<start_of_image>'), 4)


def _gemma4(kind):
    tokenizer = _gemma_tokenizer()
    images = hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
    config = dict(
        text_config=dict(
            _GEMMA_TEXT,
            global_head_dim=16,
            hidden_size_per_layer_input=8,
            vocab_size_per_layer_input=400,
            pad_token_id=tokenizer.pad_token_id,
        ),
        vision_config=dict(_VISION, num_key_value_heads=2, head_dim=16, patch_size=4),
        image_token_id=tokenizer.image_token_id,
    )
    others = hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor()
    return config, hf.Gemma4Processor(*others, _gemma_template('<soft>'))


def _llava_onevision(kind):
    tokenizer = _tokenizer([*_CHAT_ML, '<image>', '<video>'], '<|im_end|>')
    canvases = [[32, 32], [32, 64], [64, 32], [64, 64]]
    images = hf.LlavaOnevisionImageProcessor(
        size=dict(height=32, width=32), image_grid_pinpoints=canvases
    )
    template = (
        '{% for turn in messages %}<|im_start|>{{ turn.role }} '
        "{% for part in turn.content if part.type == 'image' %}<image>{% endfor %}"
        "{% for part in turn.content if part.type == 'video' %}<video>{% endfor %}"
        "{% for part in turn.content if part.type == 'text' %}{{ '\\n' + part.text }}{% endfor %}"
        '<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}'
    )
    videos = hf.LlavaOnevisionVideoProcessor(size=dict(height=32, width=32))
    config = dict(
        text_config=dict(_TEXT, model_type='qwen2'),
        vision_config=dict(_SIGLIP, model_type='siglip_vision_model', vision_use_head=False),
        image_token_index=tokenizer.convert_tokens_to_ids('<image>'),
        video_token_index=tokenizer.convert_tokens_to_ids('<video>'),
        image_grid_pinpoints=canvases,
    )
    return config, hf.LlavaOnevisionProcessor(images, tokenizer, videos, 16, 'full', template)


def _llava(kind):
    tokenizer = _tokenizer(['<image>'], '</s>', '<s>')
    images = hf.CLIPImageProcessor(size=dict(shortest_edge=32), crop_size=32)
    template = _template('{{ turn.role | upper }}: ', '<image>\n', ' ', 'ASSISTANT:')
    config = dict(
        text_config=dict(_TEXT, model_type='llama'),
        vision_config=dict(_SIGLIP, model_type='clip_vision_model'),
        image_token_index=tokenizer.convert_tokens_to_ids('<image>'),
    )
    return config, hf.LlavaProcessor(images, tokenizer, 8, 'default', template, '<image>', 1)


def _smolvlm(kind):
    tiles = [f'<row_{row}_col_{column}>' for row in range(1, 7) for column in range(1, 7)]
    special = ['<image>', '<fake_token_around_image>', '<global-img>', '<end_of_utterance>', *tiles]
    tokenizer = _tokenizer(special, '<|im_end|>', '<|im_start|>')
    opening = "{{ turn.role | capitalize }}:{{ '' if turn.content[0].type == 'image' else ' ' }}"
    template = _template(opening, '<image>', '<end_of_utterance>\n', 'Assistant:', '<|im_start|>')
    sizes = dict(size=dict(longest_edge=64), max_image_size=dict(longest_edge=32))
    options = dict(tokenizer=tokenizer, image_seq_len=4, chat_template=template)
    if kind == 'smolvlm':
        images, videos = (
            hf.SmolVLMImageProcessor(**sizes),
            hf.SmolVLMVideoProcessor(**sizes, fps=1, num_frames=64),
        )
        processor = hf.SmolVLMProcessor(images, video_processor=videos, **options)
    else:
        processor = hf.Idefics3Processor(hf.Idefics3ImageProcessor(**sizes), **options)
    config = dict(
        text_config=dict(_TEXT, model_type='llama'),
        vision_config=_SIGLIP,
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids('<image>'),
        pad_token_id=None,
    )
    return config, processor


def _mistral3(kind):
    special = ['[IMG]', '[IMG_BREAK]', '[IMG_END]', '[INST]', '[/INST]']
    tokenizer = _tokenizer(special, '</s>', '<s>')
    opening = "{{ '[INST]' if turn.role == 'user' }}"
    closing = "{{ '[/INST]' if turn.role == 'user' else '</s>' }}"
    images = hf.PixtralImageProcessor(size=dict(longest_edge=64), patch_size=8)
    config = dict(
        text_config=dict(_TEXT, model_type='mistral', sliding_window=None),
        vision_config=dict(_VISION, model_type='pixtral', image_size=64, patch_size=8),
        image_token_index=tokenizer.convert_tokens_to_ids('[IMG]'),
    )
    template = _template(opening, '[IMG]', closing, '', '<s>')
    return config, hf.PixtralProcessor(images, tokenizer, 8, 2, template)


def _lfm2_vl(kind):
    marks = ['<image>', '<|image_start|>', '<|image_end|>', '<|img_thumbnail|>']
    tokenizer = _tokenizer([*_CHAT_ML, *marks], '<|im_end|>')
    images = hf.Lfm2VlImageProcessor(
        min_image_tokens=4, max_image_tokens=16, encoder_patch_size=8, tile_size=64, max_tiles=4
    )
    config = dict(
        text_config=dict(_TEXT, model_type='lfm2', layer_types=['conv', 'full_attention', 'conv']),
        vision_config=dict(_VISION, patch_size=8, num_patches=16, vision_use_head=False),
        projector_hidden_size=32,
        image_token_id=tokenizer.convert_tokens_to_ids('<image>'),
    )
    return config, hf.Lfm2VlProcessor(images, tokenizer, _chat_ml('<image>'))


def _glm4v(kind):
    marks = ['<|begin_of_image|>', '<|image|>', '<|end_of_image|>']
    videos = ['<|video|>', '<|begin_of_video|>', '<|end_of_video|>']
    tokenizer = _tokenizer([*marks, *videos, '<|user|>', '<|assistant|>'], '<|endoftext|>')
    images = hf.Glm4vImageProcessor(patch_size=8, size=dict(shortest_edge=2048, longest_edge=12288))
    rope = dict(rope_type='default', rope_theta=100, mrope_section=[4, 4, 4])
    vision = dict(hidden_size=32, intermediate_size=48, depth=2, num_heads=2, out_hidden_size=48)
    config = dict(
        text_config=dict(_TEXT, rope_parameters=rope),
        vision_config=dict(vision, patch_size=8, image_size=32),
        image_token_id=tokenizer.convert_tokens_to_ids('<|image|>'),
    )
    template = _template('<|{{ turn.role }}|>\n', ''.join(marks), '', '<|assistant|>\n')
    return config, hf.Glm4vProcessor(images, tokenizer, hf.Glm4vVideoProcessor(), template)


def save_base(kind, folder, dtype=torch.float32):
    name = 'qwen' if kind.startswith('qwen') else 'smolvlm' if kind == 'idefics3' else kind
    settings, processor = globals()[f'_{name}'](kind)
    settings['text_config'] = dict(settings['text_config'], vocab_size=len(processor.tokenizer))
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.for_model(kind, **settings))
    for weight in model.parameters():  # large enough for the frames and their places to matter
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1) / 2, std=0.15)
    model.generation_config = hf.GenerationConfig(eos_token_id=processor.tokenizer.eos_token_id)
    model.to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
