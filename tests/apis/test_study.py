import csv
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from hopmm.apis.commands import Worker, is_in_use, share_out
from hopmm.apis.study import run_study
from hopmm.apis.study.plan import read_plan
from hopmm.apis.study.runs import plan_runs, with_inputs
from hopmm.cli import main
from hopmm.config.loading import load_config
from hopmm.errors import UserError
from hopmm.models.checkpoints.folder import Checkpoint
from hopmm.registry import QA_METRICS
from tests.helpers import ROOT, error_of, output_of, read_rows, run_program, write_rows

SHORT = """
common = dict(
    precision='fp32',
    model=dict(max_new_tokens=2),
    train_cfg=dict(max_iters=2, global_batch_size=2),
    train_dataloader=dict(num_workers=0),
    test_dataloader=dict(num_workers=0),
    test_evaluator=dict(block=1))
"""
TWO = """
seeds = [0, 1]
apart = dict(drive='Seq05VD')
variants = {
    'Base': dict(config='smolvlm-256m_camvid', curve='Base'),
    'Half | 50% & $x$': dict(
        config='smolvlm-256m_camvid', curve='Base', control=True, paper={'Accuracy': 12.5},
        train_dataloader=dict(dataset=dict(share=0.5))),
}
"""
TRAINED_ON = """
seeds = [0]
variants = dict(a=dict(config='smolvlm-256m_camvid', train_dataloader=dict(dataset=dict(%s))))
"""
HALF = 'half-50pct-x'


@pytest.fixture
def study(toy_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text):
        Path('mine.py').write_text(SHORT + text)
        return 'mine.py'

    return write


@pytest.fixture
def started(monkeypatch):
    """The commands that the study starts. They run in this process, which saves their imports."""
    commands = []

    def start(_, arguments, log):
        commands.append([str(word) for word in arguments])
        log.write_text('the last line')
        status = main(commands[-1])
        return SimpleNamespace(poll=lambda: status)

    monkeypatch.setattr(Worker, 'start', start)
    return commands


def test_a_finished_study_takes_a_plugins_metric_and_a_judge(study, started, endpoint, monkeypatch):
    def lights(answers, records):
        return [0.25 if record.tag == 'light' else None for record in records]

    variant = dict(config='smolvlm-256m_camvid')
    run_study(study(f'seeds = [0]\nvariants = dict(a={variant})'), tiny=True)
    monkeypatch.setitem(QA_METRICS.module_dict, 'lights', lights)
    judge = dict(judge_url=endpoint.url, judge_model='m', judge_cache='marks')
    variant['test_evaluator'] = dict(metrics=['lights', 'llm_judge'], **judge)
    variant['custom_imports'] = dict(imports=['projects.example_hint'])
    report = run_study(study(f'seeds = [0, 1]\nvariants = dict(a={variant})'), tiny=True).markdown
    assert len(started) == 4
    assert '### lights\n' in report and '| a | 25.0 [25.0, 25.0] |' in report
    by_tag = report.split('### lights, by tag')[1].split('###')[0]
    assert '| light | a | 25.0' in by_tag and '| car |' not in by_tag
    assert '| car | a | 50.0' in report and 'the judge is m at' in report
    assert len(endpoint.cases) == len(set(map(str, endpoint.cases)))  # nothing was asked twice
    assert 'nan' not in Path('work_dirs/mine_tiny/tags.csv').read_text()


def test_a_study_runs_reports_and_does_nothing_twice(study, started, toy_data, capsys):
    file, folder = study(TWO), Path('work_dirs/mine_tiny')
    assert 'not finished' in output_of(capsys, 'study', file, '--tiny', '--only', 'Base')
    report = run_study(file, tiny=True)
    assert report.failed == []
    assert 'Base, seed 1: 12 of 12 answers were cut at max_new_tokens' in report.markdown
    assert [command[0] for command in started] == ['train', 'test'] * 4
    for seed in (0, 1):
        run = folder / HALF / f'seed-{seed}'
        assert Checkpoint.open(run).meta['seed'] == seed
        assert load_config(run.with_suffix('.py')).train_dataloader.dataset.share_seed == seed

    # Tiny models answer nothing rightly, so give them answers whose scores are known.
    questions = read_rows(toy_data / 'camvid' / 'qa_test.jsonl')
    for name, right in {'base/seed-0': 3, 'base/seed-1': 6, f'{HALF}/seed-0': 9}.items():
        rows = [dict(id=q['id'], answer=q['answer'] * (n < right)) for n, q in enumerate(questions)]
        (folder / name / 'predictions.jsonl').write_text('\n'.join(map(json.dumps, rows)))
    (folder / HALF / 'seed-1' / 'run.json').unlink()
    printed = output_of(capsys, 'study', file, '--tiny', '--report')
    assert len(started) == 8 and printed == (folder / 'results.md').read_text()

    def rows_of(name):
        rows = csv.DictReader((folder / name).read_text().splitlines())
        return [(r['rows'], r['score'], r['difference'], r['paper']) for r in rows]

    assert rows_of('results.csv') == [
        ('all', '37.5', '', ''),
        ('all', '75.0', '50.0', '12.5'),
        ('drive Seq05VD', '25.0', '', ''),
        ('drive Seq05VD', '50.0', '50.0', ''),
    ]
    # Each scene asks about a car, a pedestrian and a light, in that order.
    assert rows_of('tags.csv') == [
        (f'tag {tag}', *figures, '')
        for tag in ('car', 'light', 'pedestrian')
        for figures in (('37.5', ''), ('75.0', '50.0'))
    ]
    assert '### accuracy, by tag' in printed and '| light | Base | 37.5 [' in printed
    assert r'| Half \| 50% \& \$x\$ (control) | 75.0 [' in printed and '| 75.0, - |' in printed
    assert r'Half \textbar{} 50\% \& \$x\$ (control) & 75.0' in (folder / 'results.tex').read_text()
    assert all((folder / f'{name}.png').stat().st_size for name in ('scores', 'shares'))

    study(TWO.replace('share=0.5', 'share=0.75'))
    assert 'share was 0.5 and is now 0.75' in error_of(capsys, 'study', file, '--tiny')


def test_a_variant_goes_on_from_the_same_seed_of_another_once_that_has_finished(study, started):
    text = """
seeds, keep_checkpoints = [1], False
variants = {
    'First': dict(config='hop_smolvlm-256m_camvid', model=dict(fusion=dict(num_heads=%d))),
    'Then': dict(config='hop_smolvlm-256m_camvid', model=dict(fusion=dict(num_heads=2)),
                 after='First'),
}"""
    assert len(run_study(study(text % 7), only=['Then'], tiny=True).failed) == 2
    assert len(started) == 1
    assert run_study(study(text % 2), only=['Then'], tiny=True).failed == []
    assert load_config('work_dirs/mine_tiny/then/seed-1.py').load_from.endswith('first/seed-1')
    assert [path.parts[2] for path in Path().rglob('*.safetensors')] == ['first']


def test_a_failed_run_stops_no_other_and_can_be_mended(study, started, capsys):
    text = """
seeds, keep_checkpoints = [0], False
variants = {
    'Odd': dict(config='hop_smolvlm-256m_camvid', model=dict(fusion=dict(num_heads=%d))),
    'Base': 'smolvlm-256m_camvid',
}"""
    printed = output_of(capsys, 'study', study(text % 7), '--tiny', status=1)
    assert '| Odd | not finished |' in printed and 'Odd, seed 0 failed; see' in printed
    assert '| Base | 0.0 [' in printed
    assert 'Odd, seed 0 failed' in output_of(capsys, 'study', 'mine.py', '--tiny', '--report')
    assert 'failed' not in output_of(capsys, 'study', study(text % 2), '--tiny')
    assert [Path(command[1]).parent.name for command in started[3:]] == ['odd', 'odd']
    assert not list(Path().rglob('*.safetensors'))


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('', '`variants` must be a dict'),
        ("variants = dict(a='%s')\nseed = 1", 'study.seed: a study takes no such key'),
        ("variants = dict(a='%s')\nseeds = [1, 1]", 'seeds must be different'),
        ("variants = dict(a='%s')\nreference = 'b'", "`reference` is 'b'"),
        ("variants = dict(a='%s')\napart = dict(drive='x')", 'drive x, which no test row has'),
        ("variants = {'a b': '%s', 'A, b': '%s'}", 'would share a folder'),
        ("variants = {'=1+1': '%s'}", 'starts with a letter or a digit'),
        ("variants = dict(a=dict(config='%s', model=dict(hints=dict(x=None))))", "no hint 'x'"),
        ("variants = dict(a=dict(config='%s', randomness=dict(seed=1)))", 'set `seeds`'),
        ("variants = dict(a=dict(config='%s', curve=['x']))", "must be a line's name"),
        ("variants = dict(a='%s')\nkeep_checkpoints = 'no'", 'True or False'),
        (TRAINED_ON % "share='25%'", 'must be a number'),
        (TRAINED_ON % 'share=25', 'a: .*share'),
        (TRAINED_ON % "ann_file='gone.csv'", 'a: .*gone.csv'),
        ("variants = dict(a=dict(config='%s', after='b'))", 'must name a variant above'),
        ("variants = dict(a='nothing')", 'no such config'),
        ("variants = dict(a={'config': '%s', 'model.video': None})", 'as nested dicts'),
        ("variants = dict(a=dict(config='%s', modle={}))", "nothing takes 'modle'"),
        ("variants = dict(a=dict(config='%s', train_cfg=dict(epochs=2)))", 'a: train_cfg.epochs'),
        (
            "variants = dict(a='%s', b=dict(config='%s', test_evaluator=dict(block=2)))",
            'b has another test than a: test_evaluator.block was 1 and is now 2',
        ),
    ],
)
def test_a_faulty_study_is_refused_before_anything_runs(study, text, message):
    with pytest.raises(UserError, match=message):
        run_study(study(text.replace('%s', 'smolvlm-256m_camvid')))
    assert not Path('work_dirs').exists()


def test_results_are_not_reused_for_other_data_or_a_new_lora(study, started, toy_data):
    rows = read_rows(toy_data / 'camvid' / 'qa_train.jsonl')
    text = TRAINED_ON % f"ann_file='own.jsonl', media_root='{toy_data / 'camvid'}'"
    Path('own.jsonl').write_text('\n'.join(map(json.dumps, rows)))
    run_study(study(text), tiny=True)
    run_study(study(text + "common['test_dataloader']['batch_size'] = 3"), tiny=True)
    assert len(started) == 2
    with pytest.raises(UserError, match=r'model\.llm\.lora is new'):
        run_study(study(text + "common['model']['llm'] = dict(lora=dict())"), tiny=True)
    Path('own.jsonl').write_text('\n'.join(json.dumps({**row, 'answer': 'No.'}) for row in rows))
    with pytest.raises(UserError, match=r'own\.jsonl now has other answers'):
        run_study(study(text), tiny=True)


@pytest.mark.slow
def test_a_data_set_may_have_a_pipeline_and_a_wrapper(study, toy_data):
    table = toy_data / 'camvid' / 'qa_train.jsonl'
    inner = dict(type='QADataset', ann_file=str(table), pipeline=[dict(type='LoadFrames')])
    file = study(TRAINED_ON % f"_delete_=True, type='RepeatDataset', times=2, dataset={inner}")
    # In a new process, where no runner has set a scope.
    command = [sys.executable, '-m', 'hopmm.cli', 'study', file, '--report']
    done = run_program(*command, cwd=Path.cwd())
    assert (done.returncode, done.stdout) == (0, 'No run has finished.\n')
    # DeepSpeed, where it is installed, warns at import that it found no GPU.
    assert [line for line in done.stderr.splitlines() if 'real_accelerator' not in line] == []


def test_a_killed_studys_run_is_not_started_twice(study):
    log = Path('work_dirs/mine_tiny/a/seed-0.log')
    log.parent.mkdir(parents=True)
    with Worker(1, {}).start(['--help'], log) as left_behind:
        left_behind.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(UserError, match='still writes'):
                run_study(study(TRAINED_ON % ''), tiny=True)
        finally:
            left_behind.kill()
    assert not is_in_use(log)


def test_runs_share_one_cache_and_each_part_is_stored_once(study, monkeypatch):
    commands = []

    def start(_, arguments, log):
        commands.append((arguments[0], Path(arguments[1]).parent.name))
        log.touch()
        return SimpleNamespace(poll=lambda: 1)

    monkeypatch.setattr(Worker, 'start', start)
    names = dict(a='hop-as_smolvlm-256m_camvid', b='smolvlm-256m_camvid')
    assert len(run_study(study(f'variants = {names}')).failed) == 6
    assert commands == [('cache', 'a'), *[('train', 'a'), ('train', 'b')] * 3]
    folder = repr(str(Path('work_dirs/mine/features').absolute()))
    assert all(folder in path.read_text() for path in Path('work_dirs/mine').glob('*/*.py'))


def test_earlier_stages_come_first_and_a_thread_may_run_the_study(study, monkeypatch):
    trained = []

    def start(_, arguments, log):
        trained.append(Path(arguments[1]).name.split('_')[0])
        log.touch()
        return SimpleNamespace(poll=lambda: 1)

    monkeypatch.setattr(Worker, 'start', start)
    file = study("seeds = [0]\nvariants = dict(a='efficient-hop_smolvlm-256m_camvid')")
    with ThreadPoolExecutor() as pool:
        assert pool.submit(run_study, file).result().failed == ['a, seed 0']
    assert trained == ['affinity', 'semantic', 'seed-0.py', 'seed-0.py']


def test_the_report_names_the_earlier_stages_of_finished_runs_only(study, toy_data):
    names = dict(a='smolvlm-256m_camvid', b='efficient-hop_smolvlm-256m_camvid')
    file = study(f'seeds = [0]\nvariants = {names}')
    questions = read_rows(toy_data / 'camvid' / 'qa_test.jsonl')
    for variant in read_plan(Path(file)).variants:
        (run,) = plan_runs(variant, Path('work_dirs/mine'), False)
        run.folder.mkdir(parents=True)
        write_rows(run.predictions, [dict(id=q['id'], answer='Yes.') for q in questions])
        next(with_inputs([run])).finish(keep_checkpoints=True)
        assert ('Trained once' in run_study(file, only=[]).markdown) == (variant.name == 'b')


def test_gpus_are_shared_out_without_overlap():
    def devices(*arguments):
        return [w.environment.get('CUDA_VISIBLE_DEVICES') for w in share_out(*arguments)]

    assert devices(list('4567'), 1, None) == list('4567')
    assert devices(list('01234'), 2, None) == ['0,1', '2,3']
    assert devices(list('01'), 1, 3) == list('010')
    assert devices([], 2, None) == [None]
    with pytest.raises(UserError, match='takes 8 GPUs, and there are 2'):
        devices(list('01'), 8, None)


@pytest.mark.parametrize(
    'file',
    [*ROOT.glob('configs/_studies_/*.py'), ROOT / 'projects/controls/camvid-controls.py'],
    ids=lambda path: path.stem,
)
@pytest.mark.slow
def test_each_shipped_study_has_valid_configs(file, tmp_path):
    variants = {variant.name: variant for variant in read_plan(file).variants}
    assert all(plan_runs(variant, tmp_path, False) for variant in variants.values())
    if file.stem.startswith('lingoqa'):
        # The main table's study and the model index each have their own copy of the scores.
        index = yaml.safe_load((ROOT / 'configs/model-index.yml').read_text())['Models']
        scores = {entry['Name']: entry.get('PaperScores', {}).get('Lingo-Judge') for entry in index}
        listed = [variant for variant in variants.values() if scores.get(variant.config.stem)]
        assert len(listed) > 1
        for variant in listed:
            assert variant.paper['lingo_judge'] == scores[variant.config.stem], variant.name


@pytest.mark.slow
def test_a_stopped_study_saves_and_goes_on_in_real_processes(study):
    text = "seeds = [0]\nvariants = dict(a=dict(config='smolvlm-256m_camvid', **_long))"
    long = '_long = dict(train_cfg=dict(max_iters=50))\n'
    command = [sys.executable, '-m', 'hopmm.cli', 'study', study(long + text), '--tiny']
    command += ['--processes', '2']
    run = Path('work_dirs/mine_tiny/a/seed-0')
    # A test run in a shell's background ignores Ctrl-C, and the study would inherit that.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, preexec_fn=heed_ctrl_c) as first:
        while not list(run.glob('*/vis_data/scalars.json')) and first.poll() is None:
            time.sleep(0.05)
        first.send_signal(signal.SIGINT)
    assert first.returncode == 143 and 0 < Checkpoint.open(run).meta['iter'] < 50
    assert subprocess.run(command).returncode == 0
    assert Checkpoint.open(run).meta['iter'] == 50 and (run.parents[1] / 'results.md').exists()
