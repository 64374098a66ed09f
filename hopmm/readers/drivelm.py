"""DriveLM-nuScenes: scenes, their key frames of six cameras, and questions by stage."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.media.archives import file_exists
from hopmm.readers.record import Entries, Problem, Record, RowFile
from hopmm.readers.rows import Row
from hopmm.readers.values import as_list, as_text, spelt_list

EMPTY_QUESTION = 'empty_question'
"""The field that marks an empty question, so that it is still accepted in a converted table."""

CAMERAS = [f'CAM_{end}{side}' for end in ('FRONT', 'BACK') for side in ('', '_LEFT', '_RIGHT')]
STAGES = ('perception', 'prediction', 'planning', 'behavior')


class ScoreTag(IntEnum):
    """The numbers in a question's `tag` list: the parts of the score that it counts for."""

    ACCURACY = 0
    JUDGE = 1
    LANGUAGE = 2
    MATCH = 3


def read_drivelm(file: RowFile) -> Entries:
    def to_records(row: Row, position: int) -> Entries:
        for scene, content in row.cells.items():
            for frame, key_frame in _section(content, 'key_frames', f'scene {scene}').items():
                try:
                    yield from _read_key_frame(file, scene, frame, key_frame)
                except UserError as error:
                    yield Problem(f'{file.path}, frame {frame}', str(error))

    return file.convert(to_records)


def keep_empty_question(file: RowFile, record: Record) -> Record:
    """Keeps an empty question. The validation file has one, and a submission needs every id."""
    file.notes['empty questions, which keep their ids and get an empty answer'] += 1
    return record._replace(question='', fields={**record.fields, EMPTY_QUESTION: True})


def score_tags(record: Record) -> list[ScoreTag]:
    """Returns the score parts that a DriveLM question counts for, or [] without a valid `tag`."""
    cell = record.fields.get('tag', record.fields.get('source_tag'))  # as a converted table has it
    names = [str(number).removesuffix('.0') for number in spelt_list(cell) or as_list(cell)]
    is_valid = record.tag in STAGES and set(names) <= {str(tag.value) for tag in ScoreTag}
    return [ScoreTag(int(name)) for name in names] if is_valid else []


def is_opening_question(record: Record) -> bool:
    return record.id.endswith('_0')


def _read_key_frame(file: RowFile, scene: str, frame: str, key_frame: Any) -> Entries:
    paths = _section(key_frame, 'image_paths', 'it')
    files = [_find_image(file, as_text(paths.get(camera), camera)) for camera in CAMERAS]
    footage = Footage.of(files, cameras=CAMERAS)
    for number, (stage, pair) in enumerate(_pairs(_section(key_frame, 'QA', 'it'))):
        origin = f'{file.path}, frame {frame}, question {number + 1}'
        is_empty = isinstance(pair.get('Q'), str) and not pair['Q'].strip()
        try:
            record = Record(
                id=f'{scene}_{frame}_{number}',
                origin=origin,
                footage=footage,
                question='' if is_empty else as_text(pair.get('Q'), 'Q'),
                references=[as_text(answer, 'A') for answer in as_list(pair.get('A'))],
                clip=frame,
                drive=scene,
                tag=stage,
                fields={k: v for k, v in pair.items() if k not in ('Q', 'A') and v is not None},
            )
            yield keep_empty_question(file, record) if is_empty else record
        except UserError as error:
            yield Problem(origin, str(error))


def _find_image(file: RowFile, path: str) -> str:
    """Also looks in `val_data/CAMERA/`, where the validation images' archive unpacks to."""
    found = file.find(path)
    unpacked = file.resolve(f'val_data/{path.rpartition("samples/")[2]}')
    return unpacked if not file_exists(found) and file_exists(unpacked) else found


def _pairs(stages: Mapping[str, Any]) -> Iterator[tuple[str, Mapping]]:
    """Yields (stage, QA pair) in the challenge's order, even if the file's keys were sorted."""
    for stage in dict.fromkeys([*STAGES, *stages]):
        for pair in as_list(stages.get(stage)):
            yield stage, pair if isinstance(pair, Mapping) else {}


def _section(parent: Any, key: str, name: str) -> Mapping[str, Any]:
    if not isinstance(parent, Mapping) or not isinstance(parent.get(key), Mapping):
        raise UserError(f'{name} has no "{key}"')
    return parent[key]
