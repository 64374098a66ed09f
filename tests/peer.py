"""The independent reference for a `base`."""

import torch
import transformers as hf
from PIL import Image

from hopmm.structures import Prediction


class Peer:
    """transformers' own processor, chat template and model."""

    def __init__(self, folder, **options):
        self.processor = hf.AutoProcessor.from_pretrained(folder)
        self.model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.options = options

    def inputs(self, sample, content=None):
        """`content` replaces the first turn: texts, frames, and a list of frames for a video."""
        first, *later = *(text for turn in sample.history for text in turn), sample.question
        turns = [content or [*sample.frames, first], *([text] for text in later)]
        messages = [
            dict(role=('user', 'assistant')[number % 2], content=list(map(_as_part, turn)))
            for number, turn in enumerate(turns)
        ]
        switch = {'enable_thinking': False} if 'thinking' in self.processor.chat_template else {}
        return self.processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors='pt',
            processor_kwargs=dict(self.options),
            **switch,
        )

    @torch.no_grad()
    def logits(self, sample, answer_ids, content=None):
        """Those that predict each of `answer_ids`."""
        inputs, more = self.inputs(sample, content), torch.tensor([answer_ids[:-1]])
        tails = dict(input_ids=more, attention_mask=more * 0 + 1)
        tails |= {key: more * 0 for key in inputs if key.endswith('token_type_ids')}
        inputs.update({key: torch.cat([inputs[key], tail], dim=1) for key, tail in tails.items()})
        return self.model(**inputs).logits[0, -len(answer_ids) :]

    def answer(self, sample, tokens, stop_ids):
        output = self.model.generate(
            **self.inputs(sample),
            max_new_tokens=tokens,
            eos_token_id=list(stop_ids),
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = [i for i in output.sequences[0, -len(output.logits) :].tolist() if i not in stop_ids]
        log_prob = float(torch.cat(output.logits).log_softmax(-1).amax(-1).sum())
        return Prediction(self.processor.decode(ids, skip_special_tokens=True).strip(), log_prob)


def _as_part(part):
    if isinstance(part, str):
        return dict(type='text', text=part)
    if isinstance(part, list):
        return dict(type='video', video=[Image.fromarray(each.pixels) for each in part])
    return dict(type='image', image=Image.fromarray(part.pixels))
