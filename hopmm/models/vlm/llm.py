"""A base's language model, which runs on token ids and image features as its `generate` does.

Running only the decoder on embeddings would lose DeepStack features, bidirectional attention
within an image, and per-layer embeddings.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hopmm.errors import UserError
from hopmm.models.families import family_of
from hopmm.models.llms.packing import PADDING
from hopmm.models.llms.passes import Passes, Spliced
from hopmm.models.llms.transformers_lm import TransformersLM
from hopmm.models.vlm.base import Base, BasePart, keep_only, language_modules
from hopmm.models.vlm.features import FrameDetails, as_encoder_output
from hopmm.models.vlm.frames import TOKEN_TYPES, VIDEO_PIXELS
from hopmm.models.vlm.prompt import ChatPromptEncoder
from hopmm.models.vlm.tower import feature_method
from hopmm.registry import LLMS
from hopmm.structures import Sample, Tokens
from hopmm.structures.sample import FRAME, Prompt
from hopmm.structures.tokens import mirrored, on_host, select_masked

APPENDED = 'appended_tokens'
"""The input key for the indices and embeddings of the tokens that a fusion has appended."""


@LLMS.register_module()
class VLMLanguageModel(TransformersLM):
    """The language model of a `base`, with the base's own chat template.

    Args:
        pretrained: The base. Injected from `model.base`.
        chat_template: A Jinja chat template to use instead of the base's own.
        thinking: Whether a thinking model may reason before it answers. The reasoning counts
            towards `max_new_tokens`, and is never part of the answer. Training never uses it.
        **options: The arguments of `TransformersLM`, such as `lora`, `quantize` and `freeze`.
    """

    prompts: ChatPromptEncoder

    def __init__(
        self,
        pretrained: Base | str | Mapping,
        chat_template: str | None = None,
        thinking: bool = False,
        **options: Any,
    ) -> None:
        self.base = base = Base.of(pretrained)
        if base.is_int4:
            if options.get('lora') is not None or options.get('quantize') == 'nf4':
                raise UserError(f'{base.name} has 4-bit weights; train the model that it came from')
            options['quantize'] = 'int4'
        elif options.get('quantize') == 'int4':
            raise UserError(
                "quantize='int4' is for what `hopmm quantize` writes; QLoRA takes 'nf4'"
            )
        super().__init__(**options)
        # An MoE router may subclass Linear with another output type, which peft cannot wrap.
        modules = self.lm.model.named_modules()
        odd = {name for name, m in modules if isinstance(m, nn.Linear) and type(m) is not nn.Linear}
        if odd and self.lora is not None and self.lora.exclude_modules is None:
            self.lora.exclude_modules = odd
        self.tokenizer = base.processor.tokenizer
        self.prompts = ChatPromptEncoder(base, chat_template, thinking, self.labels)

    def build_lm(self, options: Mapping[str, Any]) -> BasePart:
        return BasePart(self.base, self._cut, is_most=True, **options)

    @property
    def layers(self) -> nn.ModuleList:
        lists = (m for m in self.lm.model.get_decoder().modules() if isinstance(m, nn.ModuleList))
        return max(lists, key=len)

    @property
    def lm_passes(self) -> Passes:
        return VLMPasses(
            self.lm,
            self.compute_position_ids,
            self._cache_name,
            self._takes_positions,
            needs_no_mask=self.packs_questions,
            filler=self.prompts.stop_id,
        )

    @property
    def packs_questions(self) -> bool:
        return self.base.family.packs and super().packs_questions

    @property
    def copies_prefix(self) -> bool:
        """Whether unpacked questions copy their prefix's KV cache.

        A family that packs may hold any language model, so that model's family must allow it too.
        """
        family, text = self.base.family, family_of(self._text_config.model_type)
        return family.copies_prefix and (text.copies_prefix or not family.packs)

    def detokenize(self, ids: Sequence[int]) -> str:
        return super().detokenize(self.prompts.without_reasoning(ids))

    def add_words(self, visual: Tokens, words: Sequence[Tokens]) -> Tokens:
        """Adds the hints' words to the prompt as text, after the tokens that close their frame."""
        frames = list(visual.details or ())
        for hint in (each for each in words if each.details is not None):
            rows = zip(frames, hint.details or (), on_host(hint.mask).any(dim=1), strict=True)
            frames = [
                replace(f, words=f.words + text) if is_said else f for f, text, is_said in rows
            ]
        embedded = [each for each in words if each.details is None]
        return replace(Tokens.join([visual, *embedded]), details=frames)

    def full_prompts(
        self, samples: Sequence[Sample], visual: Tokens, with_answer: bool
    ) -> list[Prompt]:
        said = [frame.words for frame in visual.details or ()]
        if not any(said):
            return super().full_prompts(samples, visual, with_answer)
        words, lengths = iter(said), iter(on_host(visual.mask).sum(dim=1).tolist())
        return [
            self.prompts.encode(
                sample, with_answer, list(islice(words, len(sample.frames)))
            ).with_frames(list(islice(lengths, len(sample.frames))))
            for sample in samples
        ]

    def export(self, folder: Path) -> dict[str, Any]:
        raise UserError("a base's language model is exported only with its encoder and adapter")

    def _cut(self, model: Any) -> None:
        self.mark_trainable(model)
        keep_only(model, language_modules(model))


@dataclass(frozen=True)
class VLMPasses(Passes):
    def splice(self, ids: Tensor, visual: Tokens) -> Spliced:
        model, is_real = self.lm.model, on_host(visual.mask)
        rows = is_real.any(dim=1).nonzero()[:, 0].tolist()
        frames: list[FrameDetails] = [(visual.details or ())[row] for row in rows]
        counts = [frame.layout.image_tokens for frame in frames]
        from_projector = torch.zeros_like(is_real)  # (F, T)
        for row, count in zip(rows, counts, strict=True):
            from_projector[row, :count] = True
        is_frame, mask = ids == FRAME, ids != PADDING  # (B, T)
        is_image = is_frame.masked_scatter(is_frame, from_projector[is_real])
        ids = self._filled(ids).masked_fill(is_image, model.config.image_token_id)

        inputs = self.text_inputs(self._to_device(ids))
        taken = _arguments(type(model).forward)
        inputs |= {name: self._to_device(is_image.long()) for name in TOKEN_TYPES if name in taken}
        if frames:
            tokens = [visual.values[row, :count] for row, count in zip(rows, counts, strict=True)]
            deepstack = None
            if visual.side is not None:
                deepstack = [visual.side[row, :n] for row, n in zip(rows, counts, strict=True)]
            forms = [frame.form for frame in frames if frame.form]
            inputs['mm_encoder_outputs'] = {'image': as_encoder_output(tokens, deepstack, forms)}
            unread = taken - _arguments(feature_method(model).__func__) - {VIDEO_PIXELS}
            given = _joined([frame.layout.image_inputs for frame in frames], unread)
            inputs |= {name: self._to_device(tensor) for name, tensor in given.items()}
        # Keep this even if it is empty: a batch without frames must give each part a gradient.
        appended = select_masked(visual.values, is_real & ~from_projector)
        if visual.side is not None and not frames:
            appended = appended + visual.side[:0].sum()
        if len(appended) or appended.requires_grad:
            indices = self._to_device((is_frame & ~is_image).nonzero()).unbind(1)
            inputs[APPENDED] = indices, appended
        of_video = torch.zeros_like(is_real)
        of_video[[r for r, f in zip(rows, frames, strict=True) if f.layout.is_in_video]] = True
        in_video = is_frame.masked_scatter(is_frame, of_video[is_real])
        positions = self._positions(ids, mask, is_image, in_video, frames)
        return Spliced(inputs, mirrored(mask, model.device), self._to_device(positions))

    def text_inputs(self, ids: Tensor) -> dict[str, Any]:
        return {'input_ids': ids}

    def _positions(
        self,
        ids: Tensor,
        mask: Tensor,
        is_image: Tensor,
        in_video: Tensor,
        frames: Sequence[FrameDetails],
    ) -> Tensor:
        """Returns `(B, T)` position ids, or `(3, B, T)` for a model with multimodal RoPE."""
        rope_index = getattr(self.lm.model.base_model, 'get_rope_index', None)
        if rope_index is None:
            return (mask.cumsum(1) - 1).clamp(min=0)
        taken = _arguments(rope_index.__func__)
        inputs = _joined([frame.layout.position_inputs for frame in frames], taken)
        kinds = is_image * (1 + in_video.long())  # 0 for text, 1 for an image, 2 for a video
        inputs |= {name: kinds for name in TOKEN_TYPES if name in taken}
        # Tokens that a fusion appends would cut a video in two, so they repeat the last position.
        is_skipped = in_video & ~is_image
        is_counted = (mask & ~is_skipped).long()
        positions = rope_index(input_ids=ids, attention_mask=is_counted, **inputs)[0]
        columns = torch.arange(ids.shape[1]).masked_fill(is_skipped, 0).cummax(dim=1).values
        return positions.gather(-1, columns.expand_as(positions))

    def _call(self, inputs: dict[str, Any], mask: Tensor | None, positions: Tensor) -> Any:
        inputs = dict(inputs)
        with ExitStack() as hooks:
            if APPENDED in inputs:
                indices, values = inputs.pop(APPENDED)
                hook = self.lm.model.get_input_embeddings().register_forward_hook(
                    lambda _, __, output: output.index_put(indices, values.to(output.dtype))
                )
                hooks.enter_context(hook)
            return super()._call(inputs, mask, positions)


@cache
def _arguments(function: Callable) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _joined(rows: Sequence[Mapping[str, Tensor]], names: frozenset[str]) -> dict[str, Tensor]:
    """Concatenates the processor's outputs over the frames, for the keys in `names`."""
    given = names & {name for row in rows for name in row}
    return {name: torch.cat([row[name] for row in rows if name in row]) for name in given}
