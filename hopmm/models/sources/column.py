import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from torch import nn

from hopmm.errors import HopmmWarning, UserError, naming
from hopmm.media import Footage, VideoSampling
from hopmm.media.decoding import read_footage
from hopmm.models.sources.base import FindingSource
from hopmm.readers import Record
from hopmm.readers.findings.cells import ClassNames, file_cells_in
from hopmm.readers.findings.coverage import NO_MATCH, Coverage, MismatchError
from hopmm.readers.findings.finding import Found
from hopmm.readers.findings.reading import read_cell
from hopmm.registry import SOURCES
from hopmm.structures import Clip, Context, Features
from hopmm.structures.context import select_columns

_CLIPS_TO_TRY = 20


@SOURCES.register_module()
class ColumnFindings(FindingSource):
    """Findings that you computed yourself, from a column of the table or a field of the call.

    A cell holds a list of findings, or the path of annotations such as COCO JSON, YOLO text files
    or label maps. `docs/hints.md` describes the formats.

    Args:
        column: The column's name. Only `findings` and `findings_NAME` may hold paths.
        **options: The arguments of `FindingSource`, which filter and rename the findings.
    """

    reads = ('frames', 'clips', 'fields')
    gap: Found = None
    """What a frame that a list or a YOLO folder passes over has. The wording decides it."""

    def __init__(self, column: str = 'findings', **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(column, str) or not column.strip():
            raise UserError(f"column must be a column's name, not {column!r}")
        self.column, self.reads_columns = column, (column,)
        self.class_names = ClassNames(dict(enumerate(self.given_classes or ())), self.names)

    @property
    def example_fields(self) -> dict[str, Any]:
        return {self.column: []}

    def find(self, features: Features, context: Context) -> list[Found]:
        found = []
        for rows in context.rows_by_clip():
            of_clip = self._read(context.fields[rows[0]], context.clips[rows[0]])
            found += [of_clip[context.clips[row].position] for row in rows]
        return found

    def check_table(
        self,
        records: Iterable[Record],
        sampling: VideoSampling | None = None,
        lengths: Mapping[str | None, float] | None = None,
    ) -> None:
        """Refuses a column that matches no frame, or that gives two images one file.

        With `sampling`, it also reads the first cells, to refuse a wrong format or classes with no
        names. Without, a bad cell is left to whoever reads its row. `lengths` is `Coverage`'s.
        """
        coverage, tried = Coverage(lengths), 0
        for record, cell in self._cells_in(records):
            is_settled = coverage.has_match and tried >= _CLIPS_TO_TRY
            if is_settled and not (record.footage.images and file_cells_in(cell)):
                continue  # only files and entries can be claimed twice
            try:
                if coverage.covers(cell, record.footage) is False or cell in ([], '[]'):
                    continue
                tried += 1
                if sampling and tried <= _CLIPS_TO_TRY:
                    self._try(cell, record.footage, sampling)
            except UserError as error:
                if sampling or isinstance(error, MismatchError):
                    raise UserError(f'{record.origin}: "{self.column}": {error}') from error
        if coverage.matches_nothing:
            raise UserError(f'{record.origin}: "{self.column}", in all rows, {NO_MATCH}')

    def _try(self, cell: Any, footage: Footage, sampling: VideoSampling) -> None:
        try:
            frames = read_footage(footage, sampling)
        except UserError:  # `max_bad_rows` decides about it
            return
        read_cell(cell, frames, self.class_names)

    def _cells_in(self, records: Iterable[Record]) -> Iterator[tuple[Record, Any]]:
        """Yields each clip's cell. A row may lack it, since the pipeline can add columns."""
        for footage, clip in groupby(records, lambda record: record.footage):
            record = next(clip)
            if footage.files and (own := select_columns(record.fields, self.reads_columns)):
                yield record, own[self.column]

    def _read(self, fields: Mapping[str, Any], clip: Clip) -> list[Found]:
        if self.column not in fields:
            raise UserError(
                f'{clip.origin}: this model needs "{self.column}", as a column of the table or '
                'a field of the call; for no findings, give []'
            )
        with naming(f'{clip.origin}: "{self.column}"'):
            found = read_cell(fields[self.column], clip.frames, self.class_names, self.gap)
        if all(own is None for own in found):
            text = f'"{self.column}" has no file or time for some clip, so it is not described'
            warnings.warn(text, HopmmWarning, stacklevel=1)
        return found


def column_sources(model: nn.Module) -> list[ColumnFindings]:
    return [module for module in model.modules() if isinstance(module, ColumnFindings)]
