from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from hopmm.errors import UserError
from hopmm.models.families import family_of
from hopmm.models.llms.passes import Passes
from hopmm.models.llms.transformers_lm import TransformersLM
from hopmm.models.vlm.base import Base
from hopmm.models.vlm.parts import BasePart, keep_only, language_modules
from hopmm.models.vlm.passes import VLMPasses
from hopmm.models.vlm.prompt import ChatPromptEncoder
from hopmm.registry import LLMS
from hopmm.structures import Sample, Tokens
from hopmm.structures.prompt import Prompt
from hopmm.structures.transfer import on_host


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
            options['quantize'] = 'int4'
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
