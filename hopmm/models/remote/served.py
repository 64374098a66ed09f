"""Stands in for `HoP` where an endpoint answers. Only the hints in words run in this process."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import nn

from hopmm.errors import ServerError, UserError
from hopmm.media import VideoSampling
from hopmm.models.feature_cache import FeatureCache
from hopmm.models.hop import MAX_NEW_TOKENS, HoP, HoPDataPreprocessor
from hopmm.models.llms.prompt import after_own_labels, camera_and_time_labels, with_choices_listed
from hopmm.models.messages import as_messages, chat_messages, image_part, text_part, words_by_frame
from hopmm.models.remote.endpoint import Endpoint
from hopmm.models.vlm.video import clip_times
from hopmm.readers.frame_labels import FRAME_LABELS
from hopmm.structures import Prediction, Sample
from hopmm.structures.context import select_columns
from hopmm.utils.chat_api import SPECIAL_TOKEN_START

_PARTS = ('encoder', 'hints', 'fusion', 'adapter', 'reducer', 'llm')
_ONLY_A_CHOICE = '\nReply with one of the possible answers, and nothing else.'


class _Request(NamedTuple):
    sample: Sample
    messages: Sequence[Mapping[str, Any]]
    extra_body: Mapping[str, Any]


class ServedModel(nn.Module):
    """Answers samples through an endpoint, several at a time.

    Args:
        endpoint: The server.
        settings: A config's `model`, for its `video`, `max_new_tokens` and `processor`.
        source: The model that the served one was exported from, which writes the prompts. It is
            built but not loaded, and only the parts that its hints need become part of this module.
    """

    source: HoP | None
    _here: torch.Tensor

    def __init__(self, endpoint: Endpoint, settings: Mapping, source: HoP | None) -> None:
        super().__init__()
        self.endpoint, self.data_preprocessor = endpoint, HoPDataPreprocessor()
        self.feature_cache: FeatureCache | None = None
        self.register_buffer('_here', torch.empty(0), persistent=False)  # follows `to(device)`
        self.__dict__['source'] = source  # not as a submodule, whose weights would be loaded
        own = endpoint.card.get('hopmm', {})
        self.max_new_tokens = settings.get('max_new_tokens') or own.get('max_new_tokens')
        self.max_new_tokens = self.max_new_tokens or MAX_NEW_TOKENS
        self._processor = dict(settings.get('processor') or {})
        if source is None:
            self.video = VideoSampling.from_config(settings.get('video') or own.get('video'))
            self.list_choices, self.columns_read = True, own.get('columns', [])
        else:
            reads = {name for hint in source.hints.values() for name in hint.reads}
            if source.fusion or source.reducer or 'question_embeddings' in reads:
                raise UserError(
                    "--endpoint: only frames and words can be sent, and this model's fusion, "
                    'reducer or hints need more; run it with `hopmm serve`, and name that address'
                )
            self.video, self.list_choices = source.video, source.list_choices
            self.columns_read, self.hints = source.columns_read, source.hints
            if 'visual' in reads:
                self.encoder = source.encoder
        self.remote_parts = [name for name in _PARTS if not hasattr(self, name)]

    def preparer(self) -> None:
        """There is nothing to prepare ahead."""

    def clip_settings(self, has_cameras: bool) -> list:
        return self.source.clip_settings(has_cameras) if self.source else []

    def forward(
        self,
        samples: Sequence[Sample],
        mode: str = 'predict',
        max_new_tokens: int | None = None,
        without_hints: Collection[str] = (),
    ) -> list[Prediction]:
        """Returns one prediction for each sample, as `HoP.forward` does in the mode `predict`."""
        if mode != 'predict':
            raise UserError('a model at an endpoint can only answer questions')
        length = max_new_tokens or self.max_new_tokens

        def ask(request: _Request) -> Prediction:
            sample, messages, extra_body = request
            try:
                return self.endpoint.ask(messages, sample.choices, length, extra_body)
            except ServerError:
                raise
            except UserError as error:
                raise UserError(f'{sample.origin}: {error}') from error

        requests = [self._request(sample, without_hints) for sample in samples]
        # Unlike an executor's, this pool's threads are daemons, so Ctrl-C waits for no request.
        with ThreadPool(self.endpoint.workers) as pool:
            return list(pool.imap(ask, requests))

    def _request(self, sample: Sample, without_hints: Collection[str]) -> _Request:
        if self.endpoint.server == 'hopmm':
            return self._for_hopmm(sample)
        if self.source is None:
            return self._for_any_model(sample)
        self.source.feature_cache = self.feature_cache
        words = words_by_frame(self.source, sample, self._here.device, without_hints)
        messages = chat_messages(self.source, sample, words)
        options = dict(messages.processor_kwargs)
        (video,) = options.pop('video_metadata', [None])
        if video and self.endpoint.server != 'vllm':
            raise ServerError(
                'this model reads a clip as a video, which hopmm can send only to vLLM; to send '
                'its frames as images, leave out --model'
            )
        extra_body = {'media_io_kwargs': {'video': {**video, 'num_frames': -1}}} if video else {}
        return _Request(sample, messages, extra_body | self._processor_options(options))

    def _for_hopmm(self, sample: Sample) -> _Request:
        """`hopmm serve` writes the prompt itself, from what a table's row would hold."""
        columns = None if self.columns_read is None else {*self.columns_read, FRAME_LABELS}
        fields = dict(select_columns(sample.fields, columns))
        extra_body = {
            'times': [frame.time for frame in sample.frames if frame.time is not None],
            'cameras': [frame.camera for frame in sample.frames if frame.camera],
            'fields': json.loads(json.dumps(fields, default=str)),
        }
        images = [image_part(Image.fromarray(frame.pixels)) for frame in sample.frames]
        question, *turns = *chain(*sample.history), sample.question
        return _Request(sample, as_messages([*images, text_part(question)], turns), extra_body)

    def _for_any_model(self, sample: Sample) -> _Request:
        asked, is_vllm = with_choices_listed(sample), self.endpoint.server == 'vllm'
        if sample.choices and not is_vllm:  # which holds a model to the choices
            asked = replace(asked, question=asked.question + _ONLY_A_CHOICE)
        times = [frame.time for frame in sample.frames if frame.time is not None]
        added = camera_and_time_labels(sample, clip_times(times, len(sample.frames)))
        content = []
        for frame, label in zip(sample.frames, after_own_labels(sample, added), strict=True):
            content += [text_part(_as_plain_text(label))] if label else []
            content += [image_part(Image.fromarray(frame.pixels))]
        question, *turns = map(_as_plain_text, (*chain(*asked.history), asked.question))
        extra_body = {'chat_template_kwargs': {'enable_thinking': False}} if is_vllm else {}
        extra_body |= self._processor_options(self._processor)
        return _Request(sample, as_messages([*content, text_part(question)], turns), extra_body)

    def _processor_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        is_taken = options and self.endpoint.server == 'vllm'
        return {'mm_processor_kwargs': options} if is_taken else {}


def _as_plain_text(text: str) -> str:
    """Breaks up what could be a special token, with a space of no width."""
    return SPECIAL_TOKEN_START.sub('\\g<0>\u200b', text)
