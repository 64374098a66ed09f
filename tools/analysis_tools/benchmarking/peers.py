"""The same base without hints, as transformers' own model and processor."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import transformers
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from benchmarking.setting import Setting, fill_randomly
from benchmarking.timing import Stages
from hopmm.errors import UserError
from hopmm.models import CLIPEncoder, SigLIPEncoder
from hopmm.models.llms import FRAME
from hopmm.models.pretrained.modules import without_parameters
from hopmm.structures import Sample


class Peer:
    """The transformers counterpart of the model `like`. It has the same prompts and lengths."""

    def __init__(self, setting: Setting, like: Any, dtype: torch.dtype) -> None:
        self.setting = setting
        self.prompts, lm = like.llm.prompts, like.llm.lm
        if isinstance(like.encoder, SigLIPEncoder) and lm.source:
            auto = transformers.AutoModelForImageTextToText
            self.model = auto.from_pretrained(lm.source, torch_dtype=dtype)
            processor = transformers.AutoProcessor.from_pretrained(lm.source).image_processor
            self.process = lambda clips: dict(
                processor(clips, do_image_splitting=False, return_tensors='pt')
            )
            self.image_id = self.model.config.image_token_id
            self.frame_tokens = (like.encoder.view.size // 16 // like.adapter.scale_factor) ** 2
            names = 'vision_model', 'connector', 'text_model'
        elif isinstance(like.encoder, CLIPEncoder):
            self._build_llava(like, dtype)
            names = 'vision_tower', 'multi_modal_projector', 'language_model'
        else:
            raise UserError('the peers are SmolVLM with its real weights, and any LLM behind CLIP')
        self.model.to(setting.device).eval()
        parts = {name.rpartition('.')[2]: part for name, part in self.model.named_modules()}
        holder = self.model if hasattr(self.model, names[0]) else self.model.model
        self.tower, self.projector, self.llm = (getattr(holder, n, parts[n]) for n in names)
        self.tower.requires_grad_(False)

    @property
    def visual_stages(self) -> Stages:
        return {
            'images': [(self, 'process')],
            'encoder': [(self.tower, 'forward')],
            'adapter': [(self.projector, 'forward')],
        }

    def inputs(self, samples: Sequence[Sample], with_answers: bool = False) -> dict[str, Any]:
        prompts = [
            self.prompts.encode(s, with_answers).with_frames([self.frame_tokens] * len(s.frames))
            for s in samples
        ]
        ids = [[self.image_id if i == FRAME else i for i in p.ids] + p.answer for p in prompts]
        text = {
            'input_ids': _padded(ids, 0),
            'attention_mask': _padded([[1] * len(row) for row in ids], 0),
        }
        if with_answers:
            text['labels'] = _padded([[-100] * len(p.ids) + p.answer for p in prompts], -100)
        clips = [[Image.fromarray(frame.pixels) for frame in s.frames] for s in samples]
        return text | self.process(clips)

    def generate(self, samples: Sequence[Sample], **options: Any) -> None:
        inputs = {key: x.to(self.setting.device) for key, x in self.inputs(samples).items()}
        inputs['pixel_values'] = inputs['pixel_values'].to(self.setting.dtype)
        self.model.generate(
            **inputs, **options, max_new_tokens=self.setting.tokens, do_sample=False, pad_token_id=0
        )

    def _build_llava(self, like: Any, dtype: torch.dtype) -> None:
        """Builds a random LLaVA. To save memory, it shares hopmm's LLM weights of that dtype."""
        lm, view = like.llm.lm.model, like.encoder.view
        self.image_id = lm.config.vocab_size - 1
        self.frame_tokens = (view.size // view.patch_size) ** 2
        config = transformers.LlavaConfig(
            vision_config=deepcopy(like.encoder.tower.model.config),
            text_config=deepcopy(lm.config),
            image_token_index=self.image_id,
            tie_word_embeddings=lm.config.tie_word_embeddings,
        )
        with without_parameters():
            self.model = transformers.LlavaForConditionalGeneration(config)
        own = {n.removeprefix('model.'): w for n, w in lm.named_parameters(remove_duplicate=False)}
        shared = {
            name: own[key]
            for name, _ in self.model.named_parameters(remove_duplicate=False)
            if (key := name.rpartition('language_model.')[2].removeprefix('model.')) in own
        }
        if lm.dtype == dtype:
            self.model.load_state_dict(shared, strict=False, assign=True)
        fill_randomly(self.model, {'': dtype})
        processor = transformers.CLIPImageProcessor(
            size={'shortest_edge': view.size}, crop_size=view.size
        )
        self.process = lambda clips: dict(
            processor([frame for clip in clips for frame in clip], return_tensors='pt')
        )


def _padded(rows: list[list[int]], value: int) -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side='left')
