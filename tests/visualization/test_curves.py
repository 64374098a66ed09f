import pytest

from hopmm import UserError
from hopmm.apis import runs
from tests.helpers import logged, tiny_config
from tools.analysis_tools.analyze_logs import draw_curves, read_curves


def test_the_curves_are_what_was_logged_and_a_resumed_run_replaces_its_steps(toy_table, tmp_path):
    runs.train(tiny_config(toy_table, tmp_path, {'train_cfg.max_iters': 3}))
    (first, second, _), scores = logged(tmp_path), logged(tmp_path, 'accuracy')
    resumed = tmp_path / '99999999_000000/vis_data/scalars.json'
    resumed.parent.mkdir(parents=True)
    resumed.write_text('{"loss": 1.0, "step": 3}\n{"loss": 2.0, "st')
    curves = {'_run$': read_curves(tmp_path)}
    figure = draw_curves(curves, ['loss', 'accuracy'], window=2)
    loss, accuracy = (axes.lines[0].get_xydata().T.tolist() for axes in figure.axes)
    assert loss == [[1, 2, 3], [first, (first + second) / 2, (second + 1) / 2]]
    assert accuracy == [[3], scores]
    with pytest.raises(UserError, match='los was not logged; the keys are accuracy'):
        draw_curves(curves, ['los'])
    resumed.write_text('loss: 1\n{}')
    with pytest.raises(UserError, match=r'scalars\.json, line 1'):
        read_curves(tmp_path)
