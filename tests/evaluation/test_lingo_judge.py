import csv
import json
import string

import pytest
import torch
from tokenizers import Tokenizer, models, processors
from transformers import (
    DebertaV2Config,
    DebertaV2ForSequenceClassification,
    PreTrainedTokenizerFast,
)

from hopmm import UserError
from hopmm.evaluation.lingo_judge import LingoJudge
from hopmm.readers import read_records
from tests.helpers import output_of, write_rows
from tests.layouts import write_lingoqa

ANSWERS = [' NO cars ', '=1+1', 'None', 'x' * 200, '', 'Two, I think.']


@pytest.fixture(scope='module')
def judge(tmp_path_factory):
    """A tiny DeBERTa-V3 that reads characters, so that case and spaces matter to it."""
    names = dict(pad_token='[PAD]', cls_token='[CLS]', sep_token='[SEP]', unk_token='[UNK]')
    vocabulary = {token: n for n, token in enumerate([*names.values(), *string.printable])}
    characters = Tokenizer(models.BPE(vocabulary, [], unk_token='[UNK]'))
    characters.post_processor = processors.TemplateProcessing(
        '[CLS] $A [SEP]', special_tokens=[('[CLS]', 1), ('[SEP]', 2)]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, **names)
    torch.manual_seed(0)
    config = DebertaV2Config(
        vocab_size=len(vocabulary),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        pooler_hidden_size=16,
        relative_attention=True,
        position_buckets=32,
        pos_att_type=['p2c', 'c2p'],
        initializer_range=0.5,
        num_labels=1,
    )
    model, folder = DebertaV2ForSequenceClassification(config).eval(), tmp_path_factory.mktemp('j')
    model.classifier.bias.data -= 2  # so that its logits fall on both sides of 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def logit(question, reference, answer):
        text = f'\nQuestion: {question}\nAnswer: {reference.lower().strip()}'
        text += f'\nStudent: {answer.lower().strip()}'
        ids = [1, 1, *(vocabulary.get(character, 3) for character in text[:125]), 2]
        return model(torch.tensor([ids])).logits.item()

    return folder, logit, model


def test_the_protocol_written_out(judge, tmp_path, capsys):
    folder, logit, _ = judge
    references = write_lingoqa(tmp_path / 'val.parquet')
    records = read_records(references)
    pairs = list(zip(records, ANSWERS, strict=True))
    expected = [
        max(logit(r.question, text, answer) for text in r.references) for r, answer in pairs
    ]
    logits, cut = LingoJudge(str(folder)).logits(
        [r.question for r in records], [r.references for r in records], ANSWERS
    )
    assert logits == pytest.approx(expected, abs=1e-4) and cut == 2
    assert min(expected) < 0 < max(expected)

    predictions = write_rows(tmp_path / 'p.jsonl', [{'id': r.id, 'answer': a} for r, a in pairs])
    options = ['--references', references, '--metrics=lingo_judge', '--judge', folder, '--json']
    official = tmp_path / 'official.csv'
    result = json.loads(
        output_of(capsys, 'score', predictions, *options, '--lingoqa-csv', official)
    )
    assert result['metrics']['lingo_judge']['value'] == pytest.approx(
        100 * sum(value > 0 for value in expected) / 6
    )
    assert 'lingo_judge: 2 of 12 inputs were cut at 128 tokens' in result['notes']

    with official.open(newline='') as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ['question_id', 'segment_id', 'question', 'answer']
    assert [rows[row]['answer'] for row in (1, 2, 4)] == [' =1+1', ' None', ' ']
    assert json.loads(output_of(capsys, 'score', official, *options)) == result


def test_a_model_without_the_trained_head_is_refused(judge, tmp_path):
    folder, _, model = judge
    model.deberta.save_pretrained(tmp_path)
    PreTrainedTokenizerFast.from_pretrained(folder).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r'is no Lingo-Judge: it lacks classifier\.bias'):
        LingoJudge(str(tmp_path))
