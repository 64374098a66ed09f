from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from hopmm.errors import UserError
from hopmm.models.families import family_of
from hopmm.models.llms.frame_labels import FrameLabels
from hopmm.models.llms.passes import Passes
from hopmm.models.llms.transformers_lm import TransformersLM, building_an_lm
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
        frame_label: The template of the text before each frame. Injected from `model.frame_label`.
        chat_template: A Jinja chat template to use instead of the base's own.
        thinking: Whether a thinking model may reason before it answers. The reasoning counts
            towards `max_new_tokens`, and is never part of the answer. Training never uses it.
        freeze: Whether to freeze the whole language model.
        freeze_embeddings: Whether to freeze the input embeddings and the output layer.
        max_length: The longest sequence, in tokens. The default is the model's
            `max_position_embeddings`.
        lora: Arguments of peft's `LoraConfig`. The model's own weights are then frozen.
        quantize: `nf4` stores the layers' frozen weights in 4 bits, which with `lora` is QLoRA.
        recompute: Whether to use activation checkpointing, which runs each layer again in the
            backward pass to save memory.
        attention: transformers' attention implementation: `sdpa`, `flash_attention_2` or `eager`.
    """

    prompts: ChatPromptEncoder

    def __init__(
        self,
        pretrained: Base | str | Mapping,
        frame_label: str | None = None,
        chat_template: str | None = None,
        thinking: bool = False,
        freeze: bool = False,
        freeze_embeddings: bool = False,
        max_length: int | None = None,
        lora: Mapping | None = None,
        quantize: str | None = None,
        recompute: bool = False,
        attention: str | None = None,
    ) -> None:
        super().__init__()
        self.base = base = Base.of(pretrained)
        self.freeze, self.freeze_embeddings = freeze or lora is not None, freeze_embeddings
        if quantize is not None and (quantize != 'nf4' or not self.freeze):
            raise UserError(f"quantize is {quantize!r}; it takes 'nf4', beside `lora` or `freeze`")
        options = {'attn_implementation': attention} if attention else {}
        with building_an_lm(attention):
            lm = BasePart(base, self._cut, is_most=True, **options)
        # An MoE router may subclass Linear with another output type, which peft cannot wrap.
        modules = lm.model.named_modules()
        odd = [name for name, m in modules if isinstance(m, nn.Linear) and type(m) is not nn.Linear]
        if odd and isinstance(lora, Mapping):
            lora = {'exclude_modules': odd, **lora}
        self._set_up(lm, max_length, lora, quantize, recompute)
        self.tokenizer = base.processor.tokenizer
        labels = None if frame_label is None else FrameLabels(frame_label)
        self.prompts = ChatPromptEncoder(base, chat_template, thinking, labels)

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
        keep_only(model.requires_grad_(not self.freeze), language_modules(model))
        if self.freeze_embeddings:
            model.get_input_embeddings().requires_grad_(False)
            model.get_output_embeddings().requires_grad_(False)
