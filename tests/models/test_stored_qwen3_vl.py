import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from hopmm.config.loading import load_config
from hopmm.config.migrations import stored_qwen3_vl_parts
from hopmm.models.llms.templates import build_byte_tokenizer
from hopmm.models.tiny import shrink
from hopmm.structures import Frame, NativeView, Sample
from tests.apis.test_export import QWEN3_VL_PARTS
from tests.helpers import FUSIONS, build, frame, mixed_batch, needs_qwen3_vl, tiny_model
from tests.models.test_parity import assert_same, ids_of

pytestmark = needs_qwen3_vl
PIXELS = dict(min_pixels=64 * 64, max_pixels=128 * 160)


@pytest.mark.parametrize('tied', [False, True])
def test_without_hints_it_is_transformers_model(tmp_path, tied):
    tokenizer = build_byte_tokenizer()
    tokenizer.add_tokens(['<|image_pad|>'], special_tokens=True)
    tiny = shrink(bare := dict(QWEN3_VL_PARTS, hints=None, fusion=None))
    config = transformers.Qwen3VLConfig(
        vision_config=dict(tiny['encoder']['architecture'], out_hidden_size=48),
        text_config=dict(tiny['llm']['architecture'], num_hidden_layers=3),
        image_token_id=tokenizer.convert_tokens_to_ids('<|image_pad|>'),
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    peer = transformers.Qwen3VLForConditionalGeneration(config).eval()
    for parameter in peer.parameters():  # large enough for the picture and its places to matter
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1) / 2, std=0.2)
    peer.save_pretrained(tmp_path, max_shard_size='500KB')
    tokenizer.save_pretrained(tmp_path)
    cfg = {key: dict(bare[key], pretrained=str(tmp_path)) for key in ('encoder', 'adapter', 'llm')}
    model = build({**bare, **cfg, 'encoder': cfg['encoder'] | PIXELS})

    frames = [frame(0, 72, 200), frame(1, 320, 160), frame(2, 24, 32)]
    sample = Sample('Why?', frames, ['A bus.'], history=[('Stop?', 'Yes.')])
    pil = getattr(transformers, 'Qwen2VLImageProcessorPil', transformers.Qwen2VLImageProcessor)
    processor = pil(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3, **PIXELS)
    pixels = processor([Image.fromarray(f.pixels) for f in frames], return_tensors='pt')
    pictures = ''.join(
        f'<|vision_start|>{"<|image_pad|>" * (int(grid.prod()) // 4)}<|vision_end|>'
        for grid in pixels.image_grid_thw
    )
    text = (
        f'<|im_start|>user\n{pictures}Stop?<|im_end|>\n<|im_start|>assistant\nYes.<|im_end|>\n'
        '<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n'
    )
    ids = ids_of(tokenizer, text), ids_of(tokenizer, text + 'A bus.<|im_end|>')

    def token_types(ids):
        return {'mm_token_type_ids': (ids == config.image_token_id).int()}

    assert_same(model, sample, peer, tokenizer, *ids, '<|im_end|>', token_types, **pixels)
    assert len(model.measure(sample, False, {}).ids) == ids[0].shape[1]


@given(st.integers(8, 1500), st.integers(8, 1500))
def test_a_frame_gets_the_size_that_qwens_processor_gives_it(height, width):
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    picture = Frame(torch.empty(height, width, 3, dtype=torch.uint8).numpy())
    assert NativeView('stretch', 32, 16, **PIXELS).shape(picture) == smart_resize(
        height, width, 32, **PIXELS
    )


@pytest.mark.parametrize('fusion', FUSIONS)
def test_with_hints_frames_of_many_sizes_do_not_disturb_each_other(fusion):
    model = tiny_model(QWEN3_VL_PARTS, fusion=dict(type=fusion))
    samples = [*mixed_batch(), Sample('Far?', [frame(5, 96, 160)], ['No.'])]
    alone = torch.cat([model([sample]) for sample in samples])
    assert_close(model(samples), alone, atol=1e-4, rtol=1e-4)
    answers = [model([sample], mode='predict', max_new_tokens=3)[0] for sample in samples]
    assert model(samples, mode='predict', max_new_tokens=3) == answers

    model.train()(samples[1:2], mode='loss')['loss'].backward()  # no frames
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_the_deeper_features_pass_the_fusion_by():
    model = tiny_model(QWEN3_VL_PARTS)
    fused = model.embed_frames(mixed_batch())
    model.fusion = None
    plain = model.embed_frames(mixed_batch())
    assert torch.equal(fused.side, plain.side) and not torch.allclose(fused.values, plain.values)


def test_a_run_from_stored_parts_takes_only_the_parts_and_keeps_its_own_settings():
    stored = {key: dict(QWEN3_VL_PARTS[key], pretrained='old') for key in ('encoder', 'adapter')}
    stored['llm'] = dict(type='Qwen3VLLM', pretrained='old', freeze=True, quantize='nf4')
    changes = {'model.base': 'moved', 'model.processor.size.longest_edge': 2**20}
    assert stored_qwen3_vl_parts(load_config('qwen3-vl-2b_lingoqa', changes).model, stored) == dict(
        base=None,
        processor=None,
        encoder=dict(type='Qwen3VLEncoder', pretrained='moved', max_pixels=2**20),
        adapter=dict(type='PatchMergerAdapter', pretrained='moved'),
        llm=dict(type='Qwen3VLLM', pretrained='moved', recompute=True),
    )
