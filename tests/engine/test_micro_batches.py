from hypothesis import given, settings
from hypothesis import strategies as st

from hopmm.apis import runs
from hopmm.engine.micro_batches import micro_batches
from hopmm.models import VLMLanguageModel
from hopmm.structures import Sample
from tests.helpers import build, frame, needs_base, tiny_config

pytestmark = needs_base


def test_a_micro_batch_holds_what_the_llm_can_take_within_the_limit(base_folder):
    model, shapes = build(dict(type='HoP', base=base_folder('idefics3'))), []
    model.llm.lm.register_forward_pre_hook(
        lambda _, __, inputs: shapes.append(inputs['input_ids'].shape), with_kwargs=True
    )
    clips = [[], [frame(0)], [frame(1)], [frame(2), frame(3)]]
    rows = st.lists(st.tuples(st.sampled_from(clips), st.integers(1, 9)), min_size=1, max_size=9)

    @settings(max_examples=25, deadline=None, derandomize=True)
    @given(rows, st.integers(1, 9), st.integers(20, 500))
    def check(rows, max_samples, max_tokens):
        samples = [Sample('Go? ' * words, clip, ['No.']) for clip, words in rows]
        chunks = micro_batches(model, samples, max_samples, max_tokens)
        assert sorted(id(each) for chunk in chunks for each in chunk) == sorted(map(id, samples))
        for chunk in chunks:
            model(chunk)
            assert len(chunk) <= max_samples
            assert len(chunk) == 1 or shapes[-1].numel() <= max_tokens

    check()


def test_custom_runs_each_clips_prefix_once_by_default(toy_table, tmp_path, monkeypatch):
    cfg = tiny_config(toy_table, tmp_path, {'val_cfg': None, 'train_cfg.max_epochs': 1}, 'custom')
    cfg.train_dataloader.dataset.without_share = 0
    passes, forward = [], VLMLanguageModel.forward

    def counting(llm, samples, visual):
        passes.append((len(samples), len(set(visual.originals))))
        return forward(llm, samples, visual)

    monkeypatch.setattr(VLMLanguageModel, 'forward', counting)
    runs.train(cfg)
    assert passes == [(12, 4)]
