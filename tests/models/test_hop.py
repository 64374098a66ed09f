from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hopmm import UserError
from hopmm.models.tiny import shrink
from hopmm.registry import MODELS
from hopmm.structures import Sample
from tests.helpers import (
    FUSIONS,
    PAPER_PARTS,
    SMALL_PARTS,
    build,
    frame,
    mixed_batch,
    tiny_model,
    wake_fusion,
)

both_families = pytest.mark.parametrize('parts', [SMALL_PARTS, PAPER_PARTS], ids=['small', 'paper'])


@pytest.mark.parametrize('fusion', [name for name in FUSIONS if name != 'Concatenation'])
def test_untrained_hop_equals_its_base(fusion):
    hop = build(shrink({**SMALL_PARTS, 'fusion': dict(type=fusion)}))
    base = build(shrink({**SMALL_PARTS, 'hints': None, 'fusion': None}))
    assert not base.load_state_dict(hop.state_dict(), strict=False).missing_keys
    assert torch.equal(hop(mixed_batch()), base(mixed_batch()))
    assert not torch.allclose(wake_fusion(hop)(mixed_batch()), base(mixed_batch()), atol=1e-3)


@both_families
@pytest.mark.parametrize('fusion', FUSIONS)
def test_each_hint_changes_the_logits(parts, fusion):
    model = tiny_model(parts, fusion=dict(type=fusion))
    for name, parameter in model.named_parameters():
        # Even attention, or DETR queries that are all alike, would hide Sequential's first hint.
        if name.startswith('fusion.') and '.key.' in name:
            torch.nn.init.normal_(parameter, std=1)
        elif 'query_position_embeddings' in name:
            torch.nn.init.normal_(parameter, std=10)
    logits = model(mixed_batch())
    for name, hint in model.hints.items():
        with hint.register_forward_hook(lambda _, __, out: replace(out, values=-3 * out.values)):
            assert (model(mixed_batch()) - logits).abs().max() > 1e-4, name


@both_families
@pytest.mark.parametrize('fusion', FUSIONS)
def test_trainable_parts_get_gradients_and_frozen_parts_none(parts, fusion):
    model = tiny_model(parts, fusion=dict(type=fusion)).train()
    model(mixed_batch(), mode='loss')['loss'].backward()
    for name, parameter in model.named_parameters():
        is_frozen = name.startswith('encoder.') or '.teacher.' in name
        assert parameter.requires_grad != is_frozen, name
        if is_frozen:
            assert parameter.grad is None, name
        elif not name.endswith('key.bias'):  # it shifts every key's logit alike
            assert parameter.grad.abs().max() > 0, name
    frozen = [model.encoder, model.hints.affinity.teacher, model.hints.semantic.teacher]
    assert not any(module.training for part in frozen for module in part.modules())
    assert model.llm.lm.model.training


@pytest.mark.parametrize('fusion', ['Concatenation', 'JointCrossAttention'])
def test_a_batch_without_frames_still_runs_every_trainable_part(fusion):
    model = tiny_model(fusion=dict(type=fusion)).train()
    model([Sample('Hello?', [], ['Hi.'])], mode='loss')['loss'].backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert parameter.grad.any() == name.startswith('llm.'), name


@both_families
@pytest.mark.parametrize('fusion', FUSIONS)
def test_a_sample_alone_equals_the_same_in_a_padded_batch(parts, fusion):
    settings = {} if fusion == 'Concatenation' else {'balance': True}
    model, batch = tiny_model(parts, fusion=dict(type=fusion, **settings)), mixed_batch()
    model.feature_cache = None
    alone = torch.cat([model([sample]) for sample in batch])
    assert_close(model(batch), alone, atol=1e-4, rtol=1e-4)
    answers = model(batch, mode='predict')
    assert answers == [model([sample], mode='predict')[0] for sample in batch]
    assert len(set(answers)) > 1


def test_the_output_layer_sees_answer_tokens_only():
    model, seen = tiny_model(), []
    head = model.llm.lm.model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: seen.append(logits.shape[:-1].numel()))
    model(mixed_batch(), mode='loss')
    # One token a byte: a space, the answer and the stop token.
    assert seen == [sum(len(sample.references[0]) + 2 for sample in mixed_batch())]
    assert seen == [model.count_answer_tokens(mixed_batch())]


def test_answers_and_other_turns_change_no_hint():
    model = tiny_model()
    model.feature_cache = None
    first = Sample('Is it safe?', [frame(0)], ['Yes.'])
    later = Sample('Why?', [frame(0)], ['It is clear.'], history=[('Is it safe?', 'Yes.')])
    changed = [
        replace(first, references=['No, not at all.']),
        replace(later, question='How?', references=['No.'], history=[('Is it safe?', 'No.')]),
    ]
    _, hints = model.compute_tokens([first, later])
    _, others = model.compute_tokens(changed)
    _, without_history = model.compute_tokens([first, Sample('Why?', [frame(0)])])
    for name, hint in hints.items():
        assert torch.equal(hint.values[0], others[name].values[0]), name
        assert torch.equal(hint.values, without_history[name].values), name
    assert not torch.equal(hints['question'].values[1], others['question'].values[1])


@both_families
def test_runs_under_autocast_and_in_pure_bf16(parts):
    cfg, batch = shrink(parts), mixed_batch()
    exact = wake_fusion(build(cfg))(batch, mode='loss')['loss']
    mixed = wake_fusion(build(cfg, precision='bf16')).train()
    pure = wake_fusion(build(cfg)).to(torch.bfloat16).train()
    for model, dtype in ((mixed, torch.float32), (pure, torch.bfloat16)):
        assert model(batch).dtype == torch.bfloat16
        loss = model(batch, mode='loss')['loss']
        loss.backward()
        assert loss.item() == pytest.approx(exact.item(), rel=0.03)
        assert {p.grad.dtype for p in model.parameters() if p.requires_grad} == {dtype}
        assert len(model.eval()(batch, mode='predict')) == len(batch)
    assert not torch.is_autocast_enabled('cpu')


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
@both_families
def test_a_gpu_gives_the_cpus_logits(parts):
    model = tiny_model(parts)
    expected = model(mixed_batch())
    model.feature_cache.clear()
    for _ in ('computed', 'cached'):
        assert_close(model.cuda()(mixed_batch()).cpu(), expected, atol=2e-2, rtol=2e-2)


@both_families
def test_builds_on_the_meta_device(parts):
    with torch.device('meta'):
        model = MODELS.build(shrink(parts))
    shapes = {name: tensor.shape for name, tensor in tiny_model(parts).named_parameters()}
    assert {name: tensor.shape for name, tensor in model.named_parameters()} == shapes


@pytest.mark.parametrize('fusion', ['Concatenation', 'JointCrossAttention'])
def test_the_length_check_counts_what_the_llm_gets(fusion):
    model, lengths = tiny_model(fusion=dict(type=fusion)), []
    model.llm.lm.register_forward_pre_hook(
        lambda _, __, kwargs: lengths.append(kwargs['inputs_embeds'].shape[1]), with_kwargs=True
    )
    sample = mixed_batch()[2]
    model([sample])
    length = lengths[0] + 1  # the stop token is predicted, and not fed
    model.llm.max_length = length
    model.check_lengths([mixed_batch()[0], sample], training=True)
    model.llm.max_length = length - 1
    for attempt in (lambda: model.check_lengths([sample], training=True), lambda: model([sample])):
        with pytest.raises(UserError, match=f'{length} tokens .* takes {length - 1}'):
            attempt()


@both_families
@pytest.mark.parametrize('shape', [(1, 1), (3, 700), (700, 3)])
def test_frames_of_any_shape(parts, shape):
    pixels = np.full((*shape, 3), 90, np.uint8)
    sample = Sample('What?', [replace(frame(0), pixels=pixels)], ['Grey.'])
    assert tiny_model(parts)([sample]).isfinite().all()


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (dict(fusion=dict(type='Joint')), 'model.fusion.type: unknown.*JointCrossAttention'),
        (dict(fusion=dict(type='Concatenation', balance=True)), 'fusion.balance.*_delete_'),
        (dict(fusion=dict(type='JointCrossAttention', num_heads=5)), 'model.fusion: num_heads 5'),
        (dict(fusion=dict(type='JointCrossAttention', visual_width=8)), 'follows from the other'),
        (dict(fusion=None), 'hints need a model.fusion'),
        (dict(fusion=dict(type='SelfCrossAttention'), hints={}), 'needs a hint'),
        (dict(hints=dict(new=dict(top_k=3))), "model.hints.new must be a dict with a 'type'"),
        (dict(hints=dict(s=dict(type='DETRSemantic', top_k=101))), 'hints.s: top_k is 101'),
        (dict(encoder=dict(type='SigLIPEncoder', view='crop')), 'model.encoder: view must be'),
        (dict(llm=dict(type='HFCausalLM', template='vicuna')), 'unknown template.*vicuna_v1'),
    ],
)
def test_config_mistakes_are_named(changes, message):
    with pytest.raises(UserError, match=message):
        tiny_model(**changes)
