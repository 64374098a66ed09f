import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hopmm import HoPInferencer, UserError
from hopmm.models.checkpoints import folder as folder_module
from hopmm.models.checkpoints.folder import Checkpoint, save_checkpoint
from hopmm.models.pretrained.hub import read_config
from hopmm.models.tiny import shrink
from hopmm.registry import MODELS
from tests.helpers import PAPER_PARTS, SMALL_PARTS, build, mixed_batch, tiny_model, wake_fusion


def save_sources(folder, seed=0):
    model = tiny_model(seed=seed)
    model.encoder.tower.model.save_pretrained(folder / 'encoder')
    model.hints.affinity.teacher.model.save_pretrained(folder / 'affinity')
    model.llm.lm.model.save_pretrained(folder / 'llm')
    model.llm.tokenizer.save_pretrained(folder / 'llm')
    return folder


def config_from(sources, **llm):
    cfg = shrink(SMALL_PARTS)
    cfg['encoder'] = dict(type='SigLIPEncoder', pretrained=str(sources / 'encoder'))
    cfg['hints']['affinity'].update(pretrained=str(sources / 'affinity'), architecture=None)
    cfg['llm'] = {'type': 'HFCausalLM', 'pretrained': str(sources / 'llm'), **llm}
    return cfg


@pytest.fixture
def sources(tmp_path):
    return save_sources(tmp_path / 'sources')


def train_a_little(model):
    wake_fusion(model).train()(mixed_batch(), mode='loss')['loss'].backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model.eval()


@pytest.mark.parametrize('parts', [SMALL_PARTS, PAPER_PARTS], ids=['small', 'paper'])
def test_saving_and_loading_gives_the_same_logits(tmp_path, parts):
    saved, other = train_a_little(tiny_model(parts)), tiny_model(parts, seed=1)
    assert not torch.allclose(other(mixed_batch()), saved(mixed_batch()))  # and fills its cache
    save_checkpoint(tmp_path / 'c', saved, {})
    Checkpoint.open(tmp_path / 'c').load_into(other)
    saved.feature_cache.clear()
    assert torch.equal(other(mixed_batch()), saved(mixed_batch()))


def test_frozen_weights_from_a_file_are_stored_as_a_fingerprint(tmp_path, sources):
    saved = train_a_little(build(config_from(sources, freeze_embeddings=True)))
    save_checkpoint(tmp_path / 'c', saved, {})
    names = ' '.join(load_file(tmp_path / 'c' / 'model.safetensors'))
    assert not any(part in names for part in ('encoder.tower', 'affinity.teacher', 'embed_tokens'))
    assert 'semantic.teacher' in names  # it came from no file

    moved = shutil.move(sources, tmp_path / 'moved')
    loaded = build(config_from(moved, freeze_embeddings=True), seed=1)
    Checkpoint.open(tmp_path / 'c').load_into(loaded)
    assert torch.allclose(loaded(mixed_batch()), saved(mixed_batch()), atol=1e-5)

    stranger = build(config_from(save_sources(tmp_path / 'other', seed=1)))
    with pytest.raises(UserError, match=r'other frozen weights in encoder\.tower'):
        Checkpoint.open(tmp_path / 'c').load_into(stranger)


def test_weights_that_were_trained_and_then_frozen_are_not_lost(tmp_path, sources):
    first = train_a_little(build(config_from(sources)))
    save_checkpoint(tmp_path / 'first', first, {})
    second, third = (build(config_from(sources, freeze=True), seed) for seed in (1, 2))
    Checkpoint.open(tmp_path / 'first').load_into(second)
    save_checkpoint(tmp_path / 'second', second, {})
    Checkpoint.open(tmp_path / 'second').load_into(third)
    assert torch.allclose(third(mixed_batch()), first(mixed_batch()), atol=1e-5)


def test_tied_embeddings_stay_tied(tmp_path):
    cfg = shrink(SMALL_PARTS)
    cfg['llm']['architecture']['tie_word_embeddings'] = True
    saved, loaded = train_a_little(build(cfg)), build(cfg, seed=1)
    save_checkpoint(tmp_path / 'c', saved, {})
    Checkpoint.open(tmp_path / 'c').load_into(loaded)
    assert loaded.llm.lm.model.lm_head.weight is loaded.llm.lm.model.model.embed_tokens.weight
    assert torch.allclose(loaded(mixed_batch()), saved(mixed_batch()), atol=1e-5)


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (dict(hints=None, fusion=None), 'no place for fusion'),
        (
            dict(hints={**SMALL_PARTS['hints'], 'more': dict(type='LLMQuestion')}),
            'lacks fusion.*more',
        ),
        (
            dict(hints={**SMALL_PARTS['hints'], 'question': dict(type='DINOv2Affinity')}),
            'lacks hints',
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, changes, message):
    save_checkpoint(tmp_path / 'c', tiny_model(), {})
    with pytest.raises(UserError, match=f'does not fit.*{message}'):
        Checkpoint.open(tmp_path / 'c').load_into(tiny_model(**changes))


def test_changes_that_the_tensors_do_not_show_are_reported(tmp_path):
    cfg = shrink({**SMALL_PARTS, 'fusion': dict(type='ParallelCrossAttention')})
    save_checkpoint(tmp_path / 'c', build(cfg), {'config': {'model': cfg}})
    cfg['hints']['semantic']['top_k'] = 4
    with pytest.warns(UserWarning, match=r'settings: model\.hints\.semantic\.top_k was not set'):
        Checkpoint.open(tmp_path / 'c').load_into(build(cfg), cfg)
    cfg['fusion']['type'] = 'SequentialCrossAttention'
    with pytest.raises(UserError, match=r'fusion\.type was ParallelCrossAttention'):
        Checkpoint.open(tmp_path / 'c').load_into(build(cfg), cfg)


def test_a_newer_format_or_a_cut_file_is_refused(tmp_path):
    model = tiny_model()
    save_checkpoint(tmp_path / 'c', model, {})
    weights, meta = tmp_path / 'c' / 'model.safetensors', tmp_path / 'c' / 'meta.json'
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match=r'model\.safetensors is damaged'):
        Checkpoint.open(tmp_path / 'c').load_into(model)
    meta.write_text(json.dumps({'format_version': 4}))
    with pytest.raises(UserError, match='format version 4'):
        Checkpoint.open(tmp_path / 'c')


def test_a_failed_save_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    model = tiny_model()
    save_checkpoint(tmp_path / 'c', model, {'iter': 1})

    def full_disk(tensors, path):
        path.write_bytes(b'half')
        raise OSError(28, 'No space left on device')

    monkeypatch.setattr(folder_module, 'save_file', full_disk)
    with pytest.raises(UserError, match='No space left'):
        save_checkpoint(tmp_path / 'c', model, {'iter': 2})
    model.adapter.projector.model.weight.data[0, 0] = torch.nan
    with pytest.raises(UserError, match='NaN or infinity in adapter'):
        save_checkpoint(tmp_path / 'c', model, {'iter': 3})
    assert [path.name for path in tmp_path.iterdir()] == ['c']
    assert Checkpoint.open(tmp_path / 'c').meta['iter'] == 1
    Checkpoint.open(tmp_path / 'c').load_into(model)


@pytest.mark.parametrize(
    ('edit', 'message'),
    [
        (lambda tensors: tensors.pop('model.norm.weight'), r'lacks model\.norm\.weight'),
        (lambda tensors: tensors.update({'model.extra': torch.ones(1)}), r'takes model\.extra'),
        (lambda tensors: tensors.update({'model.norm.weight': torch.ones(1)}), 'does not fit'),
    ],
)
def test_pretrained_weights_are_never_left_random_or_unused(sources, edit, message):
    path = sources / 'llm' / 'model.safetensors'
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)
    with pytest.raises(UserError, match=f'model.llm: .*{message}'):
        build(config_from(sources))


def test_a_swapped_type_that_keeps_the_old_pretrained_is_named(sources):
    cfg = config_from(sources)
    cfg['hints']['affinity'] = dict(type='DETRSemantic', pretrained=str(sources / 'affinity'))
    with pytest.raises(UserError, match='holds a dinov2 model, not detr'):
        build(cfg)


def test_building_and_loading_are_two_steps(sources):
    weights = sources / 'llm' / 'model.safetensors'
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    weights.unlink()
    model = MODELS.build(config_from(sources))
    assert model.llm.lm.model.lm_head.weight.is_meta
    torch.save(tensors, sources / 'llm' / 'pytorch_model.bin')
    model.init_weights()
    assert torch.equal(model.llm.lm.model.lm_head.weight, tensors['lm_head.weight'])
    trained = train_a_little(model)(mixed_batch())
    model.init_weights()
    assert torch.equal(model(mixed_batch()), trained)


@pytest.mark.parametrize('opening', [Checkpoint.open, read_config])
def test_a_lora_in_place_of_a_model_is_named(tmp_path, opening):
    (tmp_path / 'adapter_config.json').write_text('{"peft_type": "LORA"}')
    with pytest.raises(UserError, match=r'is a LoRA.*merge_and_unload'):
        opening(str(tmp_path))


def test_a_class_that_was_stored_by_its_path_opens_after_its_module_has_moved(tmp_path):
    cfg = shrink(SMALL_PARTS)
    model = build(cfg)
    cfg['encoder']['type'] = 'hopmm.models.encoders.siglip.SigLIPEncoder'
    save_checkpoint(tmp_path / 'c', model, {'config': {'model': cfg, 'precision': 'fp32'}})
    assert torch.equal(HoPInferencer(tmp_path / 'c').model(mixed_batch()), model(mixed_batch()))
