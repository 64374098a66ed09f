"""A clip's questions share its prefill. Each question alone is the reference."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from hopmm.models.tiny import shrink
from hopmm.structures import Sample
from projects.ego_state_hint import EgoStateHint
from projects.qa_vit import QAViTEncoder
from tests.apis.test_export import QWEN3_VL_PARTS
from tests.helpers import (
    PAPER_PARTS,
    SMALL_PARTS,
    build,
    frame,
    needs_qwen3_vl,
    tiny_model,
    wake_fusion,
)

A, B = [frame(0), frame(1, 64, 40)], [frame(2)]
BATCH = [
    Sample('Is it safe to go?', A, ['No, wait.']),
    Sample('Why?', B, ['A bus.']),
    Sample('What does red mean?', [], ['Stop.']),
    Sample('Is it red?', A, ['Yes.'], history=[('Go?', 'No.')]),
    Sample('Why?', B, ['A long bus.']),
    Sample('And here?', A[:1], ['No.']),
    Sample('Is it safe?', A, ['No.']),
]


def without_question(parts, **llm):
    cfg = shrink(dict(parts, hints=dict(affinity=parts['hints']['affinity'])))
    cfg['llm'].update(llm, architecture=cfg['llm']['architecture'] | llm.get('architecture', {}))
    return wake_fusion(build(cfg))


def first_pass_rows(model, run):
    rows = []

    def note(_, __, inputs):
        rows.append(len(inputs['inputs_embeds']))

    with model.llm.lm.register_forward_pre_hook(note, with_kwargs=True):
        return run(), rows[0]


@pytest.mark.parametrize(
    ('parts', 'llm', 'rows'),
    [
        (SMALL_PARTS, {}, 4),
        (PAPER_PARTS, dict(recompute=True, attention='eager'), 4),
        (PAPER_PARTS, dict(architecture=dict(model_type='qwen2', num_key_value_heads=1)), 4),
        (dict(PAPER_PARTS, fusion=dict(type='Concatenation')), {}, 4),
        (dict(PAPER_PARTS, reducer=dict(type='AffinityMerge')), {}, 4),
        pytest.param(QWEN3_VL_PARTS, {}, 4, marks=needs_qwen3_vl),
        pytest.param(
            dict(QWEN3_VL_PARTS, reducer=dict(type='AffinityMerge')), {}, 4, marks=needs_qwen3_vl
        ),
        (
            PAPER_PARTS,
            dict(architecture=dict(model_type='mistral', sliding_window=8, num_key_value_heads=1)),
            7,
        ),
    ],
    ids=['smolvlm', 'eager', 'qwen2', 'concat', 'merged', 'qwen3', 'qwen3-merged', 'window'],
)
def test_logits_gradients_and_answers_are_those_of_each_question_alone(parts, llm, rows):
    model = without_question(parts, **llm)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    together, count = first_pass_rows(model, lambda: model(BATCH))
    alone = torch.cat([model([sample]) for sample in BATCH])
    assert count == rows
    assert_close(together, alone, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(x.square().mean(), trainable) for x in (together, alone)]
    assert_close(*gradients, atol=1e-5, rtol=1e-3)

    answers, count = first_pass_rows(model, lambda: model(BATCH, mode='predict'))
    expected = [model([sample], mode='predict')[0] for sample in BATCH]
    assert answers == expected and count == rows
    assert [a.log_prob for a in answers] == pytest.approx([e.log_prob for e in expected], abs=1e-3)


def test_what_a_part_reads_is_not_shared():
    ego = dict(type=EgoStateHint, scales=dict(speed=1))
    batch = [replace(BATCH[0], question=q, fields={'speed': s}) for q, s in ('a1', 'b1', 'c2')]
    assert tiny_model().embed_frames(batch).originals is None
    assert tiny_model(hints=dict(ego=ego)).embed_frames(batch).originals == [0, 1, 0, 1, 4, 5]


def test_in_bf16_rounding_the_towers_once_changes_nothing(monkeypatch):
    cfg = shrink(PAPER_PARTS)
    narrow = wake_fusion(build(cfg, precision='bf16'))
    monkeypatch.setattr('hopmm.models.runtime.building.narrow_frozen_towers', lambda *_: None)
    wide = wake_fusion(build(cfg, precision='bf16'))
    assert torch.bfloat16 in {weight.dtype for weight in narrow.encoder.parameters()}
    assert torch.equal(narrow(BATCH[:2]), wide(BATCH[:2]))


@pytest.mark.parametrize(
    'parts',
    [
        SMALL_PARTS,
        dict(PAPER_PARTS, encoder=dict(type=QAViTEncoder), hints=None, fusion=None),
        pytest.param(QWEN3_VL_PARTS, marks=needs_qwen3_vl),
    ],
    ids=['smolvlm', 'qa-vit', 'qwen3-vl'],
)
def test_a_prompt_is_measured_alike_in_bf16(parts):
    wide, narrow = (build(shrink(parts), precision=p, for_training=False) for p in ('fp32', 'bf16'))
    assert narrow.measure(BATCH[0], True, {}) == wide.measure(BATCH[0], True, {})
