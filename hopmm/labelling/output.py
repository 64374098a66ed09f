"""The output file, which is replaced only while it is as hopmm wrote it."""

import hashlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hopmm.engine.answer_file import how_to_go_on
from hopmm.errors import UserError
from hopmm.labelling.journal import Journal, journal_path
from hopmm.readers.rows.writing import Table, writer_for
from hopmm.utils.files import atomic_path

_DIGESTS, _SETTINGS, _CHECKPOINT = 'digests of the output', 'settings', 'checkpoint'


def refuse_if_edited(out: Path, journal: Journal) -> None:
    digests = journal.note(_DIGESTS)
    if not out.exists() or _digest_of(out) in (digests or ()):
        return
    if not digests:
        raise UserError(f'{out} exists, and this job has not written it; name another file')
    raise UserError(
        f'{out} has been edited, and a rerun would replace it; rename that file and run the same '
        'command again, which repeats no work'
    )


def adopt_settings(
    out: Path, journal: Journal, settings: Mapping[str, Any], checkpoint: str
) -> None:
    """Records the settings. One output holds the answers of only one model, window and stride."""
    earlier = journal.note(_SETTINGS) or settings
    if changed := [name for name in settings if earlier[name] != settings[name]]:
        was_removed = journal.note(_DIGESTS) and not out.exists()
        if not journal.is_empty and not was_removed:
            name = changed[0]
            way_on = how_to_go_on(journal.note(_CHECKPOINT), checkpoint) if name == 'model' else ''
            raise UserError(
                f'{out} was begun with another {name} ({earlier[name]}, not {settings[name]}); '
                f'{way_on}name another file, or delete {out if out.exists() else journal_path(out)}'
            )
        journal.clear()
    journal.list_as_written(out.exists())
    if not out.exists():
        journal.set_note(_DIGESTS, [])
    journal.set_note(_SETTINGS, settings)
    journal.set_note(_CHECKPOINT, checkpoint)


def write_output(out: Path, table: Table, journal: Journal) -> None:
    with atomic_path(out) as draft:
        writer_for(out)(draft, table)
        refuse_if_edited(out, journal)
        # Both digests are saved, since the process may be killed before or after the rename.
        journal.set_note(_DIGESTS, [_digest_of(path) for path in (draft, out) if path.exists()])
        journal.mark_written()
        journal.commit()


def _digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open('rb') as file:
        for block in iter(partial(file.read, 2**20), b''):
            digest.update(block)
    return digest.hexdigest()
