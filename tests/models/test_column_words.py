"""`ColumnWords`: a table's columns, told from a template."""

import json
import random

import numpy as np
import pytest
import torch
from mmengine.config import Config
from torch.testing import assert_close

from hopmm import HoPInferencer, UserError
from hopmm.apis.data.checking import check_data
from hopmm.apis.label import label
from hopmm.datasets.toy import write_toy_table
from hopmm.models import ColumnWords
from hopmm.models.tiny import shrink
from hopmm.readers import RecordFile
from hopmm.structures import Clip, Context, Sample, View
from hopmm.structures.context import inputs_of
from hopmm.testing import check_hint
from tests.helpers import SMALL_PARTS, error_of, frame, mixed_batch, output_of, tiny_model
from tests.layouts import write_video

SPEED = 'Speed: {speed:.0f} km/h.'


def told(template, frames=1, **fields):
    hint, view = ColumnWords(8, template), View('pad', 64, 8)
    sample = Sample('Go?', [frame(0)] * frames, fields=fields, origin='t.csv, line 2')
    context = Context(view, torch.device('cpu'), inputs_of([sample], view))
    return hint.describe({}, hint.declared_inputs(context))


@pytest.mark.parametrize('cell', [41.7, '41.7', ' 41,7 ', np.float32(41.7), [41.7], '[41.7]', 42])
def test_a_number_is_told_once_however_it_was_saved(cell):
    assert told(SPEED, frames=2, **{'Speed ': cell}) == ['', ' Speed: 42 km/h.']


def test_the_text_is_pythons_format_of_the_numbers():
    draw = random.Random(0)
    for _ in range(200):
        a, b = draw.uniform(-1, 1) * 10 ** draw.randint(-6, 6), draw.randint(-999, 999)
        spec = draw.choice(['.2f', '+.0f', 'g', '.1%'])
        template = f'{{{{A}}}} {{a:{spec}}}, {{b}}, {{a:.1e}}'
        is_zero = float(format(a, spec).rstrip('%')) == 0  # which is told without a minus
        expected = [f' {{A}} {abs(a) if is_zero else a:{spec}}, {b}, {a:.1e}']
        assert told(template, a=str(a), b=str(b)) == told(template, a=a, b=float(b)) == expected


@pytest.mark.parametrize(
    ('cell', 'word'), [(-0.2, '0'), ('\N{MINUS SIGN}3', '-3'), ('NaN', 'unknown')]
)
def test_signs_and_missing_numbers(cell, word):
    assert told(SPEED, speed=cell) == [f' Speed: {word} km/h.']


def test_the_missing_value_of_a_nullable_pandas_column_is_unknown():
    speeds = pytest.importorskip('pandas').array([42, None], dtype='Int64')
    assert told(SPEED, speed=speeds[1]) == [' Speed: unknown km/h.']
    assert told('{x}', 2, x=speeds) == [' 42', ' unknown']


@pytest.mark.parametrize(
    'cell', ['[42, nan]', '[42.0, null]', '[42. nan]', '[42; ]', '42,0;', (42, None)]
)
@pytest.mark.parametrize('template', ['{x}', '{x:.0f}', '{x:d}'])
def test_a_list_is_read_however_it_was_saved(template, cell):
    assert told(template, 2, x=cell) == [' 42', ' unknown']


@pytest.mark.parametrize(
    ('cells', 'word'),
    [
        ([1, 1.0, '1.0', '1,0'], '1'),
        ([True, 'TRUE', 'true'], 'True'),
        ([np.float32(12.3), '12,3', '12.30'], '12.3'),
        ([0.125, '0,125'], '0.125'),
        ([48.123456789], '48.123456789'),
        (['007'], '007'),
        (['wet; dark'], 'wet; dark'),
    ],
)
def test_a_value_without_a_format_has_one_spelling(cells, word):
    assert {told('{x}', x=cell)[0] for cell in cells} == {f' {word}'}


def test_a_cell_that_is_no_text_is_refused():
    with pytest.raises(UserError, match='"x" must be text'):
        told('{x}', x=dict(gear=1))


def test_two_merged_frames_tell_both_values():
    frames = [frame(0)] * 4
    inputs = dict(clips=[Clip(frames, 1), Clip(frames, 3)], fields=[dict(x=[1, 2, 3, 4])] * 2)
    context = Context(View('pad', 64, 8), torch.device('cpu'), inputs)
    assert ColumnWords(8, '{x}.').describe({}, context) == [' 1. 2.', ' 3. 4.']


def test_lists_follow_each_frame_and_empty_cells_are_unknown():
    template = '{speed:.1f} in {ego.gear}, {Road type}.'
    fields = {'speed': '[3, None]', 'ego.gear': '{D}', 'road_type': float('nan')}
    assert told(template, 2, **fields) == [' 3.0 in {D}, unknown.', ' unknown in {D}, unknown.']


@pytest.mark.parametrize(
    ('fields', 'message'),
    [
        (dict(sped=3), 'this model needs "speed"'),
        (dict(speed=[1, 2, 3]), '"speed" has 3 values for 2 frame'),
        *((dict(speed=x), '"speed" must be a number') for x in ('3 km/h', '1,234', 'inf', True)),
    ],
)
def test_a_bad_cell_is_refused_with_its_row(fields, message):
    with pytest.raises(UserError, match=f't.csv, line 2: {message}'):
        told(SPEED, 2, **fields)


@pytest.mark.parametrize(
    'template', ['Fast.', '{}', '{a', '{a:s}', '{Tag}', '{a!r}', '{a:{b}}', None]
)
def test_a_bad_template_is_refused(template):
    with pytest.raises(UserError, match=r'template .*; write it as'):
        ColumnWords(8, template)


def test_the_llm_gets_the_text_after_the_last_frame():
    check_hint(dict(type='ColumnWords', template=SPEED), [dict(speed=3), dict(speed='')])
    model = tiny_model(hints=dict(ego=dict(type='ColumnWords', template=SPEED)), fusion=None)
    tokens = model.embed_frames([Sample('Go?', [frame(1)] * 2, fields=dict(speed=30))])
    first, last = (values[mask] for values, mask in zip(tokens.values, tokens.mask, strict=True))
    words = model.llm.lm.model.get_input_embeddings().weight[model.llm.tokenize(' Speed: 30 km/h.')]
    assert_close(last, torch.cat([first, words]))
    assert model([mixed_batch()[1]]).isfinite().all()  # a row without frames needs no speed


def test_it_trains_answers_and_exports_with_no_code(tmp_path, capsys):
    write_toy_table(tmp_path, 'toy', scenes=1)
    picture, table, run = tmp_path / 'images/toy/toy-0000.png', tmp_path / 't.csv', tmp_path / 'run'
    table.write_text(f'images,question,answer,speed\n{picture},Go?,No.,0\n{picture},Go?,Yes.,fast')
    train = 'train', 'smolvlm-256m_camvid', '--tiny', '--no-validate', '--work-dir', run
    options = ['--cfg-options', f'train_dataloader.dataset.ann_file={table}']
    options += ['model.hints.ego.type=ColumnWords', 'model.hints.ego.template=At {speed:.0f}, say.']
    assert 'line 3: "speed" must be a number' in error_of(capsys, *train, *options, '--dry-run')
    table.write_text(table.read_text().replace('fast', '50;60'))
    assert 'line 3: "speed" has 2 values' in error_of(capsys, *train, *options, '--dry-run')
    table.write_text(table.read_text().replace('50;60', '50'))
    output_of(capsys, *train, *options, 'train_dataloader.num_workers=0')
    output_of(capsys, 'export', '--model', run, '--out', tmp_path / 'export')

    ask = 'ask', picture, '-q', 'Go?', '--model', tmp_path / 'export', '--max-new-tokens', 1
    assert 'needs "speed"' in error_of(capsys, *ask)
    assert json.loads(output_of(capsys, *ask, '--field', 'speed=8.5', '--json'))
    seen = HoPInferencer(run).explain(picture, 'Go?', 1, fields=dict(speed=12.2))
    assert seen.frames[0].words['ego'].strip() == 'At 12, say.'

    table.write_text(table.read_text().replace(',50', ',fast'))
    (problem,) = check_data(RecordFile(table), model=HoPInferencer(run).model)['problems']
    assert 'line 3: "speed" must be a number' in problem


def test_a_list_is_not_replayed_in_every_window(tmp_path):
    video, table = write_video(tmp_path / 'v.mp4', 50), tmp_path / 't.csv'
    table.write_text(f'video,speed\n{video},1;2;3;4;5')
    hints = dict(ego=dict(type='ColumnWords', template=SPEED))
    model = Config(dict(model=shrink(SMALL_PARTS | dict(hints=hints, fusion=None))))
    options = dict(model=model, choices=['Yes.', 'No.'], workers=0)
    assert label(table, 'Go?', out=tmp_path / 'whole.csv', window=5, **options).rows == 1
    cut = label(table, 'Go?', out=tmp_path / 'cut.csv', window=2, **options)
    assert cut.rows == 0 and '"speed" lists a value for each frame' in str(cut.problems[0])
