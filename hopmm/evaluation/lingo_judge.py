"""Lingo-Judge, LingoQA's classifier of answers."""

from collections.abc import Sequence
from itertools import islice

from hopmm.errors import UserError, first_line, some_of

LINGO_JUDGE = 'wayveai/Lingo-Judge'
MAX_TOKENS = 128

_BATCH_SIZE = 16


class LingoJudge:
    def __init__(self, pretrained: str = LINGO_JUDGE) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        try:
            self.model, loading = AutoModelForSequenceClassification.from_pretrained(
                pretrained, trust_remote_code=False, output_loading_info=True
            )
            self.tokenizer = AutoTokenizer.from_pretrained(pretrained, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(
                f'lingo_judge cannot load {pretrained} ({first_line(error)}); '
                'set `judge` to a local copy'
            ) from error
        if loading['missing_keys'] or self.model.config.num_labels != 1:
            fault = some_of(loading['missing_keys']) or 'a head with one logit'
            raise UserError(f'{pretrained} is no Lingo-Judge: it lacks {fault}')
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
