"""Tells which Hub model a local folder holds, from what huggingface_hub recorded about it.

`_name_or_path` in config.json is not used: a fine-tuned model may have its base model's name there.
"""

from pathlib import Path


def is_same_source(one: str, other: str) -> bool:
    """Whether two sources are the same path, the same Hub id, or a Hub id and its snapshot."""
    paths = [Path(source).resolve() for source in (one, other) if Path(source).exists()]
    if len(paths) != 1:
        return paths[0] == paths[1] if paths else one == other
    repo_id = other if Path(one).exists() else one
    # The Hub cache keeps each revision in models--ORG--NAME/snapshots/COMMIT.
    return paths[0].parts[-3:-1] == (f'models--{repo_id.replace("/", "--")}', 'snapshots')
