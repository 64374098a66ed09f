"""Opens an export: hopmm.json, model.safetensors, llm/ or base/, and parts/."""

import json
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from hopmm.errors import UserError, first_line
from hopmm.utils.compat.transformers_versions import check_export

FORMAT_VERSION = 3
MANIFEST = 'hopmm.json'
INSIDE = './'
"""The prefix of a path that is relative to the export's folder."""

_CODE = ('.py', '.pyc', '.pyw', '.so', '.pyd')
_REGISTERED_NAME = re.compile(r'((hopmm|mmdet|mmseg|mmpretrain)\.)?\w+')
_NAMES_A_SOURCE = ('pretrained', 'architecture', 'tokenizer', 'checkpoint')


def is_export(path: str | PathLike) -> bool:
    return Path(path, MANIFEST).is_file()


def read_manifest(folder: Path) -> dict[str, Any]:
    """Reads hopmm.json into the form of a checkpoint's meta.json."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (version := manifest['format_version']) not in (1, 2, FORMAT_VERSION):
            raise UserError(
                f'{folder} has export format {version}, and this hopmm reads {FORMAT_VERSION}; '
                'upgrade hopmm'
            )
        if code := next((path for path in folder.rglob('*') if path.suffix in _CODE), None):
            raise UserError(f'{code}: an export runs no code of its own; move that file out')
        check_export(folder, manifest)
        for head in folder.glob('parts/*/meta.json'):
            _resolve_paths(json.loads(head.read_bytes()), folder, head.parent.name)
        config = {'model': _resolve_paths(manifest['model'], folder, 'model')}
        return {
            'format_version': version,
            'plugins': dict(manifest['plugins']),
            'config': {**config, 'precision': manifest['precision']},
            'frozen': dict(manifest['frozen']),
            'transformers': manifest.get('transformers'),
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f'{folder / MANIFEST} is damaged: {first_line(error)}') from error


def _resolve_paths(node: Any, folder: Path, where: str) -> Any:
    """Makes a config's paths absolute. Refuses values that point outside `folder` or name code."""
    if isinstance(node, Mapping):
        return {key: _resolve_paths(value, folder, f'{where}.{key}') for key, value in node.items()}
    if isinstance(node, list):
        return [_resolve_paths(value, folder, where) for value in node]
    if not isinstance(node, str):
        return node
    key = where.rpartition('.')[2]
    if node.startswith(INSIDE) and '..' not in Path(node).parts and key != 'architecture':
        if not (folder / node).is_dir():
            raise UserError(f'{folder} lacks {node}; copy the whole export')
        return str(folder.absolute() / node)
    names_code = key in ('type', '_scope_', 'attention') or 'attn_implementation' in key
    names_source = key in _NAMES_A_SOURCE or where == 'model.base'
    if names_source or (names_code and not _REGISTERED_NAME.fullmatch(node)):
        raise UserError(f'{folder}: {where} is {node!r}, which is outside the export')
    return node
