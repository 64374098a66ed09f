"""Lingo-Judge, LingoQA's classifier of answers, and the CSV that the official scorer reads."""

import csv
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from hopmm.errors import UserError, first_line, some_of
from hopmm.readers import Record
from hopmm.utils.files import atomic_path

LINGO_JUDGE = 'wayveai/Lingo-Judge'
MAX_TOKENS = 128

_BATCH_SIZE = 16
# What pandas, and so the official scorer, reads as a missing value.
_MISSING = {'', 'NA', 'N/A', 'n/a', 'NULL', 'null', 'None', 'NaN', 'nan', '<NA>', '#N/A', '#NA'}


class LingoJudge:
    def __init__(self, source: str = LINGO_JUDGE) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        try:
            self.model, loading = AutoModelForSequenceClassification.from_pretrained(
                source, trust_remote_code=False, output_loading_info=True
            )
            self.tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(
                f'lingo_judge cannot load {source} ({first_line(error)}); '
                'set `judge` to a local copy'
            ) from error
        if loading['missing_keys'] or self.model.config.num_labels != 1:
            fault = some_of(loading['missing_keys']) or 'a head with one logit'
            raise UserError(f'{source} is no Lingo-Judge: it lacks {fault}')
        self.model.float().eval()

    def logits(
        self, questions: Sequence[str], references: Sequence[Sequence[str]], answers: Sequence[str]
    ) -> tuple[list[float], int]:
        """Each answer's highest logit over its references, and how many inputs were cut."""
        # The tokenizer adds a [CLS] of its own. The judge was trained with both.
        texts = [
            f'{self.tokenizer.cls_token}\nQuestion: {question}\n'
            f'Answer: {reference.lower().strip()}\nStudent: {answer.lower().strip()}'
            for question, choices, answer in zip(questions, references, answers, strict=True)
            for reference in choices
        ]
        cut = sum(len(ids) > MAX_TOKENS for ids in self.tokenizer(texts, verbose=False).input_ids)
        logits = iter(self._classify(texts))
        return [max(islice(logits, len(choices))) for choices in references], cut

    def _classify(self, texts: list[str]) -> list[float]:
        import torch

        from hopmm.utils.devices import default_device

        self.model.to(default_device())
        logits = []
        with torch.no_grad():
            for start in range(0, len(texts), _BATCH_SIZE):
                inputs = self.tokenizer(
                    texts[start : start + _BATCH_SIZE],
                    padding=True,
                    truncation=True,
                    max_length=MAX_TOKENS,
                    return_tensors='pt',
                )
                logits += self.model(**inputs.to(self.model.device)).logits[:, 0].tolist()
        self.model.cpu()  # between validations, training needs the memory
        return logits


def write_lingoqa_csv(path: Path, records: Sequence[Record], answers: Sequence[str]) -> None:
    """Writes the official scorer's CSV. The scorer needs `question`, though its README omits it."""
    with atomic_path(path) as draft, draft.open('w', encoding='utf-8', newline='') as file:
        writer = csv.writer(file)
        writer.writerow(['question_id', 'segment_id', 'question', 'answer'])
        for record, answer in zip(records, answers, strict=True):
            if 'question_id' not in record.fields or record.clip is None:
                raise UserError(f'{record.origin}: not LingoQA, so it has no ids for {path}')
            cells = (str(record.fields['question_id']), record.clip, record.question, answer)
            writer.writerow(map(_as_text_cell, cells))


def _as_text_cell(text: str) -> str:
    """Prefixes a space to a cell that would read as a formula or as NaN. The judge strips it."""
    return f' {text}' if text in _MISSING or text.startswith(tuple('=+-@\t\r\n')) else text
