"""Tells which Hub model a local folder holds, from what huggingface_hub recorded about it.

`_name_or_path` in config.json is not used: a fine-tuned model may have its base model's name there.
"""

from pathlib import Path

from huggingface_hub import try_to_load_from_cache


def is_same_source(one: str, other: str) -> bool:
    """Whether two sources are the same path, the same Hub id, or a Hub id and its snapshot."""
    paths = [Path(source).resolve() for source in (one, other) if Path(source).exists()]
    if len(paths) != 1:
        return paths[0] == paths[1] if paths else one == other
    repo_id = other if Path(one).exists() else one
    # The Hub cache keeps each revision in models--ORG--NAME/snapshots/COMMIT.
    return paths[0].parts[-3:-1] == (f'models--{repo_id.replace("/", "--")}', 'snapshots')


def is_download_of(folder: str, repo_id: str) -> bool:
    """Whether `hf download --local-dir` wrote the weights in `folder` from `repo_id`.

    That command records each file's commit and time. The commit must be the one that the Hub cache
    has for `repo_id`, and no weights file may have changed since.
    """
    weights = [path for path in Path(folder).glob('*') if path.suffix in ('.safetensors', '.bin')]
    try:
        config = try_to_load_from_cache(repo_id, 'config.json')
        if not weights or not isinstance(config, str):
            return False
        for path in weights:
            record = Path(folder, '.cache/huggingface/download', f'{path.name}.metadata')
            commit, _etag, written = record.read_text(encoding='utf-8').split()
            if commit != Path(config).parent.name or path.stat().st_mtime > float(written) + 1:
                return False
    except (OSError, ValueError):  # there is no record, or `repo_id` is a path
        return False
    return True
