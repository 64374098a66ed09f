"""Exports a model as a plain transformers VLM, and checks it with transformers alone."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from hopmm.apis.checked_writing import check_logits, written_draft
from hopmm.errors import UserError
from hopmm.models.llms import FRAME, Prompt
from hopmm.models.plain import chat_messages, check_plain, write_card, write_plain
from hopmm.models.runtime.precision import Bf16Autocast
from hopmm.readers.leakage import write_hashes
from hopmm.structures import Sample
from hopmm.utils.compat.transformers_logs import quiet_transformers

_TOLERANCE = {'fp32': 1e-2, 'bf16': 5e-2}  # a processor's resizing may round a pixel differently
_REMEDY = 'export it without --format (see docs/deploy.md)'


def write_plain_checked(
    held: list,
    out: Path,
    sample: Sample,
    device: str,
    dtype: str,
    source: str,
    trained_on: set[int],
) -> float:
    """Writes a plain VLM, and returns the relative difference of its logits.

    The model is popped from the one-item list `held`, so that it is freed before its copy loads.
    `source` is for the model card. See `write_card`.
    """

    def write(folder: Path) -> None:
        write_plain(folder, held[0])
        write_hashes(folder, trained_on)
        write_card(folder, held.pop(), out, source)

    check_plain(held[0])
    messages, (prompt, expected) = chat_messages(held[0], sample), _run(held[0], sample)
    with written_draft(out, write) as draft:
        with quiet_transformers():
            inputs = _process(draft, messages)
            if not _is_the_prompt(inputs['input_ids'][0].tolist(), prompt):
                raise UserError(
                    f"{out} was not written: transformers' processor gives other tokens than "
                    f'hopmm; {_REMEDY}'
                )
            logits = _answer_logits(draft, inputs, prompt.answer, torch.device(device), dtype)
        logits = logits[:, : expected.shape[1]]
        return check_logits(out, logits, expected, _TOLERANCE[dtype], _REMEDY)


def _run(model: Any, sample: Sample) -> tuple[Prompt, Tensor]:
    """Returns hopmm's prompt with the sample's answer, and the `(T, V)` logits of that answer."""
    llm, visual = model.llm, model.embed_frames([sample])
    (asking,) = llm.full_prompts([sample], visual, with_answer=False)
    answer = llm.encode(sample, with_answer=True).answer
    with model.autocast():
        first, state = llm.prefill([sample], visual, len(answer))
        rest = [llm.step(state, torch.tensor([each], device=first.device)) for each in answer[:-1]]
    return Prompt(asking.ids, answer), torch.cat([first, *rest]).float()


def _process(folder: Path, messages: list[dict]) -> Any:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    options = dict(tokenize=True, return_dict=True, return_tensors='pt')
    return processor.apply_chat_template(messages, add_generation_prompt=True, **options)


def _is_the_prompt(ids: list[int], prompt: Prompt) -> bool:
    """Whether `ids` match the prompt.

    A `FRAME` position holds an image token or a hint's text, so any id may stand there. The
    comparison of the logits covers those positions.
    """
    pairs = zip(prompt.ids, ids, strict=True)
    return len(ids) == len(prompt.ids) and all(own in (FRAME, other) for own, other in pairs)


def _answer_logits(
    folder: Path, inputs: Any, answer: list[int], device: torch.device, dtype: str
) -> Tensor:
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder).to(device)
    if dtype == 'bf16':
        Bf16Autocast(model, device)
    ids = torch.tensor([answer[:-1]])
    tails = {name: torch.zeros_like(ids) for name in inputs if name.endswith('token_type_ids')}
    tails |= {'input_ids': ids, 'attention_mask': torch.ones_like(ids)}
    inputs.update({name: torch.cat([inputs[name], tail], dim=1) for name, tail in tails.items()})
    return model(**inputs.to(device=device, dtype=model.dtype)).logits[0, -len(answer) :].float()
