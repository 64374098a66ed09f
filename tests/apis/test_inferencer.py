import shutil

import numpy as np
import pytest
from PIL import Image

from hopmm import HoPInferencer, UserError
from hopmm.apis import runs
from tests.helpers import read_rows, tiny_config


@pytest.fixture(scope='module')
def trained(toy_table, tmp_path_factory):
    options = {'optim_wrapper.optimizer.lr': 3e-3, 'train_cfg.max_iters': 20, 'val_cfg': None}
    cfg = tiny_config(toy_table, tmp_path_factory.mktemp('run'), options)
    return cfg, runs.train(cfg)


def test_asking_gives_the_test_runs_answers(trained, toy_table, tmp_path):
    cfg, checkpoint = trained
    runs.test(cfg, checkpoint, tmp_path / 'out.jsonl')
    expected = [
        {k: r[k] for k in ('question', 'answer')} for r in read_rows(tmp_path / 'out.jsonl')
    ]
    path = toy_table.parent / read_rows(toy_table)[0]['images'][0]
    questions = [row['question'] for row in expected[:3]]
    moved = shutil.copytree(cfg.work_dir, tmp_path / 'moved')
    for ask in (
        HoPInferencer(cfg, checkpoint),
        HoPInferencer(checkpoint),
        HoPInferencer(moved, batch_size=2),
    ):
        picture = Image.open(path)
        for images in (
            path,
            str(path),
            [path],
            picture,
            np.asarray(picture),
            np.asarray(picture)[None],
        ):
            assert ask(images, questions, max_new_tokens=8) == expected[:3]


def test_history_fields_and_no_frames_reach_the_model(trained):
    ask, seen = HoPInferencer(trained[1]), []
    ask.model.register_forward_pre_hook(lambda _, args: seen.extend(args[0]))
    first = ask(None, 'Go?', max_new_tokens=2)
    ask([], 'Why?', max_new_tokens=2, history=[*first, ('Sure?', 'Yes.')], fields={'speed': 3})
    assert seen[1].history == [('Go?', first[0]['answer']), ('Sure?', 'Yes.')]
    assert (seen[1].frames, seen[1].fields) == ([], {'speed': 3})


def test_bad_arguments_are_named(trained):
    ask = HoPInferencer(trained[1])
    with pytest.raises(UserError, match='"question" is empty'):
        ask(None, ['Go?', ''])
    with pytest.raises(UserError, match=r'question 2: 50\d\d tokens.*takes 4096'):
        ask(None, ['Go?', 'x' * 5000], max_new_tokens=1)
    with pytest.raises(UserError, match="device 'gpu'"):
        HoPInferencer(trained[1], device='gpu')
