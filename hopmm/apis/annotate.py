"""Annotates raw footage with a model's sources of findings, for `hopmm data generate --model`."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from hopmm.apis.model_loading import load_model
from hopmm.errors import UserError, some_of
from hopmm.labelling.inputs import files_under
from hopmm.media import Footage, VideoSampling
from hopmm.media.footage import is_image, is_video
from hopmm.media.frame import Frame
from hopmm.media.images import read_frame
from hopmm.media.video import open_video, read_clips
from hopmm.models import HoP, SceneWords
from hopmm.models.sources.column import column_sources
from hopmm.readers import Problem, Record
from hopmm.readers.findings.cells import FINDINGS, FileCell
from hopmm.readers.findings.data_sets import guess_drives
from hopmm.readers.findings.finding import Finding
from hopmm.readers.findings.geometry import box_of
from hopmm.readers.labels import LABELLED_BY, MODEL_LABELLED
from hopmm.structures import Sample
from hopmm.utils.files import atomic_path

_COCO = 'annotations.json'
_DOUBT = 0.3  # a detection above this share of its source's `min_score` may still be an object


def annotate(source: Path, model: str, folder: Path) -> list[Record]:
    """Writes a COCO file, and a frame for each second of each video, into a new folder.

    Returns:
        A record without a question for each frame.
    """
    if is_image(str(source)):
        raise UserError(f'{source} is one image, and balanced questions need several')
    if folder.exists():
        raise UserError(f'{folder} exists, and the annotations would go there; give another --out')
    files = _footage_in(source)
    built, _ = load_model(model)
    hints = [hint for hint in built.hints.values() if isinstance(hint, SceneWords)]
    if len(hints) != 1 or column_sources(built):
        raise UserError(
            f'{model} cannot annotate footage; it needs one SceneWords hint with detectors or '
            'segmenters, as hop-scene_custom has'
        )
    clips: list[Record] = []
    coco: dict[str, Any] = {'info': {'description': MODEL_LABELLED}, 'images': []}
    annotations, categories = [], dict[str, int]()
    with atomic_path(folder) as draft:
        draft.mkdir()
        for number, (path, drive, frame) in enumerate(_frames_of(files, source, draft)):
            name = os.path.relpath(path, source) if os.path.isabs(path) else path
            path, (height, width) = os.path.abspath(folder / path), frame.pixels.shape[:2]
            coco['images'].append(dict(id=number, file_name=name, width=width, height=height))
            for finding in _findings_in(frame, built, hints[0], path):
                category = categories.setdefault(finding.label, len(categories))
                ids = dict(image_id=number, category_id=category)
                annotations.append(ids | _as_coco(finding, width, height))
            cell = FileCell.of(str(folder / _COCO), '', [path])
            fields = {FINDINGS: cell, LABELLED_BY: MODEL_LABELLED}
            clips.append(Record('', path, Footage((path,)), '', [], drive=drive, fields=fields))
        coco['annotations'] = [{'id': n, **each} for n, each in enumerate(annotations)]
        coco['categories'] = [dict(id=number, name=name) for name, number in categories.items()]
        (draft / _COCO).write_text(json.dumps(coco), encoding='utf-8')
    return clips


def _footage_in(source: Path) -> list[str]:
    problems: list[Problem] = []
    files = sorted(files_under(str(source), problems)) if source.is_dir() else [str(source)]
    if problems or not source.exists():
        raise UserError(str(problems[0]) if problems else f'{source}: no such file or folder')
    if not (footage := [file for file in files if is_image(file) or is_video(file)]):
        raise UserError(f'with --model, {source} must be a video or a folder of videos and images')
    if others := {Path(file).suffix or file for file in set(files) - set(footage)}:
        print(f'{len(files) - len(footage)} other files are not read: {some_of(others)}')
    return footage


def _frames_of(
    files: Sequence[str], source: Path, folder: Path
) -> Iterator[tuple[str, str | None, Frame]]:
    """Yields each frame's path, which for a video's is relative to `folder`, and its drive."""
    images = list(filter(is_image, files))
    for path, drive in zip(
        tqdm(images, disable=None), guess_drives(images, source.resolve().name), strict=True
    ):
        yield os.path.abspath(path), drive, read_frame(path)
    for number, video in enumerate(filter(is_video, files)):
        (folder / (own := f'{number}_{Path(video).stem}')).mkdir()
        with open_video(Footage(video=video)) as player:
            seconds = range(max(math.floor(player.timeline.length), 1))
            clips = [Footage(video=video, start=second, end=second + 1) for second in seconds]
            read = read_clips(player, clips, VideoSampling(num_frames=1))
            for second, clip in enumerate(tqdm(read, video, len(clips), disable=None)):
                if not clip.frames or player.timeline.fault:
                    raise UserError(player.timeline.fault or f'it has no frame at {second} s')
                Image.fromarray(clip.frames[0].pixels).save(
                    folder / (path := f'{own}/{second:06}.jpg'), quality=95
                )
                yield path, video, read_frame(folder / path)


@torch.no_grad()
def _findings_in(frame: Frame, model: HoP, hint: Any, origin: str) -> list[Finding]:
    """Returns what the sources find, and as `uncertain` what they find with a lower threshold."""
    found: list[list[Finding]] = []

    def keep(_: Any, inputs: tuple) -> None:
        found.extend(hint.findings_by_frame(*inputs))
        scores = {source: source.min_score for source in hint.sources.values()}
        for source, score in scores.items():
            source.min_score = _DOUBT * score
        found.extend(hint.findings_by_frame(*inputs))
        for source, score in scores.items():
            source.min_score = score

    with hint.register_forward_pre_hook(keep):
        model.compute_tokens([Sample('', [frame], origin=origin)])
    sure, possible = found
    known = {(each.label, each.box) for each in sure}
    others = [each for each in possible if (each.label, each.box) not in known]
    return [*sure, *(replace(each, attributes=('uncertain',)) for each in others)]


def _as_coco(finding: Finding, width: int, height: int) -> dict[str, Any]:
    left, top, right, bottom = box_of(finding)
    box = left * width, top * height, (right - left) * width, (bottom - top) * height
    entry = dict(bbox=[round(x, 1) for x in box], attributes=finding.attributes, iscrowd=0)
    if finding.mask is None:
        return entry
    from pycocotools.mask import encode

    mask = Image.fromarray(finding.mask > 0.5).resize((width, height))
    rle = encode(np.asfortranarray(mask, np.uint8))
    rle['counts'] = rle['counts'].decode()
    return {**entry, 'segmentation': rle, 'is_region': finding.is_region}
