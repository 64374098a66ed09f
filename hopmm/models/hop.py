from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from mmengine.model import BaseDataPreprocessor, BaseModel
from torch import nn
from torch.nn.functional import cross_entropy

from hopmm.config.components import build, resolve, settings_of
from hopmm.errors import UserError, require_positive_int
from hopmm.media import VideoSampling
from hopmm.models.adapters import Adapter
from hopmm.models.encoders import Encoder
from hopmm.models.fusions import Fusion
from hopmm.models.hints import Hint, WordHint
from hopmm.models.lengths import measure_prompt, with_stand_in
from hopmm.models.llms import LLM
from hopmm.models.llms.choices import choose, progress_of
from hopmm.models.llms.prompt import Prompt
from hopmm.models.losses import ANSWER_LOSS, LossCollector, mean_losses
from hopmm.models.preparing import Preparer, picture_needs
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
from hopmm.models.vlm.composing import with_base
from hopmm.registry import ADAPTERS, FUSIONS, HINTS, LLMS, MODELS, REDUCERS
from hopmm.structures import Context, Frame, Listener, Prediction, PreparedBatch, Sample, Tokens
from hopmm.structures.batch import Layout, TokenIds
from hopmm.structures.context import inputs_of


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
        encoder, fusion, adapter, reducer, llm: Each part's config. Beside `base`, the encoder, the
            adapter and the LLM take only their options.
        hints: Configs by name, in the order that the fusion takes them. None drops one. A
            `WordHint` needs no fusion.
        max_new_tokens: The longest answer, unless a call asks for another length.
        video: How a video becomes frames, in training, testing and asking. See `VideoSampling`.
        base: The hub name or folder of a VLM of transformers, which gives those three parts.
        processor: Options of the base's image processor, such as its resolution and tiling.
        frame_label: A text to stand before each frame, such as `'{camera}, {time:.1f} s:'`. See
            `FrameLabels`.

    Examples:
        >>> model = dict(type='HoP', base='Qwen/Qwen3.5-4B', llm=dict(lora=dict(r=16)))
    """

    def __init__(
        self,
        encoder: Mapping | None = None,
        adapter: Mapping | None = None,
        llm: Mapping | None = None,
        hints: Mapping[str, Mapping | None] | None = None,
        fusion: Mapping | None = None,
        max_new_tokens: int = 128,
        data_preprocessor: Mapping | None = None,
        video: Mapping | None = None,
        reducer: Mapping | None = None,
        base: str | Mapping | None = None,
        processor: Mapping | None = None,
        frame_label: str | None = None,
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

        parts = {'encoder': encoder, 'adapter': adapter, 'llm': llm}
        parts, of_base = with_base(parts, base, processor, fusion, reducer)
        self.llm: LLM = _build_llm(parts['llm'], frame_label, **of_base)
        told: dict[str, Any] = {'text_width': self.llm.width}
        self.encoder: Encoder = build(
            MODELS, parts['encoder'], 'model.encoder', Encoder, **told, **of_base
        )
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
        self.adapter: Adapter = build(
            ADAPTERS, parts['adapter'], 'model.adapter', Adapter, **told, **of_base
        )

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
        """
        Args:
            samples: A `PreparedBatch`, or plain samples, whose CPU work is then done here.
            mode: See below.
            without_hints: The names of hints whose tokens are masked out.
            decoding: For `predict`, a `listener`. It hears of a choice once, when that is made.

        Returns:
            - `tensor`: the (N, V) logits of the batch's N answer tokens.
            - `loss`: a dict with their mean cross-entropy as `loss`. If parts have losses of their
              own, it has those, weighed, and the cross-entropy as `loss_answer`.
            - `predict`: a `Prediction` for each sample. One with `choices` gets the likeliest.
            - `embed`: the arguments of the LLM's first pass.
        """
        batch = self.as_batch(samples)
        if mode == 'predict':
            length = max_new_tokens or self.max_new_tokens
            return self._predict(batch, length, without_hints, **decoding)
        visual = self.embed_frames(batch, without_hints)  # (F, T, LLM width)
        if mode == 'embed':
            return self.llm.embed(batch, visual)
        logits, targets = self.llm(batch, visual)  # (N, V), (N,)
        if mode == 'tensor':
            return logits
        if mode != 'loss':
            raise ValueError(f"mode must be 'tensor', 'loss', 'predict' or 'embed', not {mode!r}")
        loss = cross_entropy(logits.float(), targets)
        if not visual.losses:
            return {'loss': loss}
        return {ANSWER_LOSS: loss, **mean_losses(visual.losses, batch, self._answer_lengths(batch))}

    def _predict(
        self,
        batch: PreparedBatch,
        length: int,
        without_hints: Collection[str],
        **decoding: Listener,
    ) -> list[Prediction]:
        free = [index for index, sample in enumerate(batch) if not sample.choices]
        closed = [index for index, sample in enumerate(batch) if sample.choices]
        generated: Sequence[Prediction] = ()
        chosen: Sequence[Prediction] = ()
        listener = decoding.get('listener')
        if asked := batch.select(batch[index] for index in free):
            if listener:
                decoding['listener'] = lambda row, progress: listener(free[row], progress)
            visual = self.embed_frames(asked, without_hints)
            generated = self.llm.generate(asked, visual, length, **decoding)
        if asked := batch.select(batch[index] for index in closed):
            visual = self.embed_frames(asked, without_hints)
            chosen = list(map(choose, asked, self.llm.score_choices(asked, visual)))
            if listener:
                prompts = self.llm.full_prompts(asked, visual, with_answer=False)
                for index, choice, prompt in zip(closed, chosen, prompts, strict=True):
                    listener(index, progress_of(self.llm, batch[index], choice, len(prompt.ids)))
        next_generated, next_chosen = iter(generated), iter(chosen)
        return [next(next_chosen if sample.choices else next_generated) for sample in batch]

    def embed_frames(
        self, samples: Sequence[Sample], without_hints: Collection[str] = ()
    ) -> Tokens:
        """The LLM's input for each of the batch's F frames, in order.

        Samples that differ only in what no part reads, such as the question, share the work.
        """
        if not any(sample.frames for sample in samples):
            # Every trainable part must run on every rank, or the gradient exchange hangs.
            return self.embed_frames([with_stand_in(self, samples[0], Frame.blank())]).masked_out()
        distinct, rows = self.as_batch(samples).distinct()
        with self.autocast():
            visual = self._embed_distinct(distinct, without_hints)
        if len(distinct) == len(samples):
            return visual
        return replace(visual.take(rows), originals=list(map(rows.index, rows)))

    def _embed_distinct(self, batch: PreparedBatch, without_hints: Collection[str]) -> Tokens:
        losses = LossCollector(self.named_parts())
        visual, hints = self.compute_tokens(batch)  # (F, patches, D), and (F, T, each hint's width)
        visual = losses.take('encoder', visual)
        hints = {name: losses.take(f'hints.{name}', tokens) for name, tokens in hints.items()}
        hints.update({name: hints[name].masked_out() for name in without_hints})
        words = [hints.pop(name) for name in self.word_hints_in_order]
        if self.fusion is not None:  # (F, patches, D), or longer if it appends tokens
            fused = losses.take('fusion', self.fusion(visual, hints))
            visual = replace(fused, side=visual.side, details=visual.details)
        visual = losses.take('adapter', self.adapter(visual))  # (F, T, LLM width)
        if self.reducer is not None:  # the same, with fewer real tokens
            frames = [frame for sample in batch for frame in sample.frames]
            visual = losses.take('reducer', self.reducer(visual, hints, frames, self.encoder.view))
        return replace(self.llm.add_words(visual, words) if words else visual, losses=losses.taken)

    def compute_tokens(self, samples: Sequence[Sample]) -> tuple[Tokens, dict[str, Tokens]]:
        """The encoder's tokens, and each hint's by name. All have a row for each frame."""
        batch = self.as_batch(samples)
        context = self._build_context(batch)
        with self.autocast():
            visual = run_source(self.encoder, context, self.encoder, self.feature_cache)
            context = context.adding(visual=replace(visual, losses={}))
            return visual, {
                name: self._run_hint(name, context, batch.layout) for name in self.hints
            }

    def _run_hint(self, name: str, context: Context, layout: Layout) -> Tokens:
        hint, cache = self.hints[name], self.feature_cache
        if not self._is_per_clip(name):
            return run_source(hint, context, self.encoder, cache)
        clips = run_source(hint, context.take(layout.last_frames), self.encoder, cache)  # (C, T, D)
        frames = clips.take(layout.clip_of_frame)  # (F, T, D)
        # Each frame is fused with its clip's tokens, but words are said once, after the last one.
        return frames.only_rows(layout.last_frames) if name in self.word_hints else frames

    def as_batch(self, samples: Iterable[Sample]) -> PreparedBatch:
        """Plain samples become a batch for which nothing is prepared."""
        if isinstance(samples, PreparedBatch):
            return samples
        samples = list(samples)
        return PreparedBatch(samples, [TokenIds()] * len(samples), self._clip_key())

    def preparer(self) -> Preparer:
        """What prepares this model's batches, in any process or thread. It holds no weights.

        Examples:
            >>> batch = model.preparer()(samples, with_answers=True)  # as in a loader's worker
            >>> loss = model(batch, mode='loss')
        """
        with self.autocast():
            is_autocast = torch.is_autocast_enabled(next(self.parameters()).device.type)
        renderings, needs = picture_needs(self._token_sources(), self.feature_cache, is_autocast)
        prompts = self.llm.prompt_encoder
        return Preparer(self.encoder.view, self._clip_key(), renderings, needs, prompts)

    @property
    def word_hints_in_order(self) -> list[str]:
        """As they are said: those about a frame, then those about the clip."""
        return sorted(self.word_hints, key=self._is_per_clip)

    @property
    def loss_names(self) -> list[str]:
        """The keys of mode `loss`, if parts have losses of their own."""
        names = LossCollector(self.named_parts()).names
        return [ANSWER_LOSS, *names] if names else []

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
        return sum(self._answer_lengths(samples))

    def _answer_lengths(self, samples: Iterable[Sample]) -> list[int]:
        batch = self.as_batch(samples)
        return [
            len((ids.prompt and ids.prompt.answer) or self.llm.encode(sample, True).answer)
            for sample, ids in zip(batch, batch.token_ids, strict=True)
        ]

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
        return measure_prompt(self, sample, with_answer, frame_lengths)

    def _build_context(self, samples: Sequence[Sample]) -> Context:
        batch, inputs = self.as_batch(samples), inputs_of(samples)
        if any('question_embeddings' in source.reads for source in self._token_sources()):
            questions = self.llm.embed_questions(batch)
            inputs['question_embeddings'] = questions.take(batch.layout.sample_of_frame)
        return Context(
            self.encoder.view,
            next(self.parameters()).device,
            inputs,
            embed_texts=self._embed_words,
            count_tokens=self._count_tokens,
            pictures=batch.pictures,
        )

    def _clip_key(self) -> Callable[[Sample], Hashable]:
        sources = self._token_sources()
        reads = {name for source in sources for name in source.reads}
        return partial(clip_key, reads=reads, columns=columns_read_by(sources))

    def _is_per_clip(self, hint: str) -> bool:
        return self.hints[hint].per_clip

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

    def named_parts(self) -> dict[str, nn.Module | None]:
        """Those before the LLM, by their keys in the config."""
        hints = {f'hints.{name}': hint for name, hint in self.hints.items()}
        after = {'fusion': self.fusion, 'adapter': self.adapter, 'reducer': self.reducer}
        return {'encoder': self.encoder, **hints, **after}


def _build_llm(cfg: Mapping | None, frame_label: str | None, **told: Any) -> LLM:
    labelled = {} if frame_label is None else {'frame_label': frame_label}
    llm = build(LLMS, cfg, 'model.llm', LLM, **told, **labelled)
    if labelled.keys() - settings_of(llm).keys():
        raise UserError(f'model.frame_label: {type(llm).__name__} takes no frame_label')
    return llm


def keep_frozen_in_eval(module: nn.Module) -> None:
    """Dropout or drop-path in a frozen part would make its cached features one random draw."""
    for child in module.children():
        if any(parameter.requires_grad for parameter in child.parameters()):
            keep_frozen_in_eval(child)
        elif any(True for _ in child.parameters()):
            child.eval()
