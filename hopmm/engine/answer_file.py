"""The predictions file of a test run, which is written batch by batch and can be resumed."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from mmengine.logging import print_log

from hopmm.errors import UserError, some_of
from hopmm.evaluation.predictions import FORMAT_VERSION, check_version, place_of
from hopmm.media.archives import file_version
from hopmm.models.checkpoints.folder import BEST, LAST_CHECKPOINT
from hopmm.readers import Record
from hopmm.readers.digests import (
    changed_since,
    choices_as_asked,
    files_digest,
    first_row_digest,
    row_digest,
)
from hopmm.structures import Prediction
from hopmm.utils.files import write_text


class AnswerFile:
    """Writes and resumes a predictions file.

    Each row has the fingerprints `model`, `input` and `files`, so that a stale answer is never
    reused. The file is JSON Lines while answers are added. A `.json` file becomes one JSON list at
    the end. `list_choices` says whether the prompt lists the choices, `clip_settings` is the
    model's method of that name, and `checkpoint` is the folder that the weights came from.
    """

    def __init__(
        self,
        path: Path,
        records: Sequence[Record],
        model: str,
        log_prob: bool,
        choices: Sequence[Sequence[str]] = (),
        list_choices: bool = True,
        checkpoint: str | Path | None = None,
        clip_settings: Callable[[bool], list] | None = None,
    ) -> None:
        self.path, self.records, self.model, self.log_prob = path, records, model, log_prob
        self.choices = choices or [()] * len(records)
        self.list_choices, self.checkpoint = list_choices, str(checkpoint or '')
        self.clip_settings = clip_settings or (lambda has_cameras: [])
        self.is_former_name: Callable[[str], bool] = lambda name: False
        """Whether an earlier release gave this model that fingerprint."""
        self._files: list[str] = []
        self._indices: dict[str, int] = {}
        for index, record in enumerate(records):
            if (first := self._indices.setdefault(record.id, index)) != index:
                raise UserError(
                    f'{record.origin}: the id {record.id!r} is also at {records[first].origin}; '
                    "set the data set's name_tables=True, or test each file on its own"
                )

    def resume(self, conversations: Sequence[Sequence[int]]) -> dict[int, Prediction]:
        """Returns the saved answers that are still valid, by record index, and drops the rest."""
        rows = self._read_rows() if self.path.exists() else []
        if unknown := {row['id'] for row in rows} - self._indices.keys():
            raise self._refusal(f'answers to other questions ({some_of(unknown)})')
        # Taken before any answer, so that a file that changes during the run shows in the next.
        version_of = cache(file_version)
        self._files = [files_digest(record, version_of) for record in self.records]
        current = {}
        for row in rows:
            index = self._indices[row['id']]
            if self._holds(row, index) and ('log_prob' in row or not self.log_prob):
                current[index] = Prediction(
                    row['answer'],
                    row.get('log_prob'),
                    row.get('finish_reason'),
                    row.get('probabilities'),
                )
        self.log_prob |= any('log_prob' in row for row in rows)  # a rerun must not strip them
        if len(current) < len(rows):
            backup = self.path.with_name(f'{self.path.name}.old')
            write_text(backup, ''.join(json.dumps(row) + '\n' for row in rows))
            print_log(
                f'{len(rows) - len(current)} saved answers are made again, since their rows, files '
                f'or prompts have changed or they lack log_prob; the earlier file is {backup}',
                'current',
            )
        # A turn depends on those before it, so a conversation is kept whole or not at all.
        kept = {i: current[i] for c in conversations if current.keys() >= set(c) for i in c}
        if len(kept) == len(self.records):
            self.finish(kept)
        else:
            self.rewrite(kept)
        return kept

    def append(self, answers: Mapping[int, Prediction]) -> None:
        try:
            with self.path.open('a', encoding='utf-8') as file:
                file.write(self._lines(answers))
        except OSError as error:
            raise UserError(f'cannot write {self.path}: {error.strerror}') from error

    def rewrite(self, answers: Mapping[int, Prediction]) -> None:
        """Replaces the file's content with these answers, in the table's order."""
        write_text(self.path, self._lines(answers))

    def finish(self, answers: Mapping[int, Prediction]) -> None:
        """Writes all the answers, as a JSON list for a `.json` file and else as JSON Lines."""
        if self.path.suffix.lower() == '.json':
            # In ASCII, since others' scorers call `json.load(open(path))` in any locale.
            rows = self._encode(answers, ensure_ascii=True)
            write_text(self.path, '[\n' + ',\n'.join(rows) + '\n]\n')
        else:
            self.rewrite(answers)

    def _holds(self, row: Mapping[str, Any], index: int) -> bool:
        """Whether a saved answer is about the record as it is today."""
        record, asked = self.records[index], self._as_asked(index)
        if 'files' in row:
            is_same = row.get('input') == row_digest(record, *asked)
            return is_same and row['files'] == self._files[index]
        is_same = row.get('input') == first_row_digest(record, *asked)
        return is_same and not changed_since(record, self.path.stat().st_mtime_ns)

    def _as_asked(self, index: int) -> list:
        clip = self.clip_settings(bool(self.records[index].footage.cameras))
        return [*choices_as_asked(self.choices[index], self.list_choices), *clip]

    def _lines(self, answers: Mapping[int, Prediction]) -> str:
        return ''.join(f'{row}\n' for row in self._encode(answers))

    def _encode(
        self, answers: Mapping[int, Prediction], ensure_ascii: bool = False
    ) -> Iterator[str]:
        for index in sorted(answers):
            record, prediction = self.records[index], answers[index]
            row: dict[str, Any] = dict(
                id=record.id, question=record.question, answer=prediction.answer
            )
            row.update(place_of(record))
            if prediction.finish_reason is not None:
                row['finish_reason'] = prediction.finish_reason
            if self.log_prob and prediction.log_prob is not None:
                row['log_prob'] = prediction.log_prob
            if prediction.probabilities:
                row['probabilities'] = prediction.probabilities
            row.update(format_version=FORMAT_VERSION, model=self.model)
            if self.checkpoint:
                row['checkpoint'] = self.checkpoint
            row['input'] = row_digest(record, *self._as_asked(index))
            row['files'] = self._files[index]
            yield json.dumps(row, ensure_ascii=ensure_ascii)

    def _read_rows(self) -> list[dict[str, Any]]:
        try:
            rows = _decode(self.path.read_bytes())
            for row in rows:
                if row['model'] != self.model and not self.is_former_name(row['model']):
                    way_on = how_to_go_on(row.get('checkpoint'), self.checkpoint)
                    raise self._refusal("another model's answers", way_on)
                check_version(row)
                if not isinstance(row['id'], str) or not isinstance(row['answer'], str):
                    raise TypeError
        except (ValueError, KeyError, TypeError) as error:
            raise self._refusal('something other than the answers of a test run') from error
        return rows

    def _refusal(self, content: str, way_on: str = '') -> UserError:
        return UserError(f'{self.path} holds {content}; {way_on}delete it, or name another file')


def how_to_go_on(earlier: str | None, checkpoint: str) -> str:
    """Names the checkpoint that began a file, as the first of a refusal's remedies.

    A file that names none is from when a work folder meant its last checkpoint, and not its best.
    """
    last = Path(checkpoint).parent / LAST_CHECKPOINT
    if earlier is None and Path(checkpoint).name == BEST and last.exists():
        return f'if the last checkpoint began it, go on with {last} in place of {last.parent}; or '
    return f'go on with the checkpoint {earlier}; or ' if earlier and earlier != checkpoint else ''


def _decode(content: bytes) -> list[Any]:
    if content.lstrip().startswith(b'['):
        return json.loads(content)
    *lines, unended = content.split(b'\n')
    # A killed run may leave a partial last row, which is dropped. A lone line that is not such a
    # row is parsed, so that an unrelated file is refused instead of overwritten.
    if unended and not lines and not _is_torn(unended):
        lines = [unended]
    return [json.loads(line) for line in lines if line.strip()]


def _is_torn(line: bytes) -> bool:
    return b'{"id": '.startswith(line[:7]) and not line.rstrip().endswith(b'}')
