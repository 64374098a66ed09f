"""What the last release's user docs show must work today, or have an upgrade step."""

import argparse
import re
from pkgutil import resolve_name
from unittest.mock import patch

import pytest
from mmengine.registry import Registry

from hopmm import registry
from hopmm.cli import main
from hopmm.config.catalog import find_study, list_models
from hopmm.evaluation import METRIC_NAMES
from tests.helpers import ROOT
from tests.promises.releases import checked_out
from tests.test_docs import desk, pages_under, run_steps, steps_in  # noqa: F401

RELEASE = 'bce9e45'
# What breaks on purpose: a text of the release's docs, and the text that a user writes today. It is
# replaced on every page. CHANGELOG.md must have each word that is added, or else each that goes.
UPGRADE_STEPS = {
    f'hopmm test {name} --cfg-options': f'hopmm test {name} --pretrained --cfg-options'
    for name in ('smolvlm-256m_camvid', 'hop_smolvlm-256m_camvid')
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope='module')
def release(tmp_path_factory):
    return checked_out(RELEASE, tmp_path_factory)


@pytest.fixture(scope='module')
def pages(release):
    """The release's user docs, after the upgrade steps."""
    pages = pages_under(release)
    del pages['CONTRIBUTING.md'], pages['docs/architecture.md']
    for old, new in UPGRADE_STEPS.items():
        assert any(old in text for text in pages.values()), f'no page of {RELEASE} has {old!r}'
        pages = {page: text.replace(old, new) for page, text in pages.items()}
    return pages


@pytest.fixture(scope='module')
def text(pages):
    return '\n'.join(pages.values())


def words_in(text):
    return set(re.findall(r'[\w-]+(?:[./][\w-]+)*', text))


def source_under(root, *patterns):
    return '\n'.join(path.read_text() for pattern in patterns for path in root.glob(pattern))


def test_each_upgrade_step_is_told_in_the_changelog():
    told = words_in(source_under(ROOT, 'CHANGELOG.md'))
    for old, new in UPGRADE_STEPS.items():
        changed = words_in(new) - words_in(old) or words_in(old) - words_in(new)
        assert changed and changed <= told, f'CHANGELOG.md lacks a step for {old!r} -> {new!r}'


def not_among(steps, others):
    """The steps that `others` lack, with all that they need, in order."""
    wanted, pending = set(), set(steps) - set(others)
    while pending:
        wanted |= pending
        pending = {need for step in pending for need in step.needs} - wanted
    return [step for step in steps if step in wanted]


def test_a_step_runs_if_it_or_its_inputs_differ_and_brings_only_what_it_needs():
    page = """
```python
# a.py
ann_file = 'parts/train.jsonl'
```
```bash
hopmm data split all.csv parts
hopmm train a.py
hopmm train b
hopmm export --model work_dirs/a --out exports/a
hopmm ask x.jpg --model exports/a
```
"""

    def rerun_after(old, new):
        then, today = (steps_in({'page': text}) for text in (page, page.replace(old, new)))
        return [step.words[0] for step in not_among(then, today)]

    assert rerun_after('', '') == []
    assert rerun_after('train b', 'train c') == ['train']
    whole = ['a.py', 'data', 'train', 'export', 'ask']
    assert rerun_after('x.jpg', 'y.jpg') == rerun_after('ann_file', 'table') == whole


@pytest.mark.usefixtures('desk')
def test_the_blocks_that_todays_docs_lack_still_run(pages, monkeypatch, capsys):
    """tests/test_docs.py runs the others."""
    run_steps(not_among(steps_in(pages), steps_in(pages_under(ROOT))), monkeypatch, capsys)


def test_the_python_names_are_still_there(release, text):
    names = set(
        re.findall(r'(?:`|::: )(hopmm(?:\.\w+)+)', text + source_under(release, 'docs/api/*'))
    )
    names -= {'hopmm.json', 'hopmm.plugins'}  # a file, and a group of entry points
    for module, imported in re.findall(r'^from (hopmm\S*) import (.*)', text, re.M):
        names |= {f'{module}.{name}' for name in imported.split(', ')}
    assert {'hopmm.HoPInferencer', 'hopmm.apis.runs.train', 'hopmm.UserError'} < names
    for name in sorted(names):
        resolve_name(name)


def test_the_registered_names_are_still_there(release, pages, text):
    source = source_under(release, 'hopmm/**/*.py')
    then = set(re.findall(r'register_module\(\)\n(?:@.*\n)*class (\w+)', source))
    metrics = pages['docs/evaluation.md'].partition('\n## Metrics\n')[2].partition('\n## ')[0]
    first_cells = ' '.join(re.findall(r'^\| `.*? \|', metrics, re.M))
    shown = then & words_in(text) | set(re.findall(r'`(\w+)`', first_cells))
    assert {'SceneWords', 'QADataset', 'WarmupCosineLR', 'rouge_l'} < shown
    registries = [each for each in vars(registry).values() if type(each) is Registry]
    for each in registries:
        each.import_from_location()
    assert not shown.difference(METRIC_NAMES, *(each.module_dict for each in registries))


def test_the_configs_studies_and_tools_are_still_there(release, text):
    words = words_in(text)
    configs = words & {path.stem for path in release.glob('configs/[!_]*/**/*.py')}
    assert len(configs) > 20 and not configs.difference(list_models())
    for study in words & {path.stem for path in release.glob('configs/_studies_/*.py')}:
        find_study(study)
    paths = {word for word in words if re.match(r'(configs|projects|tools)/.*\.(py|sh)', word)}
    paths |= {f'configs/{base}' for base in re.findall(r'hopmm::([\w/.-]+\.py)', text)}
    assert 'tools/slurm_train.sh' in paths
    assert not [path for path in paths if (release / path).exists() and not (ROOT / path).exists()]


def flags_by_command(parser):
    yield parser.prog, {flag for action in parser._actions for flag in action.option_strings}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_by_command(command)


def test_the_commands_and_flags_are_still_there(release, text):
    with (
        patch.object(argparse.ArgumentParser, 'parse_args', autospec=True) as parse,
        patch('hopmm.cli.run_command'),
    ):
        main([])
    today = dict(flags_by_command(parse.call_args.args[0]))
    # A flag beside its command, in a synopsis or a sentence, must be that command's.
    beside = r'(?:^|`)(hopmm (?:data )?[a-z-]+)((?:[^`#\n]|\n {4,})*)'
    synopses = re.sub(r'python tools/(train|test)\.py', r'hopmm \1', text)
    synopses = ''.join(re.findall(r'```text\n.*?```|`hopmm [^`]*`', synopses, re.S))
    shown = re.findall(beside, synopses, re.M)
    assert len(shown) > 50
    for command, rest in shown:
        assert set(re.findall(r'--[a-z-]+', rest)) <= today[command], command + rest
    # Any other, if it was hopmm's and not pip's or vLLM's, must be some command's or tool's.
    flag = r'--[a-z][a-z-]+'
    then = set(re.findall(f"'({flag})'", source_under(release, 'hopmm/cli/*.py', 'tools/**/*.py')))
    then |= set(re.findall(r'--against-\w+', text))
    tools = re.findall(f"'({flag})'", source_under(ROOT, 'tools/**/*.py'))
    shown = then & set(re.findall(flag, text))
    assert len(shown) > 50 and not shown.difference(tools, *today.values())
