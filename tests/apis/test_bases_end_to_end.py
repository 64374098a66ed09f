"""The commands, on a `base` of each family."""

import json
import re
import shutil
from itertools import product
from unittest.mock import patch

import openai
import pytest
import torch
from mmengine.config import Config
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from hopmm import HoPInferencer, UserError
from hopmm.apis import runs
from hopmm.apis.caching import fill_cache
from hopmm.apis.dry_run import dry_run
from hopmm.apis.export import export
from hopmm.config.loading import load_config
from hopmm.models import VLMEncoder
from hopmm.models.tiny import shrink
from hopmm.models.vlm.llm import VLMLanguageModel
from tests.bases import MAIN, save_base
from tests.engine.launching import FSDP2, on_cpus  # noqa: F401
from tests.helpers import (
    error_of,
    frame,
    logged,
    mixed_batch,
    needs_base,
    output_of,
    read_rows,
    run_options,
    run_program,
    said,
    write_rows,
)
from tests.peer import Peer
from tests.serving.running import serving, user
from tests.serving.test_api import chat, text_of

pytestmark = needs_base
LABEL = '{camera}, {time:.1f} s:'
WHOLE = {'model.llm.lora': None, 'model.encoder.freeze': False}
RECIPES = {'custom': WHOLE, 'hop_custom': {'model.encoder.lora': dict(r=2)}}


def quick_and_slow(kinds, *quick):
    marked = [pytest.param(k, marks=[] if k in quick else pytest.mark.slow) for k in kinds]
    return pytest.mark.parametrize('kind', marked)


@pytest.fixture
def table(toy_table, tmp_path):
    """7 rows with one, no or two frames."""
    rows = read_rows(toy_table)[:7]
    for index, row in enumerate(rows):
        count = [1, 0, 2, 0][index % 4]
        row['images'] = [str(toy_table.parent / row['images'][0])] * count
        row.update(cameras=['front', 'back'][:count], times=[0, 0.5][:count])
    return write_rows(tmp_path / 'table.jsonl', rows)


def configure(name, base, table, work_dir, options=None):
    """With the real base, and tiny teachers."""
    settings = run_options(table, work_dir) | {
        'train_dataloader.dataset.without_share': 0,
        'train_dataloader.batch_size': 2,
        'train_cfg': dict(max_epochs=1, global_batch_size=4),
        'val_cfg': None,
        'default_hooks.checkpoint.save_best': None,
        'optim_wrapper.optimizer.lr': 1e-2,
    }
    cfg = load_config(name, settings | (options or {}))
    cfg.model = shrink(cfg.model) | {'base': base}
    return cfg


@pytest.mark.parametrize(
    ('kind', 'name'),
    [
        ('qwen3_vl_moe', 'custom'),
        ('gemma3', 'hop_custom'),
        *(
            pytest.param(kind, name, marks=pytest.mark.slow)
            for kind, name in [
                *product([*MAIN, 'gemma4'], RECIPES),
                ('qwen3_5', 'hop-scene_custom'),
            ]
            if (kind, name) not in [('qwen3_vl_moe', 'custom'), ('gemma3', 'hop_custom')]
        ),
    ],
)
def test_it_trains_tests_and_exports(base_folder, kind, name, table, tmp_path):
    options = RECIPES.get(name, {})
    base = shutil.copytree(base_folder(kind), tmp_path / 'base')
    cfg = configure(name, str(base), table, tmp_path / 'run', options)
    checkpoint = runs.train(cfg)
    assert 0 <= runs.test(cfg, checkpoint, allow_leakage=True)['accuracy'] <= 100
    stored = load_file(checkpoint / 'model.safetensors')
    assert any(key.startswith('encoder.') for key in stored) == bool(options)
    assert all('.lora_' in key for key in stored if key.startswith('llm.')) == (options != WHOLE)

    samples, trained = mixed_batch(), HoPInferencer(checkpoint).model
    with torch.no_grad():
        logits = trained(samples)
        assert not torch.allclose(logits, HoPInferencer(base).model(samples).float(), atol=1e-2)
        export(checkpoint, tmp_path / 'export')
        shutil.rmtree(base)
        assert_close(
            HoPInferencer(tmp_path / 'export').model(samples), logits, atol=1e-3, rtol=1e-3
        )
    if name == 'custom':  # the export's base/ is a plain model of transformers
        peer = Peer(tmp_path / 'export' / 'base')
        plain = [peer.logits(each, trained.llm.encode(each, True).answer) for each in samples]
        assert_close(torch.cat(plain), logits, atol=1e-3, rtol=1e-3)


@quick_and_slow(MAIN, 'llava_onevision')
def test_the_cache_and_loader_workers_change_nothing(base_folder, kind, table, tmp_path):
    def config(name, **options):
        return configure('custom', base_folder(kind), table, tmp_path / name, options)

    cached = {'feature_cache.folder': str(tmp_path / 'features')}
    fill_cache(config('fill', **cached))
    runs.train(config('plain'))
    with patch.object(VLMEncoder, '_encode', autospec=True, side_effect=VLMEncoder._encode) as run:
        runs.train(config('cached', **cached, **{'train_dataloader.num_workers': 1}))
    assert run.call_count <= 2  # the spot check, and the blank frame of a batch without any
    assert logged(tmp_path / 'cached') == pytest.approx(logged(tmp_path / 'plain'))

    brighter = {'model.processor.image_mean': [0.1] * 3}
    runs.train(config('other', **cached, **brighter))
    assert logged(tmp_path / 'other') != pytest.approx(logged(tmp_path / 'plain'))


@pytest.mark.slow
@pytest.mark.parametrize(
    ('kind', 'engine'), [*((kind, FSDP2) for kind in MAIN), ('llava_onevision', {})]
)
def test_two_processes_train_as_one_does(base_folder, kind, engine, table, tmp_path):
    options = {**WHOLE, **engine}
    options |= {'train_dataloader.batch_size': 1, 'optim_wrapper.optimizer.lr': 1e-4}
    cfg = configure('custom', base_folder(kind), table, tmp_path / 'one', options)
    cfg.dump(str(tmp_path / 'config.py'))
    runs.train(cfg)
    arguments = tmp_path / 'config.py', 2, '--work-dir', tmp_path / 'two'
    done = run_program('bash', 'tools/dist_train.sh', *arguments)
    assert done.returncode == 0, done.stderr
    for key in ('loss', 'grad_norm'):
        assert logged(tmp_path / 'two', key) == pytest.approx(logged(tmp_path / 'one', key), 1e-3)


@quick_and_slow(MAIN, 'qwen3_5')
def test_the_dry_run_and_tiny_take_the_base_by_its_name(base_folder, kind, table, tmp_path, capsys):
    options = [f'{key}={value}' for key, value in run_options(table, tmp_path).items()]
    options += [f'model.base={base_folder(kind)}', f'model.frame_label={LABEL}', 'val_cfg=None']
    options += ['train_dataloader.dataset.without_share=0', 'train_cfg.max_iters=1']
    options += ['default_hooks.checkpoint.save_best=None']
    report = output_of(capsys, 'train', 'custom', '--dry-run', '--cfg-options', *options)
    assert 'in order' in report and 'activations' in report
    trained = output_of(capsys, 'train', 'hop_custom', '--tiny', '--cfg-options', *options)
    export(trained.strip(), tmp_path / 'export')
    assert HoPInferencer(tmp_path / 'export').model.llm.prompts.labels.template == LABEL

    write_rows(table, [{**row, 'cameras': None} for row in read_rows(table)])
    error = error_of(capsys, 'train', 'custom', '--dry-run', '--cfg-options', *options)
    assert 'table.jsonl, line 1' in error and 'no camera' in error


@quick_and_slow([*MAIN, 'mistral3'], 'gemma3')
def test_ask_serve_and_explain_take_a_plain_folder(
    base_folder, kind, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr('torch.cpu._is_avx512_bf16_supported', lambda: False)  # as the peer runs
    sample, folder, picture = mixed_batch()[0], base_folder(kind), tmp_path / 'frame.png'
    Image.fromarray(sample.frames[0].pixels).save(picture)
    arguments = picture, '-q', sample.question, '--model', folder, '--max-new-tokens', 5
    (result,) = json.loads(output_of(capsys, 'ask', *arguments, '--json'))
    ask = HoPInferencer(folder)
    assert result['answer'] == Peer(folder).answer(sample, 5, ask.model.llm.prompts.stop_ids).answer
    with serving(ask) as url:
        reply = chat(url, user(sample.question, sample.frames[0].pixels), max_tokens=5)
    assert text_of(reply) == result['answer']
    output_of(capsys, 'explain', *arguments, '--out', tmp_path / 'explained.png')
    (shown,) = ask.explain(picture, sample.question, 3).frames
    assert (shown.encoder is None) == (kind == 'mistral3')
    assert bool(shown.llm) == kind.startswith(('qwen', 'gemma'))  # the others tile the frame


def test_cameras_and_times_reach_the_prompt_from_every_door(base_folder, tmp_path, capsys):
    model = dict(type='HoP', base=base_folder('qwen2_5_vl'), frame_label=LABEL, max_new_tokens=1)
    Config(dict(model=model)).dump(config := str(tmp_path / 'labelled.py'))
    pixels, files = frame(0).pixels, [tmp_path / 'a.png'] * 2
    Image.fromarray(pixels).save(files[0])
    ask, labels, prompts = HoPInferencer(config), dict(cameras=['A', 'B'], times=[0, 1.5]), []

    def check_length(llm, sample, prompt, new_tokens):
        prompts.append(llm.decode_prompt(prompt.ids))

    with patch.object(VLMLanguageModel, 'check_length', check_length), serving(ask) as url:
        for call in (
            lambda: ask([pixels] * 2, 'Go?', **labels),
            lambda: ask(files, 'Go?', cameras=('A', 'B'), times=torch.tensor([0, 1.5])),
            lambda: chat(url, user('Go?', pixels, pixels), extra_body=labels),
            lambda: output_of(
                capsys,
                'ask',
                *files,
                '-q',
                'Go?',
                '--model',
                config,
                *['--cameras', 'A', 'B', '--times', '0', '1.5'],
            ),
        ):
            prompts.clear()
            call()
            assert 'A, 0.0 s:<|vision_start|>' in prompts[-1] and '|>B, 1.5 s:<|' in prompts[-1]
        for extra, message in [({}, 'no camera'), (labels | dict(times=[0]), '1 "times" for 2')]:
            with pytest.raises(openai.BadRequestError, match=message):
                chat(url, user('Go?', pixels, pixels), extra_body=extra)
    with pytest.raises(UserError, match='1 "cameras" for 2'):
        ask([pixels] * 2, 'Go?', cameras=['A'])


def test_check_base_says_what_works_and_catches_wrong_positions(base_folder, capsys):
    report = output_of(
        capsys, 'check-base', base_folder('idefics3'), '--processor', 'size.longest_edge=32'
    )
    assert 'DIFFERS' not in report and 'A new fusion' in report and 'of 1600 x 900: 4\n' in report
    with patch('hopmm.models.vlm.llm.VLMPasses._positions', lambda _, ids, *rest: ids * 0):
        report = output_of(capsys, 'check-base', base_folder('qwen3_5'), status=1)
    assert 'DIFFERS' in report and 'Packing them in training: off' in report


def test_a_frames_real_size_counts_in_the_dry_run_and_in_ask(base_folder, table, tmp_path, capsys):
    large = dict(size=dict(shortest_edge=1024, longest_edge=512 * 512))
    options = {'model.processor': large, 'model.llm.max_length': 200}
    with pytest.raises(UserError, match='the LLM takes 200'):
        dry_run(configure('custom', base_folder('qwen3_vl'), table, tmp_path, options))
    arguments = read_rows(table)[0]['images'][0], '-q', 'Go?', '--model', base_folder('qwen3_vl')
    assert 'takes no such key' in error_of(capsys, 'ask', *arguments, '--processor', 'patch_size=4')


def test_the_dry_run_sizes_a_base_whose_layers_differ(base_folder, table, tmp_path):
    assert 'Testing peaks' in dry_run(configure('custom', base_folder('gemma4'), table, tmp_path))


def test_the_dry_run_sizes_validation_and_testing_by_their_own_frames(base_folder, table, tmp_path):
    Image.new('RGB', (3840, 2160)).save(tmp_path / '4k.png')
    rows = [dict(id=n, images=['4k.png'] * 2, question=f'{n}?', answer='No.') for n in range(4)]
    large = str(write_rows(tmp_path / '4k.jsonl', rows))
    options = {'model.processor': dict(size=dict(shortest_edge=1024, longest_edge=2**24))}
    options['model.max_visual_tokens'] = 0
    options |= {'model.llm.max_length': 10**6, 'test_dataloader.dataset.ann_file': large}
    cfg = configure('custom', base_folder('qwen3_vl'), table, tmp_path, options)
    cfg.val_cfg, cfg.val_dataloader = {}, dict(cfg.test_dataloader)
    report = dry_run(cfg)
    training, *answering = map(float, re.findall(r'(?:all +|peaks at )([\d.]+)', report))
    padding_mask = 4 * (2 * 120 * 68) ** 2 * 4 / 1e9  # four prompts of two frames, in fp32
    assert len(answering) == 2 and min(answering) > training + padding_mask
    assert 'lower val_dataloader.batch_size' in report
    cfg.val_cfg, cfg.test_dataloader.dataset.ann_file = None, 'later.csv'
    assert re.search('Testing is not sized, and would fail: .*later.csv', dry_run(cfg))


def test_efficient_hops_head_learns_on_a_bases_tower(base_folder, toy_data, table, tmp_path):
    base, processor = base_folder('internvl'), dict(max_patches=2)
    stage = load_config('affinity_smolvlm-256m_camvid', {'train_cfg.max_iters': 1})
    stage.model = shrink(stage.model)
    stage.model.encoder = dict(type='VLMEncoder', pretrained=base, processor=processor)
    stage.work_dir, stage.val_cfg, stage.train_dataloader.num_workers = str(tmp_path), None, 0
    hints = dict(affinity=dict(type='DistilledAffinity', pretrained=str(runs.train(stage))))
    model = dict(type='HoP', base=base, hints=hints, fusion=dict(type='JointCrossAttention'))
    assert HoPInferencer(Config(dict(model=model)), processor=processor)(frame(0).pixels, 'Go?', 1)
    with pytest.raises(UserError, match=r"options \{'max_patches': 2\}"):
        HoPInferencer(Config(dict(model=model)))


def test_a_checkpoint_refuses_other_weights_and_takes_a_moved_base(base_folder, table, tmp_path):
    cfg = configure('custom', base_folder('gemma3'), table, tmp_path / 'run')
    checkpoint = runs.train(cfg)
    cfg.model.base = str(shutil.copytree(cfg.model.base, tmp_path / 'moved'))
    HoPInferencer(cfg, checkpoint)
    with patch('torch.manual_seed'):
        cfg.model.base = save_base('gemma3', tmp_path / 'other')
    with pytest.raises(UserError, match='trained with other frozen weights'):
        HoPInferencer(cfg, checkpoint)


def test_the_tower_trains_at_a_rate_of_its_own(base_folder, table, tmp_path):
    options = {**WHOLE, 'optim_wrapper.paramwise_cfg.custom_keys.encoder.lr_mult': 0.01}
    options |= {'train_cfg.max_iters': 1}
    cfg = configure('custom', base_folder('internvl'), table, tmp_path, options)
    after = load_file(runs.train(cfg) / 'model.safetensors')
    before = HoPInferencer(cfg).model.state_dict()
    for part, rate in [('encoder.', 1e-4), ('adapter.', 2e-3), ('llm.', 1e-2)]:
        moves = [(after[k] - before[k]).abs().max() for k in after if k.startswith(part)]
        assert max(moves) == pytest.approx(rate, rel=0.01)  # AdamW's first step is the rate


@pytest.mark.slow
def test_qlora_trains_and_a_compiled_step_answers_alike(base_folder, table, tmp_path):
    folder = base_folder('qwen2_5_vl')
    runs.train(configure('custom', folder, table, tmp_path, {'model.llm.quantize': 'nf4'}))
    assert logged(tmp_path, 'grad_norm')[0] > 0
    clip, questions = [frame(0).pixels], ['Go?', 'Why not?']
    compiled = HoPInferencer(folder, compile=dict(backend='eager', fullgraph=True))
    assert compiled.model.llm.compiled_step
    assert said(compiled(clip, questions, 6)) == said(HoPInferencer(folder)(clip, questions, 6))
