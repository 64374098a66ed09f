"""Answers questions about images and videos from Python."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from mmengine.config import Config

from hopmm.analysis.explanation import Explanation, explain
from hopmm.apis.arguments import build_samples
from hopmm.apis.export.plain import check_plain
from hopmm.apis.model_loading import choose_batch_size, load_model
from hopmm.errors import UserError, require_positive_int
from hopmm.models.messages import Messages, chat_messages
from hopmm.models.remote.client import EngineClient
from hopmm.models.remote.endpoint import Endpoint
from hopmm.models.remote.served import ServedModel
from hopmm.structures import Prediction, Sample


class HoPInferencer:
    """Answers questions about a clip, which is an image, a list of frames or a video.

    The frozen features of each frame are cached between calls.

    Args:
        model: A name from `list_models()`, a config or its path, a checkpoint or work folder, an
            export, or the hub name or folder of any transformers VLM. A work folder stands for its
            best checkpoint, or else its last. With an `endpoint` it is optional, and only writes
            the prompts.
        weights: A checkpoint to load, if `model` is a config. It keeps the settings that it was
            trained with. Defaults to the config's `load_from`, or else to the pretrained weights.
        device: The device to run on. Defaults to a GPU, if there is one.
        batch_size: How many questions run in one batch. Defaults to 8. Not for an `endpoint`.
        compile: Whether to compile the vision towers and the decoding step, or a dict of arguments
            for `torch.compile`. Defaults to the config's `compile`.
        processor: Options of a base's image processor. They replace `model.processor`.
        engine_url: The address of a vLLM server that runs this export's LLM. The LLM is then not
            loaded in this process.
        engine_timeout: How many seconds to wait for each token from that server. Defaults to 60.
        without_hints: The names of hints to leave out, of a model trained with `hint_dropout`.
            Their networks are not loaded.
        video: How frames are sampled from a video. It replaces `model.video`.
        max_visual_tokens: The most tokens that a base may make of a clip. It replaces the model's.
        endpoint: The base URL of an OpenAI-compatible API that answers in place of a local model.
        endpoint_model: The model's name at that API, if it lists several.
        endpoint_workers: The number of concurrent requests to it. Defaults to 16.

    Examples:
        >>> from hopmm import HoPInferencer
        >>> inferencer = HoPInferencer('work_dirs/hop')
        >>> (result,) = inferencer('frame.png', 'Is there a cyclist on the left?')
        >>> list(result)
        ['question', 'answer', 'finish_reason', 'log_prob']
    """

    def __init__(
        self,
        model: str | os.PathLike | Config | None = None,
        weights: str | os.PathLike | None = None,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        compile: bool | Mapping | None = None,
        processor: Mapping | None = None,
        engine_url: str | None = None,
        engine_timeout: float | None = None,
        without_hints: Sequence[str] = (),
        video: Mapping | None = None,
        max_visual_tokens: int | None = None,
        endpoint: str | None = None,
        endpoint_model: str | None = None,
        endpoint_workers: int | None = None,
    ) -> None:
        require_positive_int('batch_size', 1 if batch_size is None else batch_size)
        engine = EngineClient.at(engine_url, engine_timeout)
        served = Endpoint.at(endpoint, endpoint_model, endpoint_workers)
        self.batch_size = choose_batch_size(batch_size, 8, served)
        self.model, cfg = load_model(
            model,
            weights,
            device,
            compile=compile,
            engine=engine,
            endpoint=served,
            without_hints=without_hints,
            processor=processor,
            video=video,
            max_visual_tokens=max_visual_tokens,
        )
        self.checkpoint: str | None = cfg.get('load_from')
        """The folder of the checkpoint that answers, or None for the pretrained weights."""

    @torch.no_grad()
    def __call__(
        self,
        images: Any,
        questions: str | Sequence[str],
        max_new_tokens: int | None = None,
        history: Sequence | None = None,
        fields: Mapping[str, Any] | None = None,
        cameras: Sequence[str] = (),
        times: Sequence[float] = (),
        choices: Sequence | None = None,
    ) -> list[dict[str, Any]]:
        """Answers one or more questions about a clip, each independently of the others.

        Args:
            images: One clip. Give an image (a path, a PIL image or a uint8 RGB array of shape
                `(H, W, 3)`), a list of images, or a video's path. Give a `Footage` to use part of a
                video or to name times and cameras. None asks without frames.
            questions: A question, or a list of questions.
            max_new_tokens: The maximum length of an answer, in tokens. Defaults to the config's
                `model.max_new_tokens`.
            history: Earlier turns of the conversation, as `(question, answer)` pairs or as the
                results of earlier calls.
            fields: The values of a table's extra columns, for hints that read them. Paths of
                findings are relative to the current folder.
            cameras: The camera of each image, or one camera for a video. The LLM is told them.
            times: The time of each image in seconds. A base reads such images as a video.
            choices: The possible answers, of which the most likely is returned. Give one list for
                all questions, or a list for each question, with None for a free answer.

        Returns:
            One dict for each question, with the keys `question`, `answer`, `log_prob` and
                `finish_reason`. `log_prob` is the natural log-probability of the answer, including
                its end token. `finish_reason` is `stop`, or `length` if the answer was cut at
                `max_new_tokens`. A question with choices also has `probabilities`, which sum to 1.

        Examples:
            >>> from hopmm import HoPInferencer
            >>> inferencer = HoPInferencer('work_dirs/hop')
            >>> results = inferencer('videos/drive.mp4', ['Is it safe to go?', 'Is it raining?'])
            >>> [result['question'] for result in results]
            ['Is it safe to go?', 'Is it raining?']

            Ask a follow-up question:

            >>> (reason,) = inferencer('videos/drive.mp4', 'Why?', history=results[:1])

            Get the probability of each possible answer:

            >>> (result,) = inferencer('frame.png', 'Is it raining?', choices=['Yes.', 'No.'])
            >>> sorted(result['probabilities'])
            ['No.', 'Yes.']
        """
        max_new_tokens = self._length_limit(max_new_tokens)
        samples = build_samples(
            images, questions, self.model.video, history, fields, cameras, times, choices
        )
        results: list[dict[str, Any]] = []
        for batch in self._batches(samples, self.batch_size):
            predictions = self.model(batch, mode='predict', max_new_tokens=max_new_tokens)
            results += map(answer_as_dict, (sample.question for sample in batch), predictions)
        return results

    @torch.no_grad()
    def embed(
        self,
        images: Any,
        questions: str | Sequence[str],
        history: Sequence | None = None,
        fields: Mapping[str, Any] | None = None,
        cameras: Sequence[str] = (),
        times: Sequence[float] = (),
    ) -> list[dict[str, Any]]:
        """Computes the LLM's prefill inputs, so that you can run an export's `llm/` yourself.

        Args:
            images: One clip, as for `__call__`.
            questions: A question, or a list of questions.
            history: Earlier turns of the conversation, as for `__call__`.
            fields: The values of a table's extra columns, for hints that read them.
            cameras: The camera of each image, or one camera for a video.
            times: The time of each image in seconds.

        Returns:
            One dict of keyword arguments for each question, as a batch of one. It has
                `inputs_embeds` of shape `(1, T, D)`, `attention_mask` and `position_ids`. For a
                model with a `base`, the arguments are for the export's `base/`, and include
                `input_ids` and `mm_encoder_outputs`.

        Examples:
            >>> from hopmm import HoPInferencer
            >>> (inputs,) = HoPInferencer('work_dirs/hop').embed('frame.png', 'Is it safe to go?')
            >>> sorted(inputs)
            ['attention_mask', 'inputs_embeds', 'position_ids']
        """
        samples = build_samples(
            images, questions, self.model.video, history, fields, cameras, times
        )
        return [self.model(batch, mode='embed') for batch in self._batches(samples, 1)]

    @torch.no_grad()
    def messages(
        self,
        images: Any,
        question: str,
        history: Sequence | None = None,
        fields: Mapping[str, Any] | None = None,
        cameras: Sequence[str] = (),
        times: Sequence[float] = (),
        choices: Sequence[str] | None = None,
    ) -> Messages:
        """Builds the chat messages for an export made with `--format transformers`.

        Like that export, this needs a model without a fusion.

        Args:
            images: One clip, as for `__call__`.
            question: The question.
            history: Earlier turns of the conversation, as for `__call__`.
            fields: The values of a table's extra columns, for hints that read them.
            cameras: The camera of each image, or one camera for a video.
            times: The time of each image in seconds.
            choices: The possible answers, to list in the question as training did.

        Returns:
            Messages for the processor's `apply_chat_template`. They hold the frames as PIL images
                or as a video, with their labels and the text of any hints in words. Pass their
                `processor_kwargs` too, which has a video's times and a clip's resolution.

        Examples:
            ```python
            from hopmm import HoPInferencer

            messages = HoPInferencer('smolvlm-256m_camvid').messages('frame.png', 'Is it safe?')
            ```
        """
        check_plain(self._local_model())
        (sample,) = build_samples(
            images, [question], self.model.video, history, fields, cameras, times, choices
        )
        return chat_messages(self.model, sample)

    def explain(
        self,
        images: Any,
        question: str,
        max_new_tokens: int | None = None,
        history: Sequence | None = None,
        fields: Mapping[str, Any] | None = None,
        cameras: Sequence[str] = (),
        times: Sequence[float] = (),
        choices: Sequence[str] | None = None,
    ) -> Explanation:
        """Answers a question, and records the hints' outputs and the model's attention.

        A model with hints answers twice, with them and without.

        Args:
            images: One clip, as for `__call__`. It must have at least one frame.
            question: The question.
            max_new_tokens: The maximum length of the answer, in tokens. Defaults to the config's
                `model.max_new_tokens`.
            history: Earlier turns of the conversation, as for `__call__`.
            fields: The values of a table's extra columns, for hints that read them.
            cameras: The camera of each image, or one camera for a video.
            times: The time of each image in seconds.
            choices: The possible answers, of which the most likely is returned.

        Returns:
            The answers and each frame's maps, which `hopmm.visualization.panels.draw_explanation`
                draws.

        Examples:
            >>> from hopmm import HoPInferencer
            >>> explanation = HoPInferencer('work_dirs/hop').explain('frame.png', 'Is it safe?')
            >>> list(explanation.answers), len(explanation.frames)
            (['with hints', 'without hints'], 1)
        """
        max_new_tokens = self._length_limit(max_new_tokens)
        (sample,) = build_samples(
            images, [question], self.model.video, history, fields, cameras, times, choices
        )
        return explain(self._local_model(), sample, max_new_tokens)

    def _batches(self, samples: Sequence[Sample], size: int) -> list[Sequence[Sample]]:
        batches = [samples[start : start + size] for start in range(0, len(samples), size)]
        if (preparer := self.model.preparer()) is None:
            return batches
        with ThreadPoolExecutor(thread_name_prefix='frames') as threads:
            return list(map(preparer(samples, map=threads.map).select, batches))

    def _local_model(self) -> Any:
        if isinstance(self.model, ServedModel):
            raise UserError('a model at an endpoint can only answer questions')
        return self.model

    def _length_limit(self, max_new_tokens: int | None) -> int:
        limit = self.model.max_new_tokens if max_new_tokens is None else max_new_tokens
        require_positive_int('max_new_tokens', limit)
        return limit


def answer_as_dict(question: str, prediction: Prediction) -> dict[str, Any]:
    answer: dict[str, Any] = dict(question=question, answer=prediction.answer)
    answer.update(finish_reason=prediction.finish_reason, log_prob=prediction.log_prob)
    if prediction.probabilities:
        answer['probabilities'] = dict(prediction.probabilities)
    return answer
