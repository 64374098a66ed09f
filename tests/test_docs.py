"""Runs the docs' bash blocks in order, then their Python blocks, on toy files and tiny models.

bash expands the commands, and they then run in this process. Those that install, need a cluster or
take hours are checked as far as their files and arguments.
"""

import csv
import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import traceback
from argparse import ArgumentParser
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from mmengine.config import Config
from mmengine.registry import Registry

from hopmm import registry
from hopmm.apis import stages
from hopmm.apis.study.plan import read_plan
from hopmm.cli import main
from hopmm.config import loading
from hopmm.config.catalog import find_config
from hopmm.datasets.toy import write_toy_table
from hopmm.models.tiny import shrink
from tests.helpers import ROOT, mixed_batch, read_rows, tiny_model, write_rows
from tests.layouts import TEAM, write_json, write_picture, write_toy_coco, write_video

PROGRAMS = ['hopmm', 'python', 'bash', 'make', 'pip', 'pytest', 'xtuner', 'unzip', 'mim']
PROGRAMS += ['pre-commit', 'source', 'cd', 'export', 'vllm']
PROGRAM_MODULE = 'docs_program'
RECORDER = ''.join(
    f'function {name} {{ printf "%s\\0" {name} "$@"; printf "\\1"; }}\n' for name in PROGRAMS
)


@dataclass(frozen=True)
class Step:
    """A command, a `file` to save or a page's `program`. Equal steps do the same work."""

    program: str
    words: tuple[str, ...]
    needs: frozenset = frozenset()
    """The earlier steps that write what it reads."""
    page: str = field(default='', compare=False)


def pages_under(root):
    """Each page's text by its path, in the order of running."""
    first = [root / 'README.md', root / 'docs/tour.md']  # later pages use the files that these make
    others = sorted({*root.glob('*.md'), *root.glob('docs/*.md')} - {*first})
    paths = [*first, *others, *sorted(root.glob('[cp]*/*/README.md'))]
    return {str(path.relative_to(root)): path.read_text() for path in paths}


def steps_in(pages):
    steps, writers = [], {}

    def add(page, program, *words):
        needs = frozenset(() if program == 'file' else writers_of(' '.join(words), writers))
        steps.append(Step(program, words, needs, page))
        writers.update(dict.fromkeys(outputs_of(program, words), steps[-1]))

    for page, text in pages.items():
        for name, source in re.findall(r'```python\n# (\w+\.py)\n(.*?)```', text, re.S):
            add(page, 'file', name, source)
        for program, *words in commands_in(page, text):
            add(page, *as_hopmm(program, words))
    for page, text in pages.items():
        blocks = re.findall(r'```python\n(?!# \w+\.py\n)(.*?)```', text, re.S)
        # Nothing of the tests' listens at a client's address.
        if blocks := [block for block in blocks if 'base_url' not in block]:
            add(page, 'program', *blocks)
    return steps


def commands_in(page, text):
    script = RECORDER + '\n'.join(re.findall(r'^ *```bash\n(.*?)^ *```', text, re.S | re.M))
    done = subprocess.run(['bash', '-eu', '-c', script], capture_output=True, text=True)
    assert done.returncode == 0, f'{page}: {done.stderr}'
    return [command.split('\0')[:-1] for command in done.stdout.split('\1')[:-1]]


def as_hopmm(program, words):
    """Turns a launcher or a tool into the command that it stands for, in one process."""
    if program == 'bash' and words[0] == 'tools/launch.sh':
        assert words[1].isdigit() and words[2:4] == ['-m', 'hopmm.cli']
        return 'hopmm', *words[4:]
    if program == 'bash':
        name, count = ('train', 2) if words[0] == 'tools/dist_train.sh' else ('test', 3)
        assert (ROOT / words[0]).is_file() and words[count].isdigit()
        return 'hopmm', name, *words[1:count], *words[count + 1 :]
    if program == 'python' and words[0] in ('tools/train.py', 'tools/test.py'):
        return 'hopmm', Path(words[0]).stem, *words[1:]
    return program, *words


def writers_of(text, writers):
    """The steps that write a path that is named in `text`, or in a file that it names."""
    for path, step in writers.items():
        if re.search(rf'(?<![\w./-]){re.escape(path)}(?![\w-])', text):
            yield step
            if step.program == 'file':
                others = {key: each for key, each in writers.items() if key != path}
                yield from writers_of(step.words[1], others)


def outputs_of(program, words):
    if program == 'file':
        yield words[0].removesuffix('.py')  # as an import names it
    elif words[:1] == ('tools/train_stages.py',):
        earlier = stages.earlier_stages(Config.fromfile(find_config(words[1])))
        yield from (f'work_dirs/{name}' for name in (words[1], *dict(earlier).values()))
    elif program == 'hopmm' and not is_only_parsed(words):
        flags = '--out', '--work-dir', '--folder'
        yield from (words[index + 1] for index, word in enumerate(words) if word in flags)
        if words[0] == 'train' and '--work-dir' not in words:
            yield default_work_dir(words) + '_tiny' * ('--tiny' in words)
        if words[:2] == ('data', 'split'):
            yield words[3]
        if writes_the_labels(words):
            yield from ('corrected.xlsx', 'held-out.xlsx', 'labels-checked.jsonl')


def is_only_parsed(words):
    return bool(
        words[0] == 'study'  # its runs are other processes, whose models would not be tiny
        or any(re.search(r'(Qwen|google)/', word) for word in words)  # a large download
        or {'--judge-url', '--engine-url', '--endpoint'}
        & set(words)  # nothing of the tests' listens there
        or '--split' in words  # BDD-X, as below
        or words[-1] in ('train.jsonl', 'val.jsonl', 'test.jsonl')
    )


def default_work_dir(words):
    return f'work_dirs/{Path(words[1]).name.removesuffix(".py")}'


def writes_the_labels(words):
    return words[0] == 'label' and '--out labels.xlsx' in ' '.join(words)


@pytest.mark.parametrize('page', pages_under(ROOT))
def test_each_link_leads_somewhere(page):
    page = ROOT / page
    for target, anchor in re.findall(r'\]\((?!http)([^)#]*)#?([^)]*)\)', page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r'^#+ (.*)', path.read_text(), re.M)
            assert anchor in [re.sub(r'[^\w -]', '', t).lower().replace(' ', '-') for t in titles]


def keep_the_splits_apart(data):
    """The toy layouts have the same drives and frames in every split, which would be a leak."""
    for split in ('val', 'test'):
        table = write_toy_table(data / 'camvid', f'qa_{split}', scenes=4)
        rows = [row | {'drive': f'{split}{n // 6}'} for n, row in enumerate(read_rows(table))]
        write_rows(table, rows)
        write_rows(table.with_name(f'qa2_{split}.jsonl'), rows[::2])
    for number, picture in enumerate(sorted(data.glob('drivelm/nuscenes/samples/*/*')), start=100):
        write_picture(
            data / 'drivelm/nuscenes/trained' / picture.parent.name / picture.name, number
        )
    for table in data.glob('drivelm/*train*.json'):
        (scene,) = json.loads(table.read_text().replace('/samples/', '/trained/')).values()
        write_json(table, {'trained': scene})


@pytest.fixture
def desk(toy_root, tmp_path, monkeypatch):
    """A folder with the files that the docs speak of, in which every model is tiny."""
    import openpyxl

    data = shutil.copytree(toy_root, tmp_path / 'data')
    monkeypatch.setenv('HOPMM_DATA', str(data))
    monkeypatch.chdir(tmp_path)
    for name in ('configs', 'projects', 'tools'):
        Path(name).symlink_to(ROOT / name)
    keep_the_splits_apart(data)
    table = data / 'camvid' / 'qa_test.jsonl'
    rows = [row | {'images': str(table.parent / row['images'][0])} for row in read_rows(table)]
    for name in ('frame.jpg', '0.jpg', '1.jpg'):
        shutil.copy(data / 'camvid/test/0001TP_0.jpg', name)
    for day, frames in (('friday', 100), ('monday', 8)):
        write_video(Path(f'videos/{day}.mp4'), frames, ticks=range(0, 10 * frames, 10))
    Path('my_hint.py').touch()  # docs/plugins.md defines the hint itself, and then imports this
    columns = ['id', 'images', 'question', 'answer']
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
    for split in ('train', 'val'):
        write_toy_coco(Path('coco'), split)
    monkeypatch.syspath_prepend(tmp_path)
    with open('baseline.jsonl', 'w') as file:
        file.writelines(f'{{"id": "{row["id"]}", "answer": "No."}}\n' for row in rows)

    def make_tiny(cfg, check=loading.check_config):
        check(cfg)
        cfg.merge_from_dict({'precision': 'fp32', 'train_cfg.max_iters': 1})
        cfg.model, cfg.default_hooks.logger.interval = shrink(cfg.model), 1
        if 'train_head' in cfg:
            cfg.train_head.max_iters = 1
        if cfg.model.type == 'HoP':
            cfg.train_cfg.global_batch_size, cfg.model.max_new_tokens = 2, 2
        for split in ('train', 'val', 'test'):
            if loader := cfg.get(f'{split}_dataloader'):
                loader.num_workers = 0
                loader.dataset.pop('indices', None)
                if not os.path.exists(str(loader.dataset.get('ann_file', '.'))):
                    stand_in = str(data / 'camvid' / f'qa_{split}.jsonl')
                    loader.dataset.update(ann_file=stand_in, split=None, media_root=None)

    monkeypatch.setattr(loading, 'check_config', make_tiny)
    monkeypatch.setattr(stages, 'load_config', lambda name: Config.fromfile(find_config(name)))
    monkeypatch.setattr(stages, 'work_through', train_in_this_process)
    monkeypatch.setattr('uvicorn.Server.run', lambda *_: None)
    monkeypatch.setattr(
        'hopmm.serving.server._bind', lambda *_, **__: socket.create_server(('127.0.0.1', 0))
    )
    yield
    forget_plugins(tmp_path)


def forget_plugins(folder):
    """Removes the docs' plugins, so that another desk can define them anew."""
    modules = {PROGRAM_MODULE, *(path.stem for path in folder.glob('*.py'))}
    for name in modules:
        sys.modules.pop(name, None)
    for parts in (each.module_dict for each in vars(registry).values() if type(each) is Registry):
        for name in [name for name, part in parts.items() if part.__module__ in modules]:
            del parts[name]


def train_in_this_process(jobs, *_):
    for command, _ in (step for job in jobs for step in job):
        assert main(command) == 0


def correct_the_labels():
    """What docs/labelling.md has its reader do in a spreadsheet, and in the page."""
    import openpyxl

    header, *rows = openpyxl.load_workbook('labels.xlsx').active.values
    rows = [dict(zip(header, row, strict=True)) for row in rows]
    for name, video in (('corrected', 'friday'), ('held-out', 'monday')):
        book = openpyxl.Workbook()
        book.active.append(header)
        for row in (row for row in rows if video in row['file']):
            row.update(answer=('Yes.', 'No.')[row['start'] % 8 > 0], checked='x')
            book.active.append(list(row.values()))
        book.save(f'{name}.xlsx')
    return write_rows(Path('labels-checked.jsonl'), [r for r in rows if 'friday' in r['file']])


def parses(monkeypatch, run):
    """Whether the program takes its arguments. It ends once they are read."""

    def parse_and_stop(parser, *args, parse=ArgumentParser.parse_args):
        parse(parser, *args)
        raise StopIteration

    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(ArgumentParser, 'parse_args', parse_and_stop)
        run()
    return True


def run_tests_in(namespace):
    for name, test in list(namespace.items()):
        if name.startswith('test_') and callable(test):
            test()
    return True


def works(program, words, monkeypatch):
    if program == 'file':
        return Path(words[0]).write_text(words[1])
    if program == 'program':
        namespace = {'__name__': PROGRAM_MODULE}
        for block in words:
            if 'prefill(samples' in block:  # a decoding loop, which takes these as given
                namespace.update(model=tiny_model(), samples=mixed_batch())
            exec(block, namespace)
        return run_tests_in(namespace)
    if program == 'hopmm':
        if is_only_parsed(words):
            is_sound = words[0] != 'study' or read_plan(words[1]).variants
            return parses(monkeypatch, lambda: main(words)) and is_sound
        if words[0] == 'train' and '--work-dir' not in words:  # another page may have trained it
            shutil.rmtree(default_work_dir(words), ignore_errors=True)
        return main(words) == 0 and (not writes_the_labels(words) or correct_the_labels())
    if program == 'python' and words[0] != '-m':
        monkeypatch.setattr(sys, 'argv', words)
        if 'benchmark' in words[0]:
            return parses(monkeypatch, lambda: runpy.run_path(words[0], run_name='__main__'))
        with pytest.raises(SystemExit) as end:
            runpy.run_path(words[0], run_name='__main__')
        return end.value.code == 0
    if program == 'pytest' and words[0].startswith('test_'):  # a tutorial's
        return run_tests_in(runpy.run_path(words[0]))
    if program == 'vllm':
        return Path(words[1], 'config.json').is_file()
    if program == 'make':
        return subprocess.run(['make', '-n', *words], cwd=ROOT, capture_output=True).returncode == 0
    extras = ','.join(re.findall(r'\.\[(.*)\]', ' '.join(words)))
    assert all(
        f"'{name}':" in (ROOT / 'setup.py').read_text() for name in extras.split(',') if name
    )
    return all((ROOT / w).exists() for w in words if w.startswith(('configs/', 'projects/')))


def run_steps(steps, monkeypatch, capsys):
    """Runs them all, and then fails with a line for each that did not work."""
    failures = []
    for step in steps:
        try:
            if works(step.program, list(step.words), monkeypatch):
                continue
            cause = capsys.readouterr().err[-300:]
        except (Exception, SystemExit):  # argparse exits on an unknown flag
            cause = capsys.readouterr().err[-300:] + traceback.format_exc(limit=-5)
        failures.append(f'{step.page}: {step.program} {" ".join(step.words)!r:.300}: {cause}')
    assert not failures, '\n'.join(failures)


@pytest.mark.slow
@pytest.mark.usefixtures('desk')
def test_the_docs_commands_and_programs_run(monkeypatch, capsys):
    steps = steps_in(pages_under(ROOT))
    assert len(steps) > 50
    run_steps(steps, monkeypatch, capsys)
