import json
import shutil

import pytest

from hopmm import UserError
from hopmm.apis import runs
from hopmm.engine import HoPRunner
from hopmm.evaluation.files import score_files
from hopmm.models import HoP
from tests.helpers import read_rows, tiny_config, wake_fusion, write_rows
from tests.layouts import write_drivegpt4


class Killed(Exception):
    pass


@pytest.fixture
def asked(monkeypatch):
    """The samples that the model answers. With `asked.limit`, the run dies after that many."""

    class Asked(list):
        limit = None

    samples, forward = Asked(), HoP.forward

    def spy(model, *args, **kwargs):
        if len(samples) == samples.limit:
            raise Killed
        samples.extend(kwargs['samples'])
        return forward(model, *args, **kwargs)

    monkeypatch.setattr(HoP, 'forward', spy)
    return samples


@pytest.fixture
def cfg(toy_table, tmp_path):
    data = shutil.copytree(toy_table.parent, tmp_path / 'data')
    return tiny_config(data / 'toy.jsonl', tmp_path, {'test_dataloader.batch_size': 4})


def test_a_rerun_goes_on_from_the_saved_answers(cfg, tmp_path, asked):
    out, table = tmp_path / 'out.jsonl', tmp_path / 'data' / 'toy.jsonl'
    scores = runs.test(cfg, pretrained=True, out=tmp_path / 'whole.jsonl')
    asked.limit = 12 + 6  # two clips
    with pytest.raises(Killed):
        runs.test(cfg, pretrained=True, out=out)
    assert len(read_rows(out)) == 6
    out.write_bytes(out.read_bytes()[:-20])  # as a kill in mid-write leaves it
    asked.clear()
    assert runs.test(cfg, pretrained=True, out=out) == scores
    assert len(asked) == 7 and read_rows(out) == read_rows(tmp_path / 'whole.jsonl')
    assert runs.test(cfg, pretrained=True, out=out) == scores and len(asked) == 7

    rows = read_rows(table)
    rows[3]['question'] = 'Reworded?'
    write_rows(table, rows)
    asked.clear()
    runs.test(cfg, pretrained=True, out=out)
    assert [sample.question for sample in asked] == ['Reworded?']
    assert read_rows(tmp_path / 'out.jsonl.old') == read_rows(tmp_path / 'whole.jsonl')


def test_another_models_answers_and_other_files_are_not_overwritten(cfg, tmp_path):
    out = tmp_path / 'out.jsonl'
    runs.test(cfg, pretrained=True, out=out)
    saved = out.read_text()
    cfg.randomness.seed = 1
    with pytest.raises(UserError, match="holds another model's answers"):
        runs.test(cfg, pretrained=True, out=out)
    assert out.read_text() == saved
    for text in ('my notes', '{"id": "1", "answer": "No."}'):
        out.write_text(text)
        with pytest.raises(UserError, match='holds something other'):
            runs.test(cfg, pretrained=True, out=out)
        assert out.read_text() == text


def test_a_table_without_answers_is_labelled_with_log_probabilities(cfg, tmp_path):
    table, out = tmp_path / 'data' / 'toy.jsonl', tmp_path / 'out.jsonl'
    write_rows(table, [{k: v for k, v in row.items() if k != 'answer'} for row in read_rows(table)])
    with pytest.raises(UserError, match=r'line 1: "answer" is missing.*--out'):
        runs.test(cfg, pretrained=True)
    assert runs.test(cfg, pretrained=True, out=out, log_prob=True) == {}
    assert [row['log_prob'] < 0 for row in read_rows(out)] == [True] * 12


def test_a_metric_that_cannot_run_stops_the_run_before_any_answer(cfg, asked):
    cfg.test_evaluator.metrics = ['accuracy', 'lingo_judge']
    cfg.test_evaluator.judge = 'nobody/nothing'
    with pytest.raises(UserError, match='lingo_judge cannot load nobody/nothing'):
        runs.test(cfg, pretrained=True)
    assert not asked


def test_a_justification_follows_the_models_own_action(tmp_path, asked):
    options = {'test_dataloader.batch_size': 4, 'test_evaluator.metrics': ['accuracy']}
    cfg = tiny_config(write_drivegpt4(tmp_path), tmp_path, options)
    scores = runs.test(cfg, pretrained=True, out=tmp_path / 'out.jsonl')
    answers = {row['id']: row['answer'] for row in read_rows(tmp_path / 'out.jsonl')}
    histories = {sample.id: list(sample.history) for sample in asked}
    assert list(answers) == [f'c{clip}:{turn}' for clip in range(6) for turn in (1, 2, 3)]
    for clip in range(6):
        own = [('What now?', answers[f'c{clip}:1']), ('Why?', answers[f'c{clip}:2'])]
        assert [histories[f'c{clip}:{turn}'] for turn in (1, 2, 3)] == [[], own[:1], own]
    assert {'accuracy/Easy', 'accuracy/Medium', 'accuracy/Hard'} < scores.keys()


def test_probes_take_away_what_they_say(cfg, tmp_path, asked):
    cfg.test_cfg = dict(probe=True, report=str(tmp_path / 'r.html'))
    cfg.test_evaluator.block = 1
    runner, live = HoPRunner.from_cfg(cfg), []
    wake_fusion(runner.model).fusion.register_forward_pre_hook(
        lambda _, args: live.append([name for name, hint in args[1].items() if hint.mask.any()])
    )
    scores = runner.test()
    plain, blank, swapped = asked[:12], asked[12:24], asked[24:36]
    assert not any(frame.pixels.any() for sample in blank for frame in sample.frames)
    frames = {sample.frames[0].digest for sample in plain}
    for own, other in zip(plain, swapped, strict=True):
        assert (other.id, other.question) == (own.id, own.question)
        assert other.frames[0].digest in frames - {own.frames[0].digest}
    assert live[-9::3] == [
        ['semantic', 'question'],
        ['affinity', 'question'],
        ['affinity', 'semantic'],
    ]
    for probe in ('blank_frames', 'other_clip', 'without_semantic'):
        change = scores[f'{probe}/accuracy'] - scores['accuracy']
        assert scores[f'{probe}/accuracy_change'] == pytest.approx(change)
        assert probe in (tmp_path / 'r.html').read_text()
    table = cfg.test_dataloader.dataset.ann_file
    assert f'References: <b>{table}</b>' in (tmp_path / 'r.html').read_text()


def test_a_clip_is_answered_by_one_process(toy_table, tmp_path):
    cfg = tiny_config(toy_table, tmp_path, {'test_dataloader.batch_size': 2})
    runner = runs.HoPRunner.from_cfg(cfg)
    loop, runner._world_size = runner.test_loop, 3
    plans = loop._plan(loop.conversations[::2] + loop.conversations[1::2])
    clips = [{loop.records[row].clip for rows in plan for row in rows} for plan in plans]
    assert sorted(map(len, clips)) == [1, 1, 2]
    assert sorted(row for plan in plans for rows in plan for row in rows) == list(range(12))


def test_answers_from_bf16_over_fp32_weights_are_taken_up(cfg, tmp_path, asked):
    """Such files carry the fingerprint that an fp32 run still writes."""
    scores = runs.test(cfg, pretrained=True, out=tmp_path / 'out.jsonl')
    cfg.precision = 'bf16'
    assert (
        runs.test(cfg, pretrained=True, out=tmp_path / 'out.jsonl') == scores and len(asked) == 12
    )


def test_a_finished_json_file_is_json_and_both_forms_resume(cfg, tmp_path, asked):
    out = tmp_path / 'out.json'
    scores = runs.test(cfg, pretrained=True, out=tmp_path / 'whole.jsonl')
    whole = read_rows(tmp_path / 'whole.jsonl')
    assert scores['cut_answers'] == sum(row['finish_reason'] == 'length' for row in whole) > 0
    for saved, write in [(6, write_rows), (12, write_rows), (9, write_list), (12, write_list)]:
        write(out, whole[:saved])
        asked.clear()
        assert runs.test(cfg, pretrained=True, out=out) == scores
        assert len(asked) == 12 - saved and json.loads(out.read_bytes()) == whole
    (card,) = score_files([out], tmp_path / 'data' / 'toy.jsonl')
    assert card.answers == [row['answer'] for row in whole]

    write_list(out, [{'id': 'mine', 'answer': 'No.'}])
    with pytest.raises(UserError, match='holds something other'):
        runs.test(cfg, pretrained=True, out=out)


def test_saved_answers_without_a_finish_reason_are_kept_and_get_none(cfg, tmp_path, asked):
    out = tmp_path / 'out.jsonl'
    runs.test(cfg, pretrained=True, out=out)
    rows = [{k: v for k, v in row.items() if k != 'finish_reason'} for row in read_rows(out)]
    assert 'cut_answers' not in runs.test(cfg, pretrained=True, out=write_rows(out, rows))
    assert len(asked) == 12 and read_rows(out) == rows


def write_list(path, rows):
    path.write_text(json.dumps(rows, indent=1))


def test_choices_count_unless_the_config_turns_them_off(cfg, tmp_path, asked):
    out, table = tmp_path / 'out.jsonl', tmp_path / 'data' / 'toy.jsonl'
    rows = read_rows(table)
    listed = [row | {'choices': [row['answer'], 'Other.']} for row in rows[:6]]
    write_rows(table, listed + rows[6:])
    cfg.test_cfg.choices = False
    assert 'auroc' not in runs.test(cfg, pretrained=True, out=out) and not any(
        s.choices for s in asked
    )

    del cfg.test_cfg['choices']
    asked.clear()
    scores = runs.test(cfg, pretrained=True, out=out)
    assert len(asked) == 6 and all(s.fields['choices'] == list(s.choices) for s in asked)
    assert ['probabilities' in row for row in read_rows(out)] == [True] * 6 + [False] * 6
    assert score_files([out], table)[0].metrics['ece'].value == scores['ece']
    assert runs.test(cfg, pretrained=True, out=out) == scores and len(asked) == 6

    cfg.test_cfg.choices = ['Red.', 'Green.']
    assert 'blank_frames/ece_change' in runs.test(cfg, pretrained=True, out=out, probe=True)
    assert all(row['answer'] in ('Red.', 'Green.') for row in read_rows(out)[6:])
    cfg.merge_from_dict({'test_cfg.choices': False, 'test_evaluator.metrics': ['auroc']})
    with pytest.raises(UserError, match=r'need choices; add the column, or test_cfg\.choices'):
        runs.test(cfg, pretrained=True)
