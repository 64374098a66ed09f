"""Choices against transformers' own log-likelihoods."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hopmm import HoPInferencer, UserError
from hopmm.models.llms import FRAME, LLM
from hopmm.models.llms.choices import PrefixTree
from hopmm.readers.choices import as_choices, probabilities_in
from hopmm.structures import Sample
from tests.apis.test_export import QWEN3_VL_PARTS
from tests.bases import KNOWN, UNKNOWN
from tests.helpers import (
    HAS_QWEN3_VL,
    SMALL_PARTS,
    build,
    frame,
    mixed_batch,
    needs_base,
    tiny_model,
)
from tests.peer import Peer
from tests.pretrained import SMOLVLM, downloaded, real_data

CHOICES = [['Yes.', 'No.'], ['A car.', 'A cart.', 'A car ahead.'], ['1.', '2.', '<image>.']]
BASELINE = dict(SMALL_PARTS, hints=None, fusion=None)


def with_choices():
    clip = [frame(5), frame(6, 96, 40)]
    shared = [Sample(text, clip) for text in ['Go?', 'Is it red?', 'Is it safe to go on?']]
    samples = [shared[0], *mixed_batch(), *shared[1:]]
    return [replace(each, choices=CHOICES[n % 3]) for n, each in enumerate(samples)]


def listed(question, *choices):
    return 'Possible answers:\n' + ''.join(f'- {choice}\n' for choice in choices) + question


def peer_scores(peer, sample, end, space=''):
    scores = []
    sample = replace(
        sample, question=listed(sample.question, *sorted(sample.choices, reverse=True))
    )
    for choice in sample.choices:
        tokenizer = peer.processor.tokenizer
        ids = [*tokenizer.encode(space + choice, add_special_tokens=False), end]
        scores.append(peer.logits(sample, ids).log_softmax(-1)[range(len(ids)), ids].sum())
    return torch.stack(scores)


def assert_chosen(prediction, sample, scores, tolerance=1e-3):
    assert list(prediction.probabilities) == list(sample.choices)
    found = torch.tensor(list(prediction.probabilities.values())).double().log()
    assert found.tolist() == pytest.approx(scores.log_softmax(0).tolist(), abs=tolerance)
    assert prediction.answer == sample.choices[scores.argmax()]
    assert prediction.log_prob == pytest.approx(float(scores.max()), abs=tolerance)


@needs_base
@pytest.mark.parametrize('kind', [*KNOWN, *UNKNOWN])
def test_each_family_scores_as_transformers_does(base_folder, kind):
    model, peer = build(dict(type='HoP', base=base_folder(kind))), Peer(base_folder(kind))
    samples = [replace(s, choices=[c for c in s.choices if '<' not in c]) for s in with_choices()]
    prompts = model.llm.prompts
    for sample, prediction in zip(samples, model(samples, mode='predict'), strict=True):
        scores = peer_scores(peer, sample, prompts.stop_id, prompts.before_answer)
        assert_chosen(prediction, sample, scores)


@pytest.mark.slow
@needs_base
def test_real_smolvlm():
    folder, options = downloaded(SMOLVLM), dict(do_image_splitting=False)
    model, peer = build(dict(type='HoP', base=folder, processor=options)), Peer(folder, **options)
    clip = [frame(0, 360, 480)]
    samples = [
        Sample('Is it colourful?', clip, choices=['Yes.', 'No.']),
        Sample('What does it show?', clip, choices=['A street.', 'A pattern of squares.']),
    ]
    end = peer.processor.tokenizer.convert_tokens_to_ids('<end_of_utterance>')
    for sample, prediction in zip(samples, model(samples, mode='predict'), strict=True):
        assert_chosen(prediction, sample, peer_scores(peer, sample, end, ' '), 1e-2)


@pytest.mark.slow
def test_real_smolvlm_sees_no_snow_on_a_dry_road():
    downloaded(SMOLVLM)
    ask = HoPInferencer('smolvlm-256m_camvid')
    for image in sorted(real_data('camvid').glob('train/0006R0*.jpg'))[::50]:
        choices = ['Snow.', 'Overcast and dry.', 'Sunny and dry.']
        assert ask(image, 'What is the weather like?', choices=choices)[0]['answer'] != 'Snow.'


@pytest.mark.parametrize('parts', [BASELINE, SMALL_PARTS], ids=['shared', 'question hint'])
@pytest.mark.parametrize('rows', [slice(None), slice(2, 3), slice(0, 1)])
def test_a_choice_scores_as_the_answer_of_a_lone_sample_would(parts, rows):
    model, samples = tiny_model(parts), with_choices()[rows]
    for sample, prediction in zip(samples, model(samples, mode='predict'), strict=True):
        alone = [[replace(sample, references=[choice])] for choice in sample.choices]
        losses = [model(x, mode='loss')['loss'] * model.count_answer_tokens(x) for x in alone]
        assert_chosen(prediction, sample, -torch.stack(losses).detach())


def test_a_clip_takes_one_pass_behind_its_prefix_and_no_step():
    model, lengths = tiny_model(BASELINE), []
    samples = [Sample(text, [frame(1)], choices=['ab', 'ac']) for text in ('Go?', 'Stop?')]
    model.llm.lm.register_forward_pre_hook(
        lambda _, __, inputs: lengths.append(inputs['inputs_embeds'].shape[:2]), with_kwargs=True
    )
    prompts = [model.measure(sample, False, {}).ids for sample in samples]
    lengths.clear()
    model(samples, mode='predict')
    (_, prefix), (rows, rest) = lengths
    assert prefix > prompts[0].count(FRAME) and rows == 1
    assert rest == sum(len(ids) - prefix + len(' Ab.c.') for ids in prompts)  # a byte a token


@pytest.fixture(scope='module', params=['parts', 'qwen3_vl parts', 'base'])
def any_model(request, base_folder):
    if request.param == 'parts':
        return tiny_model()
    if not HAS_QWEN3_VL:
        pytest.skip('needs transformers 5')
    if request.param == 'base':
        return build(dict(type='HoP', base=base_folder('qwen3_5')))
    return tiny_model(QWEN3_VL_PARTS)


def test_case_stop_and_order_change_nothing_but_the_answers_spelling(any_model):
    spellings = [['Yes.', 'No, wait.'], ['yes', 'NO,  WAIT!'], ['no, Wait', 'YES']]
    samples = [Sample('Go?', [frame(1)], choices=choices) for choices in spellings]
    first, *others = any_model(samples, mode='predict')
    yes, no = first.probabilities.values()
    assert others[0].probabilities == pytest.approx({'yes': yes, 'NO,  WAIT!': no}, rel=1e-3)
    assert others[1].probabilities == pytest.approx({'no, Wait': no, 'YES': yes}, rel=1e-3)
    assert [each.answer for each in others] == ['yes', 'YES'] and first.answer == 'Yes.'


@pytest.mark.parametrize(('answer', 'learnt'), [('YES', 'Yes.'), ('perhaps', 'perhaps')])
def test_training_reads_the_prompt_that_answering_reads(any_model, answer, learnt):
    sample = Sample('Go?', [frame(1)], [answer], [('Red?', 'no')], choices=['no', 'yes.'])
    spelt_out = replace(sample, question=listed('Go?', 'Yes.', 'No.'), references=[learnt])
    expected = any_model.llm.encode(replace(spelt_out, choices=()), True)
    assert any_model.preparer()([sample], with_answers=True).token_ids[0].prompt == expected
    assert any_model.llm.encode(sample, False).ids == expected.ids
    assert any_model.count_answer_tokens([sample]) == len(expected.answer)


def test_a_listed_choice_stays_text(any_model):
    llm = any_model.llm
    stop = llm.tokenizer.convert_ids_to_tokens(llm.prompts.stop_id)
    plain, odd = (llm.encode(Sample('Go?', choices=['a', c]), False).ids for c in ('b', stop))
    assert odd.count(llm.prompts.stop_id) == plain.count(llm.prompts.stop_id)


def test_hints_read_the_question_without_the_list():
    model, sample = tiny_model(), Sample('Go?', [frame(1)])
    batch = model.preparer()([replace(sample, choices=['Yes.', 'No.'])])
    assert torch.equal(model.embed_frames(batch).values, model.embed_frames([sample]).values)


def test_a_model_that_lists_no_choices_scores_them_as_they_are_spelt():
    model = tiny_model(BASELINE, list_choices=False)
    sample = Sample('Go?', [frame(1)], ['YES'], choices=['yes', 'No!'])
    alone = [[Sample('Go?', sample.frames, [choice])] for choice in sample.choices]
    losses = [model(x, mode='loss')['loss'] * model.count_answer_tokens(x) for x in alone]
    assert_chosen(model([sample], mode='predict')[0], sample, -torch.stack(losses).detach())
    assert torch.equal(model([sample]), model([replace(sample, choices=())]))


@pytest.mark.parametrize('choices', [['Yes.', 'yes'], 'Stop!; Go; STOP.', ['a  b', 'A b.']])
def test_choices_that_differ_only_in_case_or_stop_are_refused(choices):
    with pytest.raises(UserError, match='twice, ignoring case and the final stop'):
        as_choices(choices)


def test_stored_probabilities_of_such_choices_are_still_read():
    cells = {'choices': 'yes; Yes.', 'p_yes': 0.25, 'p_yes.': 0.75}
    assert probabilities_in(cells) == {'yes': 0.25, 'Yes.': 0.75}


def test_free_questions_and_choices_share_a_batch():
    model, chosen, heard = tiny_model(), with_choices(), set()
    free = [replace(sample, choices=()) for sample in chosen]
    mixed = [(free, chosen)[n % 2][n] for n in range(len(free))]
    alone = [model([sample], mode='predict')[0] for sample in mixed]
    assert model(mixed, mode='predict', listener=lambda n, _: not heard.add(n)) == alone
    assert heard == set(range(len(mixed)))


def test_an_llm_of_ones_own_needs_only_forward():
    model, samples = tiny_model(BASELINE), with_choices()
    visual = model.embed_frames(samples)
    expected = model.llm.score_choices(samples, visual)
    for found, own in zip(LLM.score_choices(model.llm, samples, visual), expected, strict=True):
        assert found == pytest.approx(own, abs=1e-3)
    with pytest.raises(UserError, match='LLM takes no choices'):
        LLM().score_choices(samples, visual)


def test_a_choice_past_the_llms_length_is_refused():
    model = tiny_model(BASELINE)
    sample = Sample('Go?', [frame(1)], choices=['No.', 'x' * 200], origin='row 3')
    with patch.object(model.llm, 'max_length', 150), pytest.raises(UserError, match='row 3'):
        model.check_lengths([sample], training=False)  # the list alone is too long
    with patch.object(model.llm, 'max_length', 350), pytest.raises(UserError, match='row 3'):
        model([sample], mode='predict')


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=6))
def test_in_a_tree_each_token_sees_just_its_own_sequence(sequences):
    tree = PrefixTree(sequences)
    is_seen = tree.ancestry(len(tree.ids) + 2)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        for length, node in enumerate(path, start=1):
            assert [tree.ids[n] for n in is_seen[node].nonzero()] == sequence[:length]
    assert len(tree.ids) == len({tuple(s[: n + 1]) for s in sequences for n in range(len(s))})
