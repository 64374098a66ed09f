"""Reads a Hugging Face model, by hub name or from a local folder."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import EntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from hopmm.compat.transformers_logs import quiet_transformers
from hopmm.errors import UserError, first_line

SMOLVLM = 'HuggingFaceTB/SmolVLM-256M-Instruct'
LLAVA = 'llava-hf/llava-1.5-7b-hf'

Layout = Mapping[str, str]
"""Where a part's tensors lie in a checkpoint: each prefix there, and the part's own for it."""


class DownloadError(UserError):
    """A model that is neither a local folder nor to be had from the hub."""


def read_config(source: str) -> Any:
    with _reading(source), quiet_transformers():
        return AutoConfig.from_pretrained(source, trust_remote_code=False)


def read_tokenizer(source: str) -> Any:
    with _reading(source), quiet_transformers():
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def read_architecture(
    source: str | None,
    architecture: Mapping | None,
    section: str | None = None,
    families: tuple[str, ...] = ('',),
) -> dict:
    """`architecture` if it is given, else `source`'s config, or that config's `section`.

    The `model_type` that is read must start with one of `families`.
    """
    if architecture is not None:
        return json.loads(json.dumps(architecture))  # a copy that transformers may change
    if source is None:
        raise UserError('give `pretrained`, or `architecture` for random weights')
    config = read_config(source)
    config = getattr(config, section, config) if section else config
    if not config.model_type.startswith(families):
        raise UserError(
            f'{source} holds a {config.model_type} model, not {families[0]}; set `pretrained` too '
            '(to swap a type, add _delete_=True)'
        )
    return config.to_dict()


def read_tensors(source: str, layouts: Sequence[Layout]) -> dict[str, Tensor]:
    """A part's tensors under its own names, by the first layout whose first prefix occurs.

    Shards that hold none of them are not downloaded.
    """
    with _reading(source):
        files = _list_tensors(source)
        present = (x for x in layouts if any(key.startswith(next(iter(x))) for key in files))
        layout = next(present, None)
        if layout is None:
            prefixes = ' or '.join(f'{next(iter(layout))}*' for layout in layouts)
            raise UserError(f'{source} holds no such part: it has no tensor named {prefixes}')
        names = {
            key: own + key.removeprefix(prefix)
            for prefix, own in layout.items()
            for key in files
            if key.startswith(prefix)
        }
        tensors = {}
        for filename in sorted({files[key] for key in names}):
            shard = _load(_fetch(source, filename))
            tensors.update({names[key]: shard[key] for key in shard if key in names})
        return tensors


def _list_tensors(source: str) -> dict[str, str]:
    """The file that holds each tensor."""
    for weights in ('model.safetensors', 'pytorch_model.bin'):
        for filename in (weights, f'{weights}.index.json'):
            try:
                path = _fetch(source, filename)
            except (EntryNotFoundError, FileNotFoundError):
                continue
            if filename == weights:
                return dict.fromkeys(_load(path), filename)
            return json.loads(path.read_bytes())['weight_map']
    raise FileNotFoundError('found neither model.safetensors nor pytorch_model.bin')


def _fetch(source: str, filename: str) -> Path:
    if Path(source).is_dir():
        if not Path(source, filename).is_file():
            raise FileNotFoundError(f'it has no {filename}')
        return Path(source, filename)
    return Path(hf_hub_download(source, filename))


def _load(path: Path) -> dict[str, Tensor]:
    if path.suffix == '.safetensors':
        return load_file(path)
    return torch.load(path, map_location='cpu', weights_only=True, mmap=True)


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's HTTP client, and so its errors, vary by version
        if Path(source).is_dir() or type(error) in (ValueError, KeyError, ImportError):
            raise UserError(f'cannot read the model in {source}: {first_line(error)}') from error
        raise DownloadError(
            f'cannot download {source}: check the name and the network, or give a local folder '
            f'as `pretrained` ({first_line(error)})'
        ) from error
