import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from hopmm import HoPInferencer, UserError
from hopmm.apis import runs
from hopmm.cli import main
from tests.helpers import error_of, frame, output_of, read_rows, said, tiny_config


@pytest.fixture(scope='module')
def trained(toy_table, tmp_path_factory):
    options = {'optim_wrapper.optimizer.lr': 3e-3, 'train_cfg.max_iters': 20, 'val_cfg': None}
    cfg = tiny_config(toy_table, tmp_path_factory.mktemp('run'), options)
    return cfg, runs.train(cfg)


def test_asking_gives_the_test_runs_answers(trained, toy_table, tmp_path):
    cfg, checkpoint = trained
    runs.test(cfg, checkpoint, tmp_path / 'out.jsonl', allow_leakage=True)
    expected = read_rows(tmp_path / 'out.jsonl')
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
            assert said(ask(images, questions, max_new_tokens=8)) == said(expected[:3])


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


def test_the_config_sets_the_length_and_a_cut_answer_says_so(toy_table, tmp_path, capsys):
    cfg = tiny_config(toy_table, tmp_path, {'model.max_new_tokens': 3})
    ask, passes = HoPInferencer(cfg), []
    ask.model.llm.prompts.stop_ids = set()
    ask.model.llm.layers[0].register_forward_hook(lambda *_: passes.append(1))
    (result,) = ask(None, 'Go?')
    assert (len(passes), result['finish_reason']) == (3, 'length')
    pixels = frame(0).pixels
    explained = ask.explain(pixels, 'Go?')
    assert explained.finish_reason == 'length'
    assert explained.answer == ask(pixels, 'Go?', 3)[0]['answer']
    with pytest.raises(UserError, match='max_new_tokens must be'):
        ask(None, 'Go?', max_new_tokens=0)

    ask.model.llm.prompts.stop_ids = range(10**6)  # so it ends on the last token that it may make
    assert said(ask(None, 'Go?', 1)) == [('Go?', '', 'stop')]

    cfg.dump(str(tmp_path / 'tiny.py'))
    picture = next(toy_table.parent.glob('images/toy/*'))
    torch.manual_seed(0)
    (expected,) = HoPInferencer(cfg)(picture, 'Go?', 3)
    torch.manual_seed(0)
    capsys.readouterr()
    assert (
        main(['ask', str(picture), '-q', 'Go?', '--model', str(tmp_path / 'tiny.py'), '--json'])
        == 0
    )
    out, err = capsys.readouterr()
    expected = {**expected, 'checkpoint': 'pretrained'}
    assert json.loads(out) == [expected] and "the answer to 'Go?' was cut short" in err


def test_choices_in_python_and_on_the_command_line(trained, toy_table, capsys):
    ask, image = HoPInferencer(trained[1]), toy_table.parent / read_rows(toy_table)[0]['images'][0]
    chosen, free = ask(image, ['Go?', 'Why?'], choices=[['Yes.', 'No.'], None])
    shares = chosen['probabilities']
    assert chosen['answer'] == max(shares, key=shares.get) and 'probabilities' not in free
    assert sum(shares.values()) == pytest.approx(1) and free['log_prob'] < 0

    command = ['ask', image, '-q', 'Go?', '--model', trained[1], '--choices', 'Yes.']
    assert output_of(capsys, *command, 'No.') == f'{chosen["answer"]}\n'
    (printed,) = json.loads(output_of(capsys, *command, 'No.', '--json'))
    assert printed['probabilities'] == pytest.approx(shares, abs=0.01)
    assert 'two or more' in error_of(capsys, *command)
    assert "'Yes.' twice" in error_of(capsys, *command, 'yes.')
    with pytest.raises(UserError, match='1 lists of "choices" for 2'):
        ask(image, ['Go?', 'Why?'], choices=[['Yes.', 'No.']])
