"""Real processes, through tools/dist_*.sh."""

import json
import os

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from hopmm.apis import runs
from hopmm.config.loading import load_config
from tests.engine.launching import (
    DEVICES,
    FSDP2,
    on_cpus,  # noqa: F401
    running,
    write_run,
)
from tests.helpers import build, logged, needs_base, read_rows, run_program, tiny_config, write_rows

RECORDED = {
    'custom_imports': {'imports': ['tests.engine.collectives']},
    'custom_hooks': [{'type': 'RecordCollectives'}],
}


@pytest.fixture
def setup(toy_table, tmp_path):
    return write_run(toy_table, tmp_path)


def assert_same_training(work_dir, expected_dir):
    for key in ('loss', 'grad_norm'):
        assert len(logged(expected_dir, key)) == 4
        assert logged(work_dir, key) == pytest.approx(logged(expected_dir, key), rel=1e-3)


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize(
    'engine', [pytest.param({}, marks=pytest.mark.slow), FSDP2], ids=['DDP', 'FSDP2']
)
def test_two_processes_train_as_one_does_whatever_their_batches_hold(
    toy_table, tmp_path, engine, device
):
    """One has only text, then nothing; and only one has answers to generate."""
    options = {'val_dataloader.batch_size': 7, 'model.llm.recompute': True}
    cfg, path = write_run(toy_table, tmp_path, {**engine, **options, **RECORDED})
    cfg.custom_hooks = None
    one = runs.train(cfg)
    two = tmp_path / 'two'
    done = run_program('bash', 'tools/dist_train.sh', path, 2, '--work-dir', two)
    assert done.returncode == 0, done.stderr
    assert done.stdout == f'{two / "iter_4"}\n'
    assert_same_training(two, tmp_path / 'one')
    assert logged(two, 'accuracy') == logged(tmp_path / 'one', 'accuracy')
    weights = [load_file(folder / 'model.safetensors') for folder in (one, two / 'iter_4')]
    assert_close(*weights, atol=5e-3, rtol=0)  # AdamW blows a gradient of rounding errors up

    first, second = ((two / f'collectives{rank}').read_text() for rank in (0, 1))
    assert first == second and ('reduce_scatter' in first) == bool(engine)


@pytest.mark.slow
@needs_base
def test_shared_clips_train_alike_in_two_processes_with_uneven_passes(toy_table, tmp_path):
    options = {
        'model.llm.lora.lora_dropout': 0,
        'val_cfg': None,
        'optim_wrapper.optimizer.lr': 1e-3,
    }
    options['train_cfg'] = dict(max_epochs=2, global_batch_size=9)
    cfg = tiny_config(toy_table, tmp_path / 'one', options, 'custom')
    cfg.train_dataloader.dataset.without_share = 0
    runs.train(cfg)
    cfg.merge_from_dict({'train_dataloader.max_tokens': 300, **RECORDED})
    cfg.dump(str(path := tmp_path / 'config.py'))
    done = run_program('bash', 'tools/dist_train.sh', path, 2, '--work-dir', two := tmp_path / '2')
    assert done.returncode == 0, done.stderr
    assert_same_training(two, tmp_path / 'one')
    assert (two / 'collectives0').read_text() == (two / 'collectives1').read_text()


@pytest.mark.slow
def test_three_processes_score_seven_rows_as_one_does(setup, tmp_path):
    cfg, path = setup
    runs.test(cfg, pretrained=True, out=tmp_path / 'one.jsonl')
    rows, answers = read_rows(tmp_path / 't.jsonl'), read_rows(tmp_path / 'one.jsonl')
    for index in (0, 1, 5):  # the first two are those that the sampler repeats as padding
        rows[index]['answer'] = answers[index]['answer']
    write_rows(tmp_path / 't.jsonl', rows)
    scores = runs.test(cfg, pretrained=True)
    assert scores['accuracy'] == pytest.approx(300 / 7)

    out = tmp_path / 'three.jsonl'
    done = run_program('bash', 'tools/dist_test.sh', path, cfg.load_from, 3, '--out', out)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {**scores, 'checkpoint': str(tmp_path / 'awake')}
    assert [(r['id'], r['answer']) for r in read_rows(out)] == [
        (r['id'], r['answer']) for r in answers
    ]


@pytest.mark.slow
def test_two_nodes_on_loopback_shard_an_llm_as_it_loads(toy_table, tmp_path):
    """From fp16 files, with frozen embeddings. The nodes meet through slurm's stand-ins."""
    cfg, path = write_run(toy_table, tmp_path, {**FSDP2, 'val_cfg': None})
    llm = build(cfg.model).llm
    llm.lm.model.half().save_pretrained(tmp_path / 'llm')
    llm.tokenizer.save_pretrained(tmp_path / 'llm')
    cfg.model.llm = dict(
        type='HFCausalLM', pretrained=str(tmp_path / 'llm'), freeze_embeddings=True
    )
    cfg.load_from = None
    cfg.dump(str(path))
    runs.train(load_config(path))

    tools = tmp_path / 'bin'
    tools.mkdir()
    (tools / 'scontrol').write_text('#!/bin/bash\necho 127.0.0.1; echo second-node')
    (tools / 'srun').write_text(
        '#!/bin/bash\necho "$@" >&2; while [[ $1 == --* ]]; do shift; done\n'
        'SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!'
    )
    for tool in tools.iterdir():
        tool.chmod(0o755)
    job = {'PATH': f'{tools}:{os.environ["PATH"]}', 'GPUS': '2', 'GPUS_PER_NODE': '1'}
    with running('bash', 'tools/slurm_train.sh', 'p', 'j', path, tmp_path / 'a b', **job) as slurm:
        err = slurm.communicate(timeout=600)[1]
    assert slurm.returncode == 0 and '--nodes=2 --ntasks-per-node=1 --gres=gpu:1' in err, err
    assert_same_training(tmp_path / 'a b', tmp_path / 'one')


@pytest.mark.slow
@pytest.mark.parametrize('device', DEVICES)
def test_sharding_in_bf16_follows_one_process(toy_table, tmp_path, device):
    cfg, path = write_run(toy_table, tmp_path, {**FSDP2, 'precision': 'bf16'})
    runs.train(cfg)
    done = run_program('bash', 'tools/dist_train.sh', path, 2, '--work-dir', tmp_path / 'two')
    assert done.returncode == 0, done.stderr
    assert logged(tmp_path / 'two') == pytest.approx(logged(tmp_path / 'one'), rel=3e-2)


@pytest.mark.slow
def test_one_processs_bad_image_ends_all_without_a_traceback(setup, tmp_path):
    rows = read_rows(tmp_path / 't.jsonl')
    rows[1]['images'] = ['t.jsonl']  # in the second process's share
    write_rows(tmp_path / 't.jsonl', rows)
    done = run_program('bash', 'tools/dist_train.sh', setup[1], 2)
    assert done.returncode == 2
    assert 'line 2: cannot read the image' in done.stderr and 'Traceback' not in done.stderr
