from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from mmengine.model import BaseDataPreprocessor, BaseModel
from torch import nn
from torch.nn.functional import cross_entropy

from hopmm.config.components import build, resolve
from hopmm.errors import UserError, naming, require_positive_int
from hopmm.models.adapters import Adapter
from hopmm.models.encoders import Encoder
from hopmm.models.feature_cache import FeatureCache, clip_key, columns_read_by
from hopmm.models.fusions.base import Fusion
from hopmm.models.hints.base import Hint, WordHint
from hopmm.models.lengths import measure_prompt, with_stand_in
from hopmm.models.llms import LLM
from hopmm.models.llms.prompt import TextEncoder
from hopmm.models.losses import ANSWER_LOSS, LossCollector, mean_losses
from hopmm.models.predicting import predict
from hopmm.models.preparing import Preparer, picture_needs
from hopmm.models.pretrained.modules import keep_frozen_in_eval, load_pretrained
from hopmm.models.reducers import Reducer
from hopmm.models.token_source import Extractor, TokenSource, run_by_size, run_source
from hopmm.models.vlm.composing import build_llm, read_clips_as, with_base
from hopmm.models.vlm.marker import check_marker, clips_of
from hopmm.registry import ADAPTERS, FUSIONS, HINTS, MODELS, REDUCERS
from hopmm.structures import Context, Frame, Listener, PreparedBatch, Sample, Tokens
from hopmm.structures.batch import BatchLayout, TokenIds
from hopmm.structures.context import inputs_of
from hopmm.structures.sample import Prompt

MAX_NEW_TOKENS = 128


@MODELS.register_module()
class HoPDataPreprocessor(BaseDataPreprocessor):
    """Passes a batch to `HoP.forward` as `samples`.

    Frames stay on the CPU, because a hit in the feature cache never needs their pixels.
    """

    def forward(self, data: Sequence[Sample], training: bool = False) -> dict[str, Any]:
        return {'samples': data}


@MODELS.register_module()
class HoP(BaseModel):
    """A vision-language model whose visual tokens are fused with hints.

    Frames go through the encoder and the hints, then the fusion, the adapter, any reducer and the
    LLM. Without hints it is the baseline VLM. Give either `base`, or all of `encoder`, `adapter`
    and `llm`. The constructor reads only architectures, and `init_weights` loads the pretrained
    weights; `hopmm.models.runtime.build_model` does both.

    A part's constructor gets the injected arguments that it names, such as `visual_width` and
    `text_width`. They follow from the other parts, so a config leaves them out.

    ```python
    model = dict(type='HoP', base='Qwen/Qwen3.5-4B', llm=dict(lora=dict(r=16)))
    ```

    Args:
        encoder: The config of an `Encoder`. With `base`, only its options.
        adapter: The config of an `Adapter`. With `base`, only its options.
        llm: The config of an `LLM`. With `base`, only its options, such as `lora`.
        hints: The configs of `Hint`s by name, in the order that the fusion takes them. A value of
            None drops that hint.
        fusion: The config of a `Fusion`. Every hint but a `WordHint` needs one.
        max_new_tokens: The default limit on an answer's length, in tokens.
        data_preprocessor: The config of mmengine's data preprocessor. By default,
            `HoPDataPreprocessor`.
        video: How frames are sampled from a video, in training, testing and inference. It has the
            fields of `VideoSampling`. By default, a base's own rate, or else five frames.
        reducer: The config of a `Reducer`, which gives the LLM fewer tokens. It cannot be combined
            with `base`.
        base: The hub name or folder of a transformers VLM, which supplies the encoder, the adapter
            and the LLM.
        processor: Options for the base's image processor, such as its resolution and tiling.
        frame_label: A template for text before each frame, such as `'{camera}, {time:.1f} s:'`. Its
            fields are `camera`, `time`, `elapsed` and `number`. By default frames are labelled with
            their cameras, and a base's with their times. An empty template gives no labels.
        list_choices: Whether the prompt lists a question's choices, in training and in answering.
            By default it does, unless the LLM is from a plain export of a model that did not.
        hint_dropout: The probability that training hides a hint from a clip, for each hint apart.
            Above 0, the trained model also answers without its hints.
        video_input: Whether a base reads one camera's frames with times as a video, as it does by
            default. Other frames with times are then untiled. False keeps all as separate images.
        max_visual_tokens: The most tokens that a base may make of a clip's frames: by default 4096,
            and with 0 any number. A larger clip gets a lower resolution.

    Examples:
        >>> from hopmm.config.loading import load_config
        >>> from hopmm.models.tiny import shrink
        >>> from hopmm.models.runtime import build_model
        >>> from hopmm.structures import Frame, Sample
        >>> cfg = shrink(load_config('hop_smolvlm-256m_camvid').model)  # tiny, with random weights
        >>> model = build_model(cfg, 'cpu', 'fp32').eval()
        >>> samples = [Sample('Is the road clear?', [Frame.blank()], ['Yes.'])]
        >>> model(samples).shape == (model.count_answer_tokens(samples), 320)
        True
        >>> list(model(samples, mode='loss'))
        ['loss']
        >>> (prediction,) = model(samples, mode='predict', max_new_tokens=2)
        >>> visual, hints = model.compute_tokens(samples)
        >>> visual.values.shape, list(hints)
        (torch.Size([1, 64, 64]), ['affinity', 'semantic', 'question'])
    """

    def __init__(
        self,
        encoder: Mapping | None = None,
        adapter: Mapping | None = None,
        llm: Mapping | None = None,
        hints: Mapping[str, Mapping | None] | None = None,
        fusion: Mapping | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
        data_preprocessor: Mapping | None = None,
        video: Mapping | None = None,
        reducer: Mapping | None = None,
        base: str | Mapping | None = None,
        processor: Mapping | None = None,
        frame_label: str | None = None,
        list_choices: bool | None = None,
        hint_dropout: float = 0.0,
        video_input: bool | None = None,
        max_visual_tokens: int | None = None,
    ) -> None:
        preprocessor = data_preprocessor or {'type': HoPDataPreprocessor}
        super().__init__(build(MODELS, preprocessor, 'model.data_preprocessor'))
        require_positive_int('model.max_new_tokens', max_new_tokens)
        if not isinstance(hint_dropout, int | float) or not 0 <= hint_dropout < 1:
            raise UserError(f'model.hint_dropout must be from 0 to below 1, not {hint_dropout!r}')
        self.hint_dropout = hint_dropout
        hints = {name: hint for name, hint in (hints or {}).items() if hint is not None}
        kinds = {n: resolve(HINTS, hint, f'model.hints.{n}', Hint) for n, hint in hints.items()}
        self.word_hints = [name for name in hints if issubclass(kinds[name], WordHint)]
        self.fused_hints = [name for name in hints if name not in self.word_hints]
        if self.fused_hints and fusion is None:
            raise UserError("model.hints need a model.fusion, such as type='JointCrossAttention'")

        parts = {'encoder': encoder, 'adapter': adapter, 'llm': llm}
        parts, base_arguments = with_base(parts, base, processor, fusion, reducer)
        self.llm: LLM = build_llm(parts['llm'], frame_label, **base_arguments)
        marker = check_marker(self.llm, [kinds[name] for name in self.word_hints], frame_label)
        self.list_choices = marker.list_choices if list_choices is None else list_choices
        self.video = read_clips_as(
            self.llm, marker, frame_label, video, video_input, max_visual_tokens
        )
        injected: dict[str, Any] = {'text_width': self.llm.width}
        self.encoder: Encoder = build(
            MODELS, parts['encoder'], 'model.encoder', Encoder, **injected, **base_arguments
        )
        injected['visual_width'] = self.encoder.out_width
        self.hints: Any = nn.ModuleDict()
        for name, hint in hints.items():
            self.hints[name] = build(HINTS, hint, f'model.hints.{name}', Hint, **injected)
        for source in self._token_sources():
            source.check_declarations()
        injected['hint_widths'] = {name: self.hints[name].out_width for name in self.fused_hints}
        self.fusion: Fusion | None = None
        if fusion is not None:
            self.fusion = build(FUSIONS, fusion, 'model.fusion', Fusion, **injected)
        self.appends_tokens = bool(self.fused_hints and self.fusion and self.fusion.appends_tokens)
        injected.update(off_grid_tokens=self.appends_tokens, side_layers=self.encoder.side_layers)
        self.adapter: Adapter = build(
            ADAPTERS, parts['adapter'], 'model.adapter', Adapter, **injected, **base_arguments
        )

        self.reducer: Reducer | None = None
        if reducer is not None:
            self.reducer = build(REDUCERS, reducer, 'model.reducer', Reducer, **injected)
        self.max_new_tokens = max_new_tokens
        self.feature_cache: FeatureCache | None = None
        self.autocast: Callable[[], AbstractContextManager] = nullcontext
        """Enters the run's autocast, for the methods that are also called outside `forward`."""
        self.train()

    def forward(
        self,
        samples: Sequence[Sample],
        mode: str = 'tensor',
        max_new_tokens: int | None = None,
        without_hints: Collection[str] = (),
        **decoding: Listener,
    ) -> Any:
        """Runs the model on a batch of B samples.

        Args:
            samples: A `PreparedBatch`, or plain samples, which are then preprocessed here. The
                modes `tensor` and `loss` need their `references`.
            mode: `tensor`, `loss`, `predict` or `embed`. It selects one of the results below.
            max_new_tokens: For `predict`, the limit on an answer's length. By default, the model's.
            without_hints: The names of hints whose tokens are masked out, as in an ablation.
            **decoding: For `predict`, a `listener` that is called after each token. For a sample
                with `choices` it is called once, with the chosen answer.

        Returns:
            tensor (Tensor): The logits of the batch's N answer tokens, `(N, V)`, where V is the
                size of the vocabulary.
            loss (dict[str, Tensor]): Scalar losses. `loss` is the mean cross-entropy of the answer
                tokens. If parts have auxiliary losses, that key is `loss_answer` instead, and each
                weighted auxiliary loss is under `PART.loss_NAME`.
            predict (list[Prediction]): One prediction for each sample. A sample with `choices` gets
                the likeliest of them.
            embed (dict[str, Any]): The keyword arguments of the language model's prefill pass. For
                `HFCausalLM` they include `inputs_embeds`, `(B, T, D)`, and `attention_mask`,
                `(B, T)`.
        """
        batch = self.as_batch(samples)
        if mode == 'predict':
            length = max_new_tokens or self.max_new_tokens
            return predict(self, batch, length, without_hints, **decoding)
        if mode == 'loss' and torch.is_grad_enabled():
            self.check_training()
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

    def embed_frames(
        self, samples: Sequence[Sample], without_hints: Collection[str] = ()
    ) -> Tokens:
        """Runs all the parts before the LLM.

        Samples that differ only in inputs that no part reads, such as the question, share one pass.

        Args:
            samples: A `PreparedBatch` or plain samples.
            without_hints: The names of hints whose tokens are masked out, as in an ablation.

        Returns:
            The LLM's input embeddings for the batch's F frames in order, `(F, T, D)`. A batch
                without frames gives one row, which is all padding.
        """
        if not any(sample.frames for sample in samples):
            # Every trainable part must run on every rank, or the gradient all-reduce hangs.
            return self.embed_frames([with_stand_in(self, samples[0], Frame.blank())]).masked_out()
        distinct, rows = self.as_batch(samples).distinct()
        with self.autocast():
            visual = self._embed_distinct(distinct, without_hints)
        if len(distinct) == len(samples):
            return visual
        return replace(visual.take(rows), originals=list(map(rows.index, rows)))

    def _embed_distinct(self, batch: PreparedBatch, without_hints: Collection[str]) -> Tokens:
        losses, layout = LossCollector(self.named_parts()), BatchLayout.of(batch, self.encoder.view)
        visual, hints = self.compute_tokens(batch)  # (F, patches, D), and (F, T, each hint's width)
        visual = losses.take('encoder', visual)
        hints = {name: losses.take(f'hints.{name}', tokens) for name, tokens in hints.items()}
        hints.update({name: hints[name].masked_out() for name in without_hints})
        if self.training and self.hint_dropout:
            hints = {name: self._dropped_out(own, layout) for name, own in hints.items()}
        words = [hints.pop(name) for name in self.word_hints_in_order]
        if self.fusion is not None:  # (F, patches, D), or longer if it appends tokens
            fused = losses.take('fusion', self.fusion(visual, hints))
            visual = replace(fused, side=visual.side, details=visual.details)
        visual = losses.take('adapter', self.adapter(visual))  # (F, T, LLM width)
        if self.reducer is not None:  # the same shape, with fewer real tokens
            frames = [frame for sample in batch for frame in sample.frames]
            visual = losses.take('reducer', self.reducer(visual, hints, frames, self.encoder.view))
        visual = self.llm.add_words(visual, words) if words else visual
        return layout.by_frame(replace(visual, losses=losses.taken))

    def _dropped_out(self, hint: Tokens, layout: BatchLayout) -> Tokens:
        is_kept = (torch.rand(max(layout.clip_of_frame) + 1) >= self.hint_dropout).tolist()
        return hint.only_rows([row for row, n in enumerate(layout.clip_of_frame) if is_kept[n]])

    def compute_tokens(self, samples: Sequence[Sample]) -> tuple[Tokens, dict[str, Tokens]]:
        """Runs the encoder and the hints, without the fusion.

        Args:
            samples: A `PreparedBatch` or plain samples.

        Returns:
            The encoder's tokens, `(F, patches, D)`, for the batch's F frames. Frames that a base
                merges have one row.
            Each hint's tokens by name, `(F, T, out_width)`.
        """
        batch = self.as_batch(samples)
        layout = BatchLayout.of(batch, self.encoder.view)
        context = self.build_context(batch, layout)
        with self.autocast():
            visual = run_source(self.encoder, context, self.encoder, self.feature_cache)
            context = context.adding(visual=replace(visual, losses={}))
            return visual, {name: self.run_hint(name, context, layout) for name in self.hints}

    def run_hint(self, name: str, context: Context, layout: BatchLayout) -> Tokens:
        hint, cache = self.hints[name], self.feature_cache
        if not hint.per_clip:
            return run_by_size(hint, context, self.encoder, cache)
        clips = run_by_size(hint, context.take(layout.last_frames), self.encoder, cache)
        frames = clips.take(layout.clip_of_frame)  # from (C, T, D) to (F, T, D)
        # Every frame is fused with its clip's tokens, but text follows only the clip's last frame.
        return frames.only_rows(layout.last_frames) if name in self.word_hints else frames

    def as_batch(self, samples: Iterable[Sample]) -> PreparedBatch:
        """Wraps plain samples in a `PreparedBatch`, without preprocessing them."""
        if isinstance(samples, PreparedBatch):
            return samples
        samples = list(samples)
        return PreparedBatch(samples, [TokenIds()] * len(samples), self._clip_key())

    def preparer(self) -> Preparer:
        """Returns a callable that does the CPU preprocessing of this model's batches.

        It holds no weights, so it can run in a dataloader worker or a thread.

        ```python
        batch = model.preparer()(samples, with_answers=True)
        losses = model(batch, mode='loss')
        ```

        Returns:
            A function from samples to a `PreparedBatch`.
        """
        with self.autocast():
            is_autocast = torch.is_autocast_enabled(next(self.parameters()).device.type)
        renderings, needs = picture_needs(self._token_sources(), self.feature_cache, is_autocast)
        prompts = self.llm.prompt_encoder
        return Preparer(self.encoder.view, self._clip_key(), renderings, needs, prompts)

    @property
    def list_choices(self) -> bool:
        """Whether the prompt lists a question's choices."""
        return self._list_choices

    @list_choices.setter
    def list_choices(self, value: bool) -> None:
        if not isinstance(value, bool):
            raise UserError(f'model.list_choices must be True or False, not {value!r}')
        self._list_choices = value
        if isinstance(prompts := getattr(self.llm, 'prompts', None), TextEncoder):
            prompts.lists_choices = value

    def clip_settings(self, has_cameras: bool) -> list:
        """Returns what a saved answer records of how its clip was read.

        That is nothing for unlabelled, separate images of any size, as the first models read them.
        """
        clips, prompts = clips_of(self.llm), getattr(self.llm, 'prompts', None)
        has_times = bool(clips and clips.video_input)
        settings = {
            'video_input': has_times,
            'max_visual_tokens': clips.max_visual_tokens if clips else 0,
            'labels': (has_cameras or has_times) and getattr(prompts, 'has_default_labels', False),
        }
        return [settings] if any(settings.values()) else []

    @property
    def word_hints_in_order(self) -> list[str]:
        """The names of the `WordHint`s in prompt order: per-frame ones, then per-clip ones."""
        return sorted(self.word_hints, key=lambda name: self.hints[name].per_clip)

    @property
    def loss_names(self) -> list[str]:
        """The keys that mode `loss` returns if parts have auxiliary losses. Otherwise empty."""
        names = LossCollector(self.named_parts()).names
        return [ANSWER_LOSS, *names] if names else []

    def init_weights(self) -> None:
        """Loads the pretrained weights that are not yet loaded. It never reinitialises a weight."""
        load_pretrained(self)
        self.check_hints()
        self.llm.prepare()
        self.train(self.training)  # LoRA may have made a frozen LLM trainable

    def check_hints(self) -> None:
        for name, hint in self.hints.items():
            with naming(f'model.hints.{name}'):
                hint.check_encoder(self.encoder)

    def check_training(self) -> None:
        """Refuses to train a model that may still answer, such as a head on a tower that trains."""
        for name, hint in self.hints.items():
            for source, part in hint.cached_parts.items():
                with naming(f'model.hints.{name}' + (source and f': sources.{source}')):
                    part.check_training(self.encoder)

    def train(self, mode: bool = True) -> 'HoP':
        super().train(mode)
        keep_frozen_in_eval(self)
        return self

    def count_answer_tokens(self, samples: Iterable[Sample]) -> int:
        """Counts the answer tokens over which the loss of these samples is averaged."""
        return sum(self._answer_lengths(samples))

    def _answer_lengths(self, samples: Iterable[Sample]) -> list[int]:
        batch = self.as_batch(samples)
        return [
            len((ids.prompt and ids.prompt.answer) or self.llm.encode(sample, True).answer)
            for sample, ids in zip(batch, batch.token_ids, strict=True)
        ]

    def check_lengths(self, samples: Iterable[Sample], training: bool) -> None:
        """Raises `UserError` if a sample is too long for the LLM.

        A model with a reducer skips this check, because its lengths depend on the real frames.
        """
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
        """Builds a sample's prompt with a placeholder for each visual token, to get its length.

        The text of `WordHint`s is left out, because it differs from frame to frame. Pixels are not
        needed, unless the token count depends on the frame's size.

        Args:
            sample: The sample to measure.
            with_answer: Whether to tokenize its answer too, as in training.
            frame_lengths: A cache of token counts. Pass the same dict, empty at first, for all
                samples, so that the model does not run again for each.

        Returns:
            The prompt's token ids at their full length.
        """
        return measure_prompt(self, sample, with_answer, frame_lengths)

    def build_context(self, batch: PreparedBatch, layout: BatchLayout) -> Context:
        inputs = inputs_of(batch, self.encoder.view)
        if any('question_embeddings' in source.reads for source in self._token_sources()):
            questions = self.llm.embed_questions(batch)
            inputs['question_embeddings'] = questions.take(layout.sample_of_frame)
        return Context(
            self.encoder.view,
            next(self.parameters()).device,
            inputs,
            embed_texts=self._embed_words,
            count_tokens=self.count_tokens,
            pictures=batch.pictures,
        )

    def _clip_key(self) -> Callable[[Sample], Hashable]:
        reads = {name for source in self._token_sources() for name in source.reads}
        return partial(clip_key, reads=reads, columns=self.columns_read)

    @property
    def columns_read(self) -> Collection[str] | None:
        """The table's columns that the parts read, or None if they may read any."""
        return columns_read_by(self._token_sources())

    def count_tokens(self, text: str) -> int:
        return len(self.llm.tokenize(text))

    def _embed_words(self, texts: Sequence[str]) -> Tokens:
        """Embeds hints' texts. One that is too long is rejected before it takes any memory."""
        for text in texts:
            length = self.count_tokens(text)
            if self.llm.max_length and length > self.llm.max_length:
                raise UserError(
                    f'a hint says {length} tokens about one frame, from {text[:40]!r} on, '
                    f'and the LLM takes {self.llm.max_length}'
                )
        return self.llm.embed_texts(texts)

    def frozen_sources(self) -> list[Extractor]:
        """Returns the parts whose features are cached."""
        return [part for source in self._token_sources() for part in source.cached_parts.values()]

    @property
    def example_fields(self) -> dict[str, Any]:
        """Example values for the columns that the hints need, for runs on synthetic frames."""
        return {k: v for hint in self.hints.values() for k, v in hint.example_fields.items()}

    def _token_sources(self) -> list[TokenSource]:
        return [self.encoder, *self.hints.values()]

    def named_parts(self) -> dict[str, nn.Module | None]:
        """Returns the parts before the LLM, by their keys in the config."""
        hints = {f'hints.{name}': hint for name, hint in self.hints.items()}
        after = {'fusion': self.fusion, 'adapter': self.adapter, 'reducer': self.reducer}
        return {'encoder': self.encoder, **hints, **after}
