from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from mmengine.model import BaseDataPreprocessor, BaseModel
from torch import nn
from torch.nn.functional import cross_entropy

from hopmm.config.components import build, resolve
from hopmm.errors import UserError, require_positive_int
from hopmm.media import VideoSampling
from hopmm.models.adapters import Adapter
from hopmm.models.encoders import Encoder
from hopmm.models.fusions import Fusion
from hopmm.models.hints import Hint, WordHint
from hopmm.models.llms import LLM
from hopmm.models.llms.prompt import Prompt
from hopmm.models.pretrained.modules import load_pretrained
from hopmm.models.reducers import Reducer
from hopmm.models.token_source import (
    Extractor,
    FeatureCache,
    TokenSource,
    clip_key,
    columns_read_by,
    run_source,
)
from hopmm.registry import ADAPTERS, FUSIONS, HINTS, LLMS, MODELS, REDUCERS
from hopmm.structures import Clip, Context, Frame, Listener, Sample, Tokens


@MODELS.register_module()
class HoPDataPreprocessor(BaseDataPreprocessor):
    """Names a batch for `forward`. Frames stay on the CPU: a cache hit never needs their pixels."""

    def forward(self, data: Sequence[Sample], training: bool = False) -> dict[str, Any]:
        return {'samples': data}


@MODELS.register_module()
class HoP(BaseModel):
    """A vision-language model whose visual tokens are fused with hints. With none, a baseline.

    Building reads architectures only; `init_weights` then loads the pretrained weights.

    Args:
        encoder, fusion, adapter, reducer, llm: Each part's config.
        hints: Configs by name, in the order that the fusion takes them. None drops one. A
            `WordHint` needs no fusion.
        max_new_tokens: The longest answer, unless a call asks for another length.
        video: How a video becomes frames, in training, testing and asking. See `VideoSampling`.
    """

    def __init__(
        self,
        encoder: Mapping,
        adapter: Mapping,
        llm: Mapping,
        hints: Mapping[str, Mapping | None] | None = None,
        fusion: Mapping | None = None,
        max_new_tokens: int = 128,
        data_preprocessor: Mapping | None = None,
        video: Mapping | None = None,
        reducer: Mapping | None = None,
    ) -> None:
        preprocessor = data_preprocessor or {'type': HoPDataPreprocessor}
        super().__init__(build(MODELS, preprocessor, 'model.data_preprocessor'))
        require_positive_int('model.max_new_tokens', max_new_tokens)
        self.video = VideoSampling.from_config(video)
        hints = {name: hint for name, hint in (hints or {}).items() if hint is not None}
        kinds = {n: resolve(HINTS, hint, f'model.hints.{n}', Hint) for n, hint in hints.items()}
        self.word_hints = [name for name in hints if issubclass(kinds[name], WordHint)]
        self.fused_hints = [name for name in hints if name not in self.word_hints]
        if self.fused_hints and fusion is None:
            raise UserError("model.hints need a model.fusion, such as type='JointCrossAttention'")

        self.llm: LLM = build(LLMS, llm, 'model.llm', LLM)
        told: dict[str, Any] = {'text_width': self.llm.width}
        self.encoder: Encoder = build(MODELS, encoder, 'model.encoder', Encoder, **told)
        told['visual_width'] = self.encoder.out_width
        self.hints: Any = nn.ModuleDict()
        for name, hint in hints.items():
            self.hints[name] = build(HINTS, hint, f'model.hints.{name}', Hint, **told)
        for source in self._token_sources():
            source.check_declarations()
        told['hint_widths'] = {name: self.hints[name].out_width for name in self.fused_hints}
        self.fusion: Fusion | None = None
        if fusion is not None:
            self.fusion = build(FUSIONS, fusion, 'model.fusion', Fusion, **told)
        self.appends_tokens = bool(self.fused_hints and self.fusion and self.fusion.appends_tokens)
        told.update(off_grid_tokens=self.appends_tokens, side_layers=self.encoder.side_layers)
        self.adapter: Adapter = build(ADAPTERS, adapter, 'model.adapter', Adapter, **told)

        self.reducer: Reducer | None = None
        if reducer is not None:
            self.reducer = build(REDUCERS, reducer, 'model.reducer', Reducer, **told)
        self.max_new_tokens = max_new_tokens
        self.feature_cache: FeatureCache | None = None
        self.autocast: Callable[[], AbstractContextManager] = nullcontext
        """The run's precision, for the methods that are also called outside `forward`."""
        self.train()

    def forward(
        self,
        samples: Sequence[Sample],
        mode: str = 'tensor',
        max_new_tokens: int | None = None,
        without_hints: Collection[str] = (),
        **decoding: Listener,
    ) -> Any:
        """Gives the answer tokens' logits (`tensor`), their mean `loss`, answers (`predict`, which
        may be given a `listener`), or the LLM's inputs (`embed`).
        """
        visual = self.embed_frames(samples, without_hints)  # (frames, tokens, LLM width)
        if mode == 'predict':
            length = max_new_tokens or self.max_new_tokens
            return self.llm.generate(samples, visual, length, **decoding)
        if mode == 'embed':
            return self.llm.embed(samples, visual)
        logits, targets = self.llm(samples, visual)  # (answer tokens, vocabulary), (answer tokens)
        if mode == 'loss':
            return {'loss': cross_entropy(logits.float(), targets)}
        if mode == 'tensor':
            return logits
        raise ValueError(f"mode must be 'tensor', 'loss', 'predict' or 'embed', not {mode!r}")

    def embed_frames(
        self, samples: Sequence[Sample], without_hints: Collection[str] = ()
    ) -> Tokens:
        """The LLM's input for each frame of each sample, in order.

        Samples that differ only in what no part reads, such as the question, share the work.
        """
        if not any(sample.frames for sample in samples):
            # Every trainable part must run on every rank, or the gradient exchange hangs.
            return self.embed_frames([self._with_only(samples[0], Frame.blank())]).masked_out()
        reads = {name for source in self._token_sources() for name in source.reads}
        columns = columns_read_by(self._token_sources())
        keys = [clip_key(sample, reads, columns) for sample in samples]
        distinct = dict(zip(keys, samples, strict=True))
        with self.autocast():
            visual = self._embed_distinct(list(distinct.values()), without_hints)
        if len(distinct) == len(samples):
            return visual
        count = iter(range(len(visual.mask)))
        rows_of = {key: [next(count) for _ in sample.frames] for key, sample in distinct.items()}
        rows = [row for key in keys for row in rows_of[key]]
        return replace(visual.take(rows), originals=list(map(rows.index, rows)))

    def _embed_distinct(self, samples: Sequence[Sample], without_hints: Collection[str]) -> Tokens:
        visual, hints = self.compute_tokens(samples)  # one row a frame, each in its own width
        hints.update({name: hints[name].masked_out() for name in without_hints})
        words = [hints.pop(name) for name in self.word_hints]
        if self.fusion is not None:
            visual = replace(self.fusion(visual, hints), side=visual.side)
        visual = self.adapter(visual)
        if self.reducer is not None:
            frames = [frame for sample in samples for frame in sample.frames]
            visual = self.reducer(visual, hints, frames, self.encoder.view)
        return Tokens.join([visual, *words]) if words else visual

    def compute_tokens(self, samples: Sequence[Sample]) -> tuple[Tokens, dict[str, Tokens]]:
        """The encoder's tokens, and each hint's by name."""
        context = self._build_context(samples)
        with self.autocast():
            visual = run_source(self.encoder, context, self.encoder, self.feature_cache)
            context = context.adding(visual=visual)
            return visual, {
                name: run_source(hint, context, self.encoder, self.feature_cache)
                for name, hint in self.hints.items()
            }

    def init_weights(self) -> None:
        """Loads the pretrained weights that are not yet loaded. It never initialises anew."""
        load_pretrained(self)
        self.check_hints()
        self.llm.prepare()
        self.train(self.training)  # a LoRA has made a frozen LLM trainable

    def check_hints(self) -> None:
        for name, hint in self.hints.items():
            try:
                hint.check_encoder(self.encoder)
            except UserError as error:
                raise UserError(f'model.hints.{name}: {error}') from error

    def train(self, mode: bool = True) -> 'HoP':
        super().train(mode)
        keep_frozen_in_eval(self)
        return self

    def count_answer_tokens(self, samples: Iterable[Sample]) -> int:
        """How many tokens the loss of these samples is a mean over."""
        return sum(len(self.llm.encode(sample, with_answer=True).answer) for sample in samples)

    def check_lengths(self, samples: Iterable[Sample], training: bool) -> None:
        """Refuses a sample too long for the LLM. With a reducer that takes its real frames."""
        if self.reducer is not None:
            return
        frame_lengths: dict[Hashable, int] = {}
        for sample in samples:
            prompt = self.measure(sample, training, frame_lengths)
            self.llm.check_length(sample, prompt, 0 if training else self.max_new_tokens)

    @torch.no_grad()
    def measure(
        self, sample: Sample, with_answer: bool, frame_lengths: dict[Hashable, int]
    ) -> Prompt:
        """The prompt at its full length, bar hints in words, which differ from frame to frame.

        Blank frames will do, unless the view is native.

        Args:
            frame_lengths: Empty at first. It saves running the model again for the next sample.
        """
        # Only where hints are appended does a frame's length depend on its question's.
        question = len(self.llm.tokenize(sample.question)) if self.appends_tokens else 0
        view = self.encoder.view
        kinds = [(question, view.grid(f), self.reducer and view.content(f)) for f in sample.frames]
        for kind, frame in zip(kinds, sample.frames, strict=True):
            if kind not in frame_lengths:
                tokens = self.embed_frames([self._with_only(sample, frame)], self.word_hints)
                frame_lengths[kind] = int(tokens.mask.sum())
        return self.llm.encode(sample, with_answer).with_frames([frame_lengths[k] for k in kinds])

    def _with_only(self, sample: Sample, frame: Frame) -> Sample:
        """The sample with one stand-in frame, which its own findings would not fit."""
        return replace(sample, frames=[frame], fields={**sample.fields, **self.example_fields})

    def _build_context(self, samples: Sequence[Sample]) -> Context:
        owners = [index for index, sample in enumerate(samples) for _ in sample.frames]
        inputs: dict[str, Any] = {
            'frames': [frame for sample in samples for frame in sample.frames],
            'clips': [Clip(s.frames, i, s.origin) for s in samples for i in range(len(s.frames))],
            'questions': [samples[owner].question for owner in owners],
            'fields': [samples[owner].fields for owner in owners],
        }
        if any('question_embeddings' in source.reads for source in self._token_sources()):
            questions = self.llm.embed_texts([sample.question for sample in samples])
            inputs['question_embeddings'] = questions.take(owners)
        device = next(self.parameters()).device
        return Context(
            self.encoder.view,
            device,
            inputs,
            embed_texts=self._embed_words,
            count_tokens=self._count_tokens,
        )

    def _count_tokens(self, text: str) -> int:
        return len(self.llm.tokenize(text))

    def _embed_words(self, texts: Sequence[str]) -> Tokens:
        """A text too long is refused before it takes any memory."""
        for text in texts:
            length = self._count_tokens(text)
            if self.llm.max_length and length > self.llm.max_length:
                raise UserError(
                    f'a hint says {length} tokens about one frame, from {text[:40]!r} on, '
                    f'and the LLM takes {self.llm.max_length}'
                )
        return self.llm.embed_texts(texts)

    def frozen_sources(self) -> list[Extractor]:
        """Those whose features are cached."""
        return [part for source in self._token_sources() for part in source.cached_parts.values()]

    @property
    def example_fields(self) -> dict[str, Any]:
        """Columns with which its hints run on made-up frames."""
        return {k: v for hint in self.hints.values() for k, v in hint.example_fields.items()}

    def _token_sources(self) -> list[TokenSource]:
        return [self.encoder, *self.hints.values()]


def keep_frozen_in_eval(module: nn.Module) -> None:
    """Dropout or drop-path in a frozen part would make its cached features one random draw."""
    for child in module.children():
        if any(parameter.requires_grad for parameter in child.parameters()):
            keep_frozen_in_eval(child)
        elif any(True for _ in child.parameters()):
            child.eval()
