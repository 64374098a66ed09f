"""One tiny LLaVA, saved as each of its users has it."""

import json
import shutil

import huggingface_hub.utils
import numpy as np
import pytest
import torch
import transformers
from mmengine.logging import HistoryBuffer
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from hopmm import HoPInferencer, UserError
from hopmm.errors import HopmmWarning
from hopmm.models.checkpoints.folder import save_checkpoint
from hopmm.models.llms.templates import build_byte_tokenizer
from hopmm.models.runtime.building import build_model
from tests.helpers import build, mixed_batch

LAYERS = dict(num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
TOWER = dict(LAYERS, hidden_size=16, image_size=32, patch_size=8)
TEXT = dict(LAYERS, hidden_size=32, vocab_size=320, initializer_range=0.3)


def prefixed(prefix, tensors):
    return {prefix + name: tensor.clone() for name, tensor in tensors.items()}


def write(folder, config, tensors, as_bin=False):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / 'config.json').write_text(json.dumps(config))
    build_byte_tokenizer().save_pretrained(folder)
    if not as_bin:
        save_file(tensors, folder / 'model.safetensors')
        return
    files = {name: f'pytorch_model-{number % 2}.bin' for number, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / 'pytorch_model.bin.index.json').write_text(json.dumps({'weight_map': files}))


@pytest.fixture(scope='module')
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp('llava')
    torch.manual_seed(0)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)).half().state_dict()
    clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**TOWER)).half().state_dict()
    clip = {f'vision_model.{name.removeprefix("vision_model.")}': t for name, t in clip.items()}
    mlp = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 32))
    mlp = mlp.half().state_dict()
    text, tower = dict(TEXT, model_type='llama'), dict(TOWER, model_type='clip_vision_model')

    whole_clip = {
        **prefixed('', clip),
        'logit_scale': torch.ones(()),
        'text_model.x': torch.ones(1),
    }
    write(root / 'clip', dict(model_type='clip', vision_config=tower), whole_clip)
    write(root / 'vicuna', text, {name: 2 * tensor for name, tensor in llama.items()})
    renamed = {n.replace('0.', 'linear_1.').replace('2.', 'linear_2.'): t for n, t in mlp.items()}
    write(
        root / 'hf',
        dict(model_type='llava', text_config=text, vision_config=tower),
        prefixed('language_model.', llama)
        | prefixed('vision_tower.', clip)
        | prefixed('multi_modal_projector.', renamed),
    )
    config = dict(TEXT, model_type='llava', architectures=['LlavaLlamaForCausalLM'])
    config['mm_vision_tower'] = str(root / 'clip')
    original = prefixed('', llama) | prefixed('model.mm_projector.', mlp)
    original['model.layers.0.self_attn.rotary_emb.inv_freq'] = torch.ones(8)
    write(root / 'original', config, original, as_bin=True)
    write(root / 'resaved', config, original | prefixed('model.vision_tower.vision_tower.', clip))

    xtuner = prefixed('llm.', llama) | prefixed('projector.model.', mlp)
    history = {'log_scalars': {'loss': HistoryBuffer([1.0], [1])}, 'array': np.ones(2)}
    tensors = xtuner | prefixed('visual_encoder.', clip)
    torch.save({'state_dict': tensors, 'message_hub': history}, root / 'iter_1.pth')
    write(root / 'converted', text, prefixed('', llama))
    write(root / 'converted' / 'projector', {'model_type': 'projector'}, prefixed('model.', mlp))
    return root


def parts(root, encoder, adapter=None, llm=None, **llm_options):
    return dict(
        type='HoP',
        encoder=dict(type='CLIPEncoder', pretrained=str(root / encoder)),
        adapter=dict(type='MLPAdapter', pretrained=str(root / (adapter or encoder))),
        llm=dict(
            type='HFCausalLM', pretrained=str(root / (llm or adapter or encoder)), **llm_options
        ),
    )


@pytest.mark.parametrize('layout', ['original', 'resaved', 'pth', 'converted', 'projector'])
def test_each_layout_gives_llava_hfs_logits(saved, layout):
    cfg = {
        'pth': parts(saved, 'iter_1.pth', architecture=str(saved / 'vicuna'), template='vicuna_v1'),
        'converted': parts(saved, 'clip', 'converted', template='vicuna_v1'),
        'projector': parts(saved, 'clip', 'converted/projector', 'converted', template='vicuna_v1'),
    }.get(layout, parts(saved, layout))
    if layout == 'pth':
        with pytest.raises(UserError, match='holds weights alone; name the model'):
            build(cfg)
        cfg['encoder']['architecture'] = str(saved / 'clip')
    assert_close(build(cfg)(mixed_batch()), build(parts(saved, 'hf'))(mixed_batch()))


@pytest.mark.parametrize(
    ('layout', 'name'),
    [
        ('hf', 'resampler.weight'),
        ('hf', 'multi_modal_projector.linear_3.weight'),
        ('resaved', 'model.mm_projector.4.weight'),
        ('resaved', 'model.resampler.weight'),
    ],
)
def test_a_tensor_that_no_part_takes_is_named(saved, tmp_path, layout, name):
    path = shutil.copytree(saved / layout, tmp_path / layout) / 'model.safetensors'
    save_file(prefixed('', load_file(path)) | {name: torch.ones(2)}, path)
    with pytest.raises(UserError, match=f'nothing takes .*{name.split(".", 1)[-1]}'):
        build(parts(tmp_path, layout))


def test_a_pickle_runs_no_code(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(tmp_path / 'ran'))

    content = torch.load(saved / 'iter_1.pth', weights_only=False)
    torch.save({**content, 'meta': Trap()}, tmp_path / 'trap.pth')
    build(parts(saved, 'hf') | {'adapter': adapter_of(tmp_path / 'trap.pth')})
    assert not (tmp_path / 'ran').exists()


def adapter_of(source):
    return dict(type='MLPAdapter', pretrained=str(source), allow_mismatch=True)


DINOV2 = dict(
    type='DINOv2Encoder', pretrained=None, image_size=32, architecture=dict(TOWER, mlp_ratio=2)
)


@pytest.mark.parametrize('layout', ['hf', 'original', 'converted'])
def test_an_adapter_refuses_another_encoder_or_llm_of_its_width(saved, layout):
    cfg = parts(saved, 'clip', layout) | {'encoder': DINOV2}
    with pytest.raises(UserError, match=r'model\.encoder is a DINOv2Encoder.*allow_mismatch=True'):
        build(cfg)
    with pytest.raises(
        UserError, match=r'its own LLM, and model\.llm is a HFCausalLM from .*vicuna'
    ):
        build(parts(saved, 'hf', layout, 'vicuna'))
    assert build(cfg | {'adapter': adapter_of(saved / layout)})(mixed_batch()).isfinite().all()


def test_a_copy_in_a_folder_of_another_name_is_known_by_its_weights(saved):
    mixed = build(parts(saved, 'clip', 'hf', 'resaved'))
    assert_close(mixed(mixed_batch()), build(parts(saved, 'hf'))(mixed_batch()))


COMMIT = 'a' * 40
never_warns = pytest.mark.filterwarnings('error::hopmm.errors.HopmmWarning')


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty Hub cache, used offline. The result puts a folder in it under a Hub id."""
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_CACHE', str(tmp_path / 'hub'))
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)
    # transformers 4 copies both settings at import, and huggingface_hub 0.x caches its session.
    for name, value in {
        'TRANSFORMERS_CACHE': str(tmp_path / 'hub'),
        '_is_offline_mode': True,
    }.items():
        monkeypatch.setattr(transformers.utils.hub, name, value, raising=False)
    reset_sessions = getattr(huggingface_hub.utils, 'reset_sessions', lambda: None)
    reset_sessions()

    def add(repo_id, folder, without=()):
        repo = tmp_path / 'hub' / f'models--{repo_id.replace("/", "--")}'
        (repo / 'refs').mkdir(parents=True)
        (repo / 'refs/main').write_text(COMMIT)
        ignore = shutil.ignore_patterns(*without)
        return shutil.copytree(folder, repo / 'snapshots' / COMMIT, ignore=ignore)

    yield add
    reset_sessions()


def llava_built_on(tower, saved, tmp_path, encoder):
    """The config of an original LLaVA whose `mm_vision_tower` is `tower`."""
    file = shutil.copytree(saved / 'original', tmp_path / 'llava', dirs_exist_ok=True)
    file /= 'config.json'
    file.write_text(json.dumps(json.loads(file.read_text()) | {'mm_vision_tower': tower}))
    return parts(tmp_path, encoder, 'llava')


@never_warns
def test_a_folder_is_judged_by_its_weights_and_not_by_its_name(saved, tmp_path, hub):
    hub('org/llava', saved / 'hf')
    shutil.copytree(saved / 'vicuna', tmp_path / 'llava')
    cfg = parts(saved, 'clip', 'hf', 'resaved')
    cfg['adapter']['pretrained'] = 'org/llava'
    build(cfg)
    cfg['llm']['pretrained'] = str(tmp_path / 'llava')
    with pytest.raises(UserError, match='its own LLM'):
        build(cfg)


@pytest.mark.parametrize('tower', ['org/clip', '/on/another/machine/clip'])
def test_offline_a_local_copy_of_the_tower_loads_with_a_warning(saved, tmp_path, hub, tower):
    with pytest.warns(HopmmWarning, match=f'encoder of {tower}, whose weights cannot be read'):
        model = build(llava_built_on(tower, saved, tmp_path, saved / 'clip'))
    assert_close(model(mixed_batch()), build(parts(saved, 'hf'))(mixed_batch()))


def test_offline_what_is_recorded_still_refuses_another_tower(saved, tmp_path, hub):
    config = hub('org/wide', saved / 'clip', without=['*.safetensors']) / 'config.json'
    config.write_text(config.read_text().replace('"patch_size": 8', '"patch_size": 4'))
    for tower in ('org/wide', 'openai/clip-vit-large-patch14-336'):
        with pytest.raises(UserError, match=f'the tower of {tower}'):
            build(llava_built_on(tower, saved, tmp_path, saved / 'clip'))
    hub('org/other', saved / 'clip')
    cfg = llava_built_on('org/clip', saved, tmp_path, 'unused')
    cfg['encoder']['pretrained'] = 'org/other'
    with pytest.raises(UserError, match='the tower of org/clip'):
        build(cfg)


@never_warns
def test_a_snapshot_in_a_hub_cache_is_known_without_the_originals_weights(saved, tmp_path, hub):
    snapshot = tmp_path / 'another-cache/models--org--clip/snapshots' / COMMIT
    shutil.copytree(saved / 'clip', snapshot)
    build(llava_built_on('org/clip', saved, tmp_path, snapshot))


def test_a_checkpoints_adapter_has_learnt_its_neighbours(saved, tmp_path):
    cfg = parts(saved, 'hf') | {'encoder': DINOV2}
    model = build(cfg, for_checkpoint=True)
    save_checkpoint(tmp_path / 'c', model, {'config': {'model': cfg, 'precision': 'fp32'}})
    assert_close(
        HoPInferencer(tmp_path / 'c', device='cpu').model(mixed_batch()), model(mixed_batch())
    )


def test_in_bf16_an_llm_that_does_not_train_is_held_in_bf16(saved):
    def dtypes(cfg, **options):
        model = build_model(cfg, 'cpu', 'bf16', **options)
        expected = build(cfg)(mixed_batch())
        assert (model(mixed_batch()).float() - expected).norm() < 0.1 * expected.norm()
        assert all(buffer.dtype == torch.float32 for buffer in model.llm.buffers())
        return {weight.dtype for weight in model.llm.parameters()}

    assert dtypes(parts(saved, 'hf')) == {torch.float32}
    assert dtypes(parts(saved, 'hf'), for_training=False) == {torch.bfloat16}
    assert dtypes(parts(saved, 'hf', freeze=True)) == {torch.bfloat16}


def test_pooling_averages_the_adapted_patches(saved):
    cfg = parts(saved, 'hf')
    whole = build(cfg).embed_frames(mixed_batch()).values.unflatten(1, (2, 2, 2, 2))
    cfg['adapter']['pool_to'] = 2
    pooled = build(cfg).embed_frames(mixed_batch())
    assert_close(pooled.values, whole.mean((2, 4)).flatten(1, 2))
    assert pooled.grids[0] == (2, 2)
