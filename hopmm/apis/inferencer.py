import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from hopmm.analysis.explanation import Explanation, explain
from hopmm.config.loading import load_config
from hopmm.config.plugins import import_plugins, require_plugins
from hopmm.errors import UserError, require_positive_int
from hopmm.findings.cells import locate_files
from hopmm.media import Footage, VideoSampling
from hopmm.media.footage import is_video
from hopmm.media.loading import read_clip
from hopmm.models.checkpoints.folder import LAST_CHECKPOINT, Checkpoint
from hopmm.models.plain import chat_messages, check_plain
from hopmm.models.remote import EngineClient
from hopmm.readers.choices import as_choices
from hopmm.readers.values import as_cameras, as_history, as_text, as_times
from hopmm.runtime import build_model
from hopmm.runtime.building import check_device
from hopmm.structures import Prediction, Sample

_OWN_FOLDERS = ('work_dirs', 'configs')  # a mistyped path in one is not to be sent to the hub


class Answer(dict[str, Any]):
    """A result. It also equals a dict that leaves out its details, such as an expected one."""

    @classmethod
    def of(cls, question: str, prediction: Prediction) -> 'Answer':
        answer = cls(question=question, answer=prediction.answer)
        answer.update(finish_reason=prediction.finish_reason, log_prob=prediction.log_prob)
        if prediction.probabilities:
            answer['probabilities'] = dict(prediction.probabilities)
        return answer

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, dict):
            return False
        ignored = {'finish_reason', 'log_prob', 'probabilities'} - other.keys()
        if isinstance(other, Answer):
            ignored.add('log_prob')  # its last digits depend on the batch
        keys = (self.keys() | other.keys()) - ignored
        return all(key in self and key in other and self[key] == other[key] for key in keys)

    def __ne__(self, other: object) -> bool:
        return not self == other


class HoPInferencer:
    """Answers questions about a clip. A frame's frozen features are kept between calls.

    Args:
        model: A name from `list_models()`, a config or its path, a checkpoint or work folder, an
            export, or the hub name or folder of any VLM of transformers.
        weights: A checkpoint for a config. With none, the pretrained weights answer.
        device: By default a GPU, if there is one.
        batch_size: How many questions run at once.
        compile: Whether to compile the towers and the decoding step. By default as the config says.
        processor: For a base, options of its image processor, in place of `model.processor`.
        engine_url: The address of a vLLM that serves this export's LLM, which is then not loaded.
        engine_timeout: The seconds to wait for each of its tokens. By default 60.

    Example:
        >>> ask = HoPInferencer('work_dirs/hop_smolvlm-256m_camvid')
        >>> ask('frame.jpg', 'Is there a cyclist on the left?')
        [{'question': 'Is there a cyclist on the left?', 'answer': 'No.', ...}]
        >>> ask('frame.jpg', 'Is it raining?', choices=['Yes.', 'No.'])[0]['probabilities']
        {'Yes.': 0.08, 'No.': 0.92}
    """

    def __init__(
        self,
        model: str | os.PathLike | Config,
        weights: str | os.PathLike | None = None,
        device: str | torch.device | None = None,
        batch_size: int = 8,
        compile: bool | Mapping | None = None,
        processor: Mapping | None = None,
        engine_url: str | None = None,
        engine_timeout: float | None = None,
    ) -> None:
        require_positive_int('batch_size', batch_size)
        engine = EngineClient.at(engine_url, engine_timeout)
        self.model, _ = load_model(model, weights, device, None, compile, processor, engine)
        self.batch_size = batch_size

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
    ) -> list[Answer]:
        """Answers each question on its own.

        Args:
            images: One clip: a path, a PIL image or a uint8 RGB array, or a list of those; a
                video's path; or `Footage`, for a part of a video or to name times and cameras.
                None asks without frames.
            max_new_tokens: By default the config's `model.max_new_tokens`.
            history: Earlier turns, as (question, answer) pairs or as this call's results.
            fields: What a table's other columns would hold, for hints that read them. Paths of
                findings start at the current folder.
            cameras, times: Each image's camera and its time in seconds, for a model with a
                `frame_label` and for hints that read them. A video takes one camera.
            choices: The possible answers, of which the likeliest is given. One list serves all the
                questions; or give a list for each, with None for a free one.

        Returns:
            A dict for each question: `question`, `answer`, its natural `log_prob` with its end
            token, and `finish_reason`, which is `stop`, or `length` if the answer was cut at
            `max_new_tokens`. With choices it has their `probabilities`, which sum to 1.
        """
        max_new_tokens = self._length_limit(max_new_tokens)
        samples = build_samples(
            images, questions, self.model.video, history, fields, cameras, times, choices
        )
        results: list[Answer] = []
        for batch in self._batches(samples, self.batch_size):
            predictions = self.model(batch, mode='predict', max_new_tokens=max_new_tokens)
            results += map(Answer.of, (sample.question for sample in batch), predictions)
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
        """For each question, the arguments of the first pass of an export's `llm/`.

        They are `inputs_embeds`, `attention_mask` and `position_ids`, each a batch of one; and for
        Qwen3-VL the side features, `visual_pos_masks` and `deepstack_visual_embeds`. With a `base`
        they are for the export's `base/`, with `input_ids` and `mm_encoder_outputs`.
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
    ) -> list[dict[str, Any]]:
        """The chat messages for this model's plain export, as `apply_chat_template` takes them.

        They hold the frames as PIL images, each with its label and with what the hints say of it.
        """
        check_plain(self.model)
        (sample,) = build_samples(
            images, [question], self.model.video, history, fields, cameras, times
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
        """The answer, and what `hopmm.visualization.panels.draw_explanation` draws."""
        max_new_tokens = self._length_limit(max_new_tokens)
        (sample,) = build_samples(
            images, [question], self.model.video, history, fields, cameras, times, choices
        )
        return explain(self.model, sample, max_new_tokens)

    def _batches(self, samples: Sequence[Sample], size: int) -> list[Sequence[Sample]]:
        batches = [samples[start : start + size] for start in range(0, len(samples), size)]
        if not hasattr(self.model, 'preparer'):
            return batches
        with ThreadPoolExecutor(thread_name_prefix='frames') as threads:
            return list(map(self.model.preparer()(samples, map=threads.map).select, batches))

    def _length_limit(self, max_new_tokens: int | None) -> int:
        limit = self.model.max_new_tokens if max_new_tokens is None else max_new_tokens
        require_positive_int('max_new_tokens', limit)
        return limit


def load_model(
    model: str | os.PathLike | Config,
    weights: str | os.PathLike | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    compile: bool | Mapping | None = None,
    processor: Mapping | None = None,
    engine: EngineClient | None = None,
) -> tuple[Any, Mapping]:
    """A model that is ready to answer, and its config. See `HoPInferencer`."""
    check_device(device)
    cfg: Any
    if isinstance(model, Config):
        cfg = model
    elif names_a_base(model):
        cfg = {'model': {'type': 'HoP', 'base': os.fspath(model)}}
    elif Path(model).is_dir() or Path(model).name == LAST_CHECKPOINT:
        meta = Checkpoint.open(model).meta
        require_plugins(meta.get('plugins', {}), model)
        cfg = {**meta['config'], 'load_from': model}
    else:
        cfg = load_config(model)
    if processor:
        cfg = {**cfg, 'model': {**cfg['model'], 'processor': processor}}
    weights = weights or cfg.get('load_from')
    checkpoint = Checkpoint.open(weights) if weights else None
    import_plugins(cfg.get('custom_imports'))
    built = build_model(
        cfg['model'],
        device,
        precision or cfg.get('precision', 'auto'),
        cfg.get('feature_cache'),
        for_training=False,
        for_checkpoint=checkpoint is not None,
        compile=cfg.get('compile') if compile is None else compile,
        engine=engine,
    )
    if not hasattr(built, 'llm'):
        raise UserError(f'{type(built).__name__} answers no questions; name the model that uses it')
    if checkpoint is not None:
        checkpoint.load_into(built, cfg['model'])
    return built.eval(), cfg


def names_a_base(model: str | os.PathLike) -> bool:
    """Whether it is a folder that transformers has saved, or has the form of a hub name."""
    path = Path(model)
    if path.exists():
        return (path / 'config.json').is_file()
    is_hub_name = re.fullmatch(r'\w[\w.-]*/[\w.-]+', os.fspath(model)) and path.suffix != '.py'
    return bool(is_hub_name) and path.parts[0] not in _OWN_FOLDERS and not path.parent.is_dir()


def build_samples(
    images: Any,
    questions: str | Sequence[str],
    video: VideoSampling,
    history: Sequence | None = None,
    fields: Mapping[str, Any] | None = None,
    cameras: Sequence[str] = (),
    times: Sequence[float] = (),
    choices: Sequence | None = None,
) -> list[Sample]:
    """Checks a call's arguments, and makes one sample of each question."""
    frames = read_clip(images, video, as_times(times), as_cameras(cameras))
    turns, fields = as_history(history), with_files(fields or {}, images)
    asked = questions if isinstance(questions, list | tuple) else [questions]
    choices = _choices_by_question(choices, len(asked))
    return [
        Sample(
            as_text(question, 'question'),
            frames,
            history=turns,
            fields=fields,
            origin=f'question {number}',
            choices=choices[number - 1],
        )
        for number, question in enumerate(asked, start=1)
    ]


def _choices_by_question(choices: Any, count: int) -> list[tuple[str, ...]]:
    if not isinstance(choices, list | tuple) or not any(
        each is None or isinstance(each, list | tuple) for each in choices
    ):
        return [as_choices(choices)] * count
    if len(choices) != count:
        raise UserError(f'{len(choices)} lists of "choices" for {count} question(s)')
    return list(map(as_choices, choices))


def with_files(fields: Mapping[str, Any], images: Any) -> dict[str, Any]:
    """A folder or a COCO file of findings is searched by the images' paths, if they have any."""
    given = images.images if isinstance(images, Footage) else images
    given = given if isinstance(given, list | tuple) else [given]
    paths = [os.fspath(each) for each in given if isinstance(each, str | os.PathLike)]
    return locate_files(fields, '', [path for path in paths if not is_video(path)])
