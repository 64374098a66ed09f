"""Runs the commands in the docs' bash blocks, in order, on toy files and with tiny models.

bash expands them, and they then run in this process. Those that install, need a cluster or take
hours are checked as far as their files and arguments.
"""

import csv
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

import pytest
from mmengine.config import Config

from hopmm.apis import stages
from hopmm.cli import main
from hopmm.config import loading
from hopmm.config.catalog import find_config
from hopmm.datasets.toy import write_toy_table
from hopmm.models.tiny import shrink
from hopmm.study.plan import read_plan
from tests.helpers import ROOT, read_rows
from tests.layouts import TEAM, write_json, write_video

# Later pages use the files that these make.
FIRST = [ROOT / name for name in ('README.md', 'docs/tour.md')]
PAGES = [
    *FIRST,
    *sorted({*ROOT.glob('*.md'), *ROOT.glob('docs/*.md')} - {*FIRST}),
    *sorted(ROOT.glob('[cp]*/*/README.md')),
]
PROGRAMS = ['hopmm', 'python', 'bash', 'make', 'pip', 'pytest', 'xtuner', 'unzip', 'mim']
PROGRAMS += ['pre-commit', 'source', 'cd', 'export', 'vllm']
RECORDER = ''.join(
    f'function {name} {{ printf "%s\\0" {name} "$@"; printf "\\1"; }}\n' for name in PROGRAMS
)


def files_in(page):
    """The Python blocks whose first line names a file."""
    return re.findall(r'```python\n# (\w+\.py)\n(.*?)```', page.read_text(), re.S)


def commands_in(page):
    blocks = re.findall(r'^ *```bash\n(.*?)^ *```', page.read_text(), re.S | re.M)
    script = RECORDER + '\n'.join(blocks)
    done = subprocess.run(['bash', '-eu', '-c', script], capture_output=True, text=True)
    assert done.returncode == 0, f'{page}: {done.stderr}'
    return [command.split('\0')[:-1] for command in done.stdout.split('\1')[:-1]]


@pytest.mark.parametrize('page', PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_somewhere(page):
    for target, anchor in re.findall(r'\]\((?!http)([^)#]*)#?([^)]*)\)', page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r'^#+ (.*)', path.read_text(), re.M)
            assert anchor in [re.sub(r'[^\w -]', '', t).lower().replace(' ', '-') for t in titles]


@pytest.fixture
def desk(toy_root, tmp_path, monkeypatch):
    """A folder with the files that the docs speak of, in which every model is tiny."""
    import openpyxl

    data = shutil.copytree(toy_root, tmp_path / 'data')
    monkeypatch.setenv('HOPMM_DATA', str(data))
    monkeypatch.chdir(tmp_path)
    for name in ('configs', 'projects', 'tools'):
        Path(name).symlink_to(ROOT / name)
    table = data / 'camvid' / 'qa_test.jsonl'
    rows = [row | {'images': str(table.parent / row['images'][0])} for row in read_rows(table)]
    shutil.copy(rows[0]['images'], 'frame.jpg')
    write_video(Path('videos/friday.mp4'), frames=100, ticks=range(0, 1000, 10))
    columns = ['id', 'images', 'question', 'answer']
    training = data / 'camvid' / 'qa_train.jsonl'
    others = read_rows(write_toy_table(tmp_path, 'other', scenes=24))
    others = [row | {'images': row['images'][0]} for row in others]
    for name, content in {'test': rows, 'train': others, 'clips': others + rows}.items():
        book = openpyxl.Workbook()
        book.active.append([*columns, 'drive', 'speed'])
        for row in content:
            book.active.append([*(row[key] for key in columns), Path(row['images']).stem, 8.5])
        book.save(f'{name}.xlsx')
    with open('ego.csv', 'w', newline='') as file:
        lines = ([*(row[key] for key in columns), 1, 2] for row in rows)
        csv.writer(file).writerows([[*columns, 'speed', 'steering'], *lines])
    (data / 'custom').mkdir()
    for name, content in {'test': rows, 'train': others}.items():
        with open(data / 'custom' / f'{name}.csv', 'w', newline='') as file:
            whole = (row | {'images': tmp_path / row['images']} for row in content)
            csv.writer(file).writerows([columns, *([r[key] for key in columns] for r in whole)])
    write_json(Path('team.json'), TEAM)
    monkeypatch.syspath_prepend(tmp_path)
    with open('baseline.jsonl', 'w') as file:
        file.writelines(f'{{"id": "{row["id"]}", "answer": "No."}}\n' for row in rows)

    def make_tiny(cfg, check=loading.check_config):
        check(cfg)
        cfg.merge_from_dict({'precision': 'fp32', 'train_cfg.max_iters': 1})
        cfg.model, cfg.default_hooks.logger.interval = shrink(cfg.model), 1
        if cfg.model.type == 'HoP':
            cfg.train_cfg.global_batch_size, cfg.model.max_new_tokens = 2, 2
        for loader in filter(None, (cfg.get(f'{k}_dataloader') for k in ('train', 'val', 'test'))):
            loader.num_workers = 0
            loader.dataset.pop('indices', None)
            if not os.path.exists(str(loader.dataset.get('ann_file', '.'))):
                loader.dataset.update(ann_file=str(training), split=None, media_root=None)

    monkeypatch.setattr(loading, 'check_config', make_tiny)
    monkeypatch.setattr(stages, 'load_config', lambda name: Config.fromfile(find_config(name)))
    monkeypatch.setattr(stages, '_run_to_the_end', train_in_this_process)
    monkeypatch.setattr('uvicorn.Server.run', lambda *_: None)
    monkeypatch.setattr(
        'hopmm.serving.server._bind', lambda *_: socket.create_server(('127.0.0.1', 0))
    )


def train_in_this_process(command):
    assert main(command[command.index('train') :]) == 0


def correct_the_labels():
    """What docs/labelling.md has its reader do in a spreadsheet."""
    import openpyxl

    book = openpyxl.load_workbook('labels.xlsx')
    book.active['E2'], book.active['E3'] = 'Yes.', 'No.'
    book.save('corrected.xlsx')
    book.active.delete_rows(5, book.active.max_row)
    book.save('held-out.xlsx')
    return True


def parses(monkeypatch, run):
    """Whether the program takes its arguments. It ends once they are read."""

    def parse_and_stop(parser, *args, parse=ArgumentParser.parse_args):
        parse(parser, *args)
        raise StopIteration

    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(ArgumentParser, 'parse_args', parse_and_stop)
        run()
    return True


def works(program, words, monkeypatch):
    if program == 'bash' and words[0] == 'tools/launch.sh':
        assert words[1].isdigit() and words[2:4] == ['-m', 'hopmm.cli']
        program, words = 'hopmm', words[4:]
    elif program == 'bash':  # one process stands in for the N
        name, count = ('train', 2) if words[0] == 'tools/dist_train.sh' else ('test', 3)
        assert Path(words[0]).is_file() and words[count].isdigit()
        program, words = 'hopmm', [name, *words[1:count], *words[count + 1 :]]
    elif program == 'python' and words[0] in ('tools/train.py', 'tools/test.py'):
        program, words = 'hopmm', [Path(words[0]).stem, *words[1:]]
    if program == 'hopmm':
        if words[0] == 'study':  # its runs are other processes, whose models would not be tiny
            return parses(monkeypatch, lambda: main(words)) and bool(read_plan(words[1]).variants)
        if any(re.search(r'(Qwen|google)/', word) for word in words):  # a large download
            return parses(monkeypatch, lambda: main(words))
        if {'--judge-url', '--engine-url'} & set(words):  # nothing of the tests' listens there
            return parses(monkeypatch, lambda: main(words))
        if '--split' in words or words[-1] in ('train.jsonl', 'val.jsonl', 'test.jsonl'):  # BDD-X
            return parses(monkeypatch, lambda: main(words))
        if words[0] == 'train' and '--work-dir' not in words:  # another page may have trained it
            shutil.rmtree(Path('work_dirs', Path(words[1]).name.removesuffix('.py')), True)
        return main(words) == 0 and ('labels.xlsx' not in words or correct_the_labels())
    if program == 'python' and words[0] != '-m':
        monkeypatch.setattr(sys, 'argv', words)
        if 'benchmark' in words[0]:
            return parses(monkeypatch, lambda: runpy.run_path(words[0], run_name='__main__'))
        with pytest.raises(SystemExit) as end:
            runpy.run_path(words[0], run_name='__main__')
        return end.value.code == 0
    if program == 'pytest' and words[0].startswith('test_'):  # a tutorial's
        (test,) = (f for name, f in runpy.run_path(words[0]).items() if name.startswith('test_'))
        test()
        return True
    if program == 'vllm':
        return Path(words[1], 'config.json').is_file()
    if program == 'make':
        return subprocess.run(['make', '-n', *words], cwd=ROOT, capture_output=True).returncode == 0
    extras = ','.join(re.findall(r'\.\[(.*)\]', ' '.join(words)))
    assert all(
        f"'{name}':" in (ROOT / 'setup.py').read_text() for name in extras.split(',') if name
    )
    return all((ROOT / w).exists() for w in words if w.startswith(('configs/', 'projects/')))


@pytest.mark.slow
@pytest.mark.usefixtures('desk')
def test_the_docs_commands_run(monkeypatch, capsys):
    failures, commands = [], {page: commands_in(page) for page in PAGES}
    for page in PAGES:
        for name, source in files_in(page):
            Path(name).write_text(source)
        for program, *words in commands[page]:
            if not works(program, words, monkeypatch):
                failures.append(f'{page.name}: {program} {words}: {capsys.readouterr().err[-300:]}')
    assert sum(map(len, commands.values())) > 50 and not failures, '\n'.join(failures)
