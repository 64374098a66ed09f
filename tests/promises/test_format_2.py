"""What was stored before a base read videos keeps its separate, unlabelled images."""

import json
import shutil

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from hopmm import HoPInferencer
from hopmm.apis import runs
from hopmm.config.loading import load_config
from hopmm.media import Footage
from tests.helpers import needs_base, read_rows, run_options, write_rows
from tests.layouts import write_video

AS_THEN = {
    'model': dict(video_input=False, max_visual_tokens=0, frame_label=''),
    'train_dataloader': dict(batch_size=1, max_tokens=None, sampler=None),
}


@pytest.fixture
def configure(base_folder, tmp_path):
    write_video(tmp_path / 'v.mp4', frames=60)
    row = dict(video='v.mp4', cameras='rear', answer='No.')
    rows = [dict(row, id=n, start=n // 2, question=f'{n}?') for n in range(4)]
    options = run_options(write_rows(tmp_path / 't.jsonl', rows), tmp_path / 'run')
    options |= {'model.base': base_folder('smolvlm'), 'val_cfg': None}
    options |= {'train_dataloader.dataset.without_share': 0, 'optim_wrapper.optimizer.lr': 1e-2}
    options |= {'train_cfg': dict(max_iters=2, global_batch_size=3)}
    options |= {'default_hooks.checkpoint.interval': 1}
    return lambda more=(): load_config('custom', options | dict(more))


@needs_base
def test_a_run_answers_and_resumes_as_it_began(configure, tmp_path):
    last = runs.train(configure(AS_THEN))
    stored = shutil.copytree(last.with_name('iter_1'), tmp_path / 'stored')
    meta = json.loads((stored / 'meta.json').read_text()) | {'format_version': 2}
    for key in AS_THEN['model']:
        del meta['config']['model'][key]
    (stored / 'meta.json').write_text(json.dumps(meta))

    question = Footage.of([str(tmp_path / 'v.mp4')], cameras=['rear']), 'Go?', 2
    assert HoPInferencer(stored)(*question) == HoPInferencer(last.with_name('iter_1'))(*question)
    going_on = dict(resume=True, load_from=str(stored), work_dir=str(tmp_path / 'again'))
    resumed = runs.train(configure(going_on))
    assert_close(*(load_file(each / 'model.safetensors') for each in (last, resumed)))
    assert HoPInferencer(resumed)(*question) == HoPInferencer(last)(*question)


@needs_base
def test_a_pretrained_models_saved_answers_are_made_again_for_its_new_input(configure, tmp_path):
    out, fresh = tmp_path / 'out.jsonl', tmp_path / 'fresh.jsonl'
    runs.test(configure(AS_THEN), out=out, log_prob=True, pretrained=True)
    before = read_rows(out)
    for path in (out, fresh):
        runs.test(configure(), out=path, log_prob=True, pretrained=True)
    assert before != read_rows(out) == read_rows(fresh)
