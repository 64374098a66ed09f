"""The hints and encoders beside the paper's defaults, each against its source's own outputs."""

import shutil
from importlib import import_module

import pytest
import torch
import transformers
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.registry import DefaultScope
from torch.nn.functional import normalize
from torch.testing import assert_close

from hopmm import UserError
from hopmm.config.loading import load_config
from hopmm.models import (
    CLIPQuestion,
    DINOv2Affinity,
    GroundingDINOSemantic,
    MMPretrainAffinity,
    OpenMMLabSemantic,
)
from hopmm.models.llms.templates import build_byte_tokenizer
from hopmm.models.pretrained.modules import load_pretrained
from hopmm.models.pretrained.openmmlab import read_model_config
from hopmm.models.tiny import shrink
from hopmm.registry import MODELS
from hopmm.structures import Context, View
from hopmm.utils.compat.mmengine_pickles import load_pickled
from hopmm.utils.compat.openmmlab import import_toolbox
from tests.helpers import PAPER_PARTS, build, frame, mixed_batch, tiny_model
from tests.models.test_hints import normalised, run_alone
from tests.pretrained import DINOV2, downloaded

VIT = dict(embed_dims=16, num_layers=1, num_heads=2, feedforward_channels=32)
BACKBONES = [
    dict(type='VisionTransformer', arch=VIT, img_size=64, patch_size=8),
    dict(type='ResNet', depth=18, base_channels=4, stem_channels=4),
    dict(type='ConvNeXt', arch=dict(depths=[1] * 4, channels=[8] * 4)),
    dict(
        type='SwinTransformer',
        arch=dict(embed_dims=8, depths=[1, 1], num_heads=[1, 1]),
        out_indices=[1],
        window_size=4,
    ),
]


def save_pth(path, tensors):
    torch.save({'state_dict': tensors, 'message_hub': {'loss': HistoryBuffer([1.0], [1])}}, path)
    return str(path)


def test_a_published_checkpoint_is_no_zip_and_still_runs_no_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return shutil.rmtree, (str(tmp_path),)

    content = {
        'state_dict': {'weight': torch.arange(3.0)},
        'meta': {'dataset_meta': {'classes': ('car',)}, 'hook': Planted()},
        'message_hub': {'loss': HistoryBuffer([1.0], [1])},
    }
    torch.save(content, tmp_path / 'a.pth', _use_new_zipfile_serialization=False)
    loaded = load_pickled(tmp_path / 'a.pth')
    assert loaded['state_dict']['weight'].tolist() == [0, 1, 2]
    assert loaded['meta']['dataset_meta'] == {'classes': ('car',)}
    assert (tmp_path / 'a.pth').exists()


def test_similarity_is_the_real_dinov2s_cosine_matrix_through_a_linear_layer():
    folder, picture, view = downloaded(DINOV2), frame(0, 112, 112), View('stretch', 336, 14)
    tokens = normalize(run_alone(DINOv2Affinity(folder, image_size=336), picture, view), dim=-1)
    hint = DINOv2Affinity(folder, image_size=336, similarity=True, visual_width=8)
    assert_close(run_alone(hint, picture, view), hint.embed(tokens @ tokens.T), atol=1e-4, rtol=0)


@pytest.mark.parametrize('backbone', BACKBONES, ids=lambda cfg: cfg['type'])
def test_affinity_from_a_classifiers_backbone(backbone, tmp_path):
    maps = {
        'VisionTransformer': {'out_type': 'featmap'},
        'ConvNeXt': {'gap_before_final_norm': False},
    }
    settings = backbone | maps.get(backbone['type'], {})
    peer = getattr(import_toolbox('mmpretrain'), settings.pop('type'))(**settings)
    peer.init_weights()
    peer.eval()
    tensors = {f'backbone.{name}': tensor for name, tensor in peer.state_dict().items()}
    path = save_pth(tmp_path / 'a.pth', tensors | {'head.fc.weight': torch.ones(2)})
    picture = frame(0, 64, 64)
    expected = peer(normalised(picture))[-1][0]
    view = View('stretch', 64, 64 // expected.shape[-1])
    tokens = run_alone(MMPretrainAffinity(backbone, path, image_size=64), picture, view)
    assert_close(tokens, expected.flatten(1).T, atol=1e-4, rtol=1e-4)
    with torch.device('meta'):
        assert MMPretrainAffinity(backbone, path, image_size=64).out_width == len(expected)

    name = next(name for name in tensors if name.endswith('weight'))
    save_pth(tmp_path / 'a.pth', {key: tensors[key] for key in tensors if key != name})
    with pytest.raises(UserError, match=f'it lacks {name.removeprefix("backbone.")}'):
        run_alone(MMPretrainAffinity(backbone, path, image_size=64), picture)


def slimmed(node):
    """A toolbox's own config, with few layers and a narrow ResNet."""
    if isinstance(node, list):
        return list(map(slimmed, node))
    if not isinstance(node, dict):
        return node
    node = {key: slimmed(value) for key, value in node.items() if key != 'init_cfg'}
    if node.get('type') == 'ResNet':
        node['base_channels'] = node['stem_channels'] = 4
    if isinstance(node.get('in_channels'), list):
        node['in_channels'] = [width // 16 for width in node['in_channels']]
    return node | {k: n for k, n in (('num_layers', 2), ('num_queries', 20)) if k in node}


@pytest.mark.parametrize(
    'name',
    [
        'mmdet::detr/detr_r50_8xb2-150e_coco.py',
        'mmdet::deformable_detr/deformable-detr-refine-twostage_r50_16xb2-50e_coco.py',
        'mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py',
        'mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco-panoptic.py',
        'mmseg::mask2former/mask2former_r50_8xb2-90k_cityscapes-512x1024.py',
        'mmseg::maskformer/maskformer_r50-d32_8xb2-160k_ade20k-512x512.py',
    ],
    ids=lambda name: name.partition('/')[0],
)
def test_semantic_from_a_toolboxs_model_has_its_most_confident_labels(name, tmp_path):
    toolbox, cfg = name.partition('::')[0], slimmed(read_model_config(name))
    import_toolbox(toolbox)
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(toolbox):
        peer = MODELS.build(ConfigDict(cfg))
        peer.init_weights()
    peer.eval()
    hint = OpenMMLabSemantic(cfg, save_pth(tmp_path / 'a.pth', peer.state_dict()), 5, (64, 96))
    picture = frame(0, 64, 96)
    tokens = run_alone(hint, picture)

    structures = import_module(f'{toolbox}.structures')
    kind = structures.DetDataSample if toolbox == 'mmdet' else structures.SegDataSample
    bgr = torch.tensor(picture.pixels).permute(2, 0, 1).flip(0)
    data = {
        'inputs': [bgr],
        'data_samples': [
            kind(metainfo=dict.fromkeys(('img_shape', 'batch_input_shape'), (64, 96)))
        ],
    }
    pixels, samples = peer.data_preprocessor(data).values()
    with torch.no_grad():
        if toolbox == 'mmdet':
            logits = peer(pixels, samples)[0][-1][0]
        else:
            logits = peer.decode_head(peer.extract_feat(pixels), samples)[0][-1][0]
    uses_sigmoid = 'deformable' in name or 'dino' in name
    confidence, labels = (logits.sigmoid() if uses_sigmoid else logits.softmax(-1)[:, :-1]).max(-1)
    best = confidence.topk(5).indices
    queries = tokens - hint.label_embedding(labels[best])
    classifier = hint.queries.classifiers[1 if uses_sigmoid else 0]
    normed = queries if hint.queries.norm is None else hint.queries.norm(queries)
    assert_close(classifier(normed), logits[best], atol=2e-3, rtol=1e-3)


def test_a_model_without_queries_is_refused():
    cfg = slimmed(read_model_config('mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'))
    with pytest.raises(UserError, match='RetinaNet has no queries'):
        OpenMMLabSemantic(cfg, None)


def test_grounding_dino_scores_each_class_by_its_own_words(tmp_path):
    cfg = shrink(load_config('hop-groundingdino_llava-1.5-7b_lingoqa').model)
    peer = build(cfg).hints.semantic.teacher.model
    peer.save_pretrained(tmp_path)
    words = [f'[unused{number}]' for number in range(1100)]
    words[100:103], words[1012:1016] = ['[UNK]', '[CLS]', '[SEP]'], ['.', 'car', 'traffic', 'light']
    (tmp_path / 'vocab.txt').write_text('\n'.join(words))
    (tmp_path / 'tokenizer_config.json').write_text('{"tokenizer_class": "BertTokenizer"}')
    text = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        'car. traffic light.', return_tensors='pt'
    )

    hint = GroundingDINOSemantic(
        str(tmp_path), classes=['Car', 'traffic light'], top_k=5, image_size=(128, 128)
    )
    picture = frame(0, 128, 128)
    tokens, output = run_alone(hint, picture), peer(normalised(picture), **text)
    scores = output.logits[0].sigmoid()
    confidence, labels = torch.stack([scores[:, 1], scores[:, 3:5].amax(1)]).max(0)
    best = confidence.topk(5).indices
    expected = output.last_hidden_state[0, best] + hint.label_embedding(labels[best])
    assert_close(tokens, expected, atol=1e-4, rtol=1e-4)


def test_without_the_label_embedding_a_token_is_its_query():
    plain = dict(type='Mask2FormerSemantic', label_embedding=False)
    model = tiny_model(PAPER_PARTS, hints={'semantic': plain})
    context = Context(model.encoder.view, torch.device('cpu'), {'frames': [frame(0)]})
    queries = model.hints.semantic.extract(context)['queries'][0]
    assert torch.equal(run_alone(model.hints.semantic, frame(0)), queries)
    assert not any(parameter.requires_grad for parameter in model.hints.parameters())


def test_question_from_clips_text_encoder_loses_no_word(tmp_path):
    layers = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    text = dict(layers, vocab_size=320, max_position_embeddings=10)
    vision = dict(layers, image_size=16, patch_size=8)
    peer = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    peer.eval().save_pretrained(tmp_path)
    tokenizer = build_byte_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    hint = CLIPQuestion(str(tmp_path))
    load_pretrained(hint)
    context = Context(
        View('pad', 8, 8), torch.device('cpu'), {'questions': ['Go?', 'Is </s> red?']}
    )
    tokens = hint.eval()(hint.extract(context), context)
    expected = peer.text_model(torch.tensor([tokenizer.encode('<s>Go?</s>')])).last_hidden_state[0]
    assert_close(tokens.values[0][tokens.mask[0]], expected)
    assert tokens.mask[1].sum() == len('Is </s> red?') + 2 * 2


@pytest.mark.parametrize(
    ('key', 'part'),
    [
        ('encoder', dict(type='DINOv2Encoder')),
        ('encoder', dict(type='SigLIPEncoder')),
        ('encoder', dict(type='MMPretrainEncoder', architecture=BACKBONES[1], pretrained=None)),
        (
            'hints.affinity',
            dict(type='MMPretrainAffinity', architecture=BACKBONES[2], pretrained=None),
        ),
        ('hints.semantic', dict(type='DETRSemantic')),
        ('hints.question', dict(type='CLIPQuestion')),
        ('fusion', dict(type='SequentialCrossAttention', attend_to_visual=True)),
        ('adapter', dict(type='PixelShuffleAdapter')),
        ('adapter', dict(type='PatchMergerAdapter')),
        ('llm', dict(type='HFCausalLM', pretrained='Qwen/Qwen2-0.5B-Instruct', template='qwen2')),
    ],
    ids=lambda value: value['type'] if isinstance(value, dict) else value,
)
def test_a_swap_is_one_edit(key, part):
    cfg = load_config('hop_llava-1.5-7b_lingoqa', {f'model.{key}': {'_delete_': True, **part}})
    model = build(shrink(cfg.model)).train()
    assert type(model.get_submodule(key)).__name__ == part['type']
    model(mixed_batch(), mode='loss')['loss'].backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
