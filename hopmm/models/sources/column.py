from collections.abc import Mapping
from typing import Any

from hopmm.errors import UserError
from hopmm.findings import Finding
from hopmm.findings.reading import read_cell
from hopmm.models.sources.base import FindingSource
from hopmm.registry import SOURCES
from hopmm.structures import Clip, Context, Features


@SOURCES.register_module()
class ColumnFindings(FindingSource):
    """Findings that you computed yourself, from a column of the table or a field of the call.

    A cell holds a list of findings, or the path of COCO JSON, YOLO text files, label maps or their
    folder. `docs/hints.md` describes the formats.

    Args:
        column: The column's name. Only `findings` and `findings_NAME` may hold paths.
        **options: The arguments of `FindingSource`, which filter and rename the findings.
    """

    reads = ('frames', 'clips', 'fields')

    def __init__(self, column: str = 'findings', **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(column, str) or not column.strip():
            raise UserError(f"column must be a column's name, not {column!r}")
        self.column, self.reads_columns = column, (column,)

    @property
    def example_fields(self) -> dict[str, Any]:
        return {self.column: []}

    def find(self, features: Features, context: Context) -> list[list[Finding]]:
        return [
            findings
            for clip, fields in zip(context.clips, context.fields, strict=True)
            if clip.position == 0
            for findings in self._read(fields, clip)
        ]

    def _read(self, fields: Mapping[str, Any], clip: Clip) -> list[list[Finding]]:
        if self.column not in fields:
            raise UserError(
                f'{clip.origin}: this model needs "{self.column}", as a column of the table or '
                'a field of the call; for no findings, give []'
            )
        try:
            return read_cell(fields[self.column], clip.frames, self.given_classes)
        except UserError as error:
            raise UserError(f'{clip.origin}: "{self.column}": {error}') from error
