"""Finds a part's tensors in a checkpoint, and reads them a few at a time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.utils import EntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor

from hopmm.errors import UserError, some_of
from hopmm.utils.compat.mmengine_pickles import load_pickled_tensors

Prefixes = Mapping[str, str]
"""Maps each prefix of a part's tensors in a checkpoint to the prefix in the part's own module.

A prefix such as `projector/model.` looks in that subfolder.
"""

VLM_PARTS = (
    *('vision_tower.', 'multi_modal_projector.', 'language_model.'),  # llava-hf
    *('model.vision_tower.', 'model.multi_modal_projector.', 'model.language_model.', 'lm_head.'),
    *('model.embed_tokens.', 'model.layers.', 'model.norm.'),  # the original LLaVA
    *('model.mm_projector.0.', 'model.mm_projector.2.'),
    *('visual_encoder.', 'projector.model.0.', 'projector.model.2.', 'llm.'),  # xtuner
    *('model.vision_model.', 'model.connector.modality_projection.proj.', 'model.text_model.'),
    *('image_newline', 'model.image_newline'),  # LLaVA-NeXT's, between tiles that hopmm never cuts
    'model.visual.',  # Qwen3-VL
    *('vision_model.', 'text_model.', 'visual_projection.', 'text_projection.', 'logit_'),  # CLIP
)
"""The prefixes of all known parts of a VLM's checkpoint. Any other tensor is an error."""

_MAPPED_BYTES = 2**28  # a mapped file's pages count as the process's memory until it is closed


def stream_tensors(
    source: str, layouts: Sequence[Prefixes], others: Sequence[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Yields a part's tensors, sorted by its own names, using the first layout that matches.

    Shards that hold none of them are not downloaded. With `others`, a tensor that belongs to
    neither this part nor one of those prefixes is an error.
    """
    files, layout = find_layout(source, layouts)
    if layout is None:
        prefixes = ' or '.join(f'{next(iter(layout))}*' for layout in layouts)
        raise UserError(f'{source} holds no such part: it has no tensor named {prefixes}')
    keys = {
        own + key.removeprefix(prefix): key
        for prefix, own in layout.items()
        for key in files
        if key.startswith(prefix)
    }
    if others is not None and (stray := [k for k in files if not k.startswith((*layout, *others))]):
        raise UserError(f'{source} does not fit: nothing takes {some_of(stray)}')
    fetch = cache(partial(_fetch, source))
    shards: dict[str, dict[str, Tensor]] = {}
    read = 0
    for name, key in sorted(keys.items()):
        if read > _MAPPED_BYTES:
            shards, read = {}, 0
        if files[key] not in shards:
            shards[files[key]] = _load(fetch(files[key]))
        tensor = shards[files[key]][key.rpartition('/')[2]]
        read += tensor.nbytes
        yield name, tensor


def find_layout(source: str, layouts: Sequence[Prefixes]) -> tuple[dict[str, str], Prefixes | None]:
    """Returns the file that holds each tensor, and the first layout whose first prefix occurs."""
    listed: dict[str, dict[str, str]] = {}
    for layout in layouts:
        prefix = next(iter(layout))
        folder = prefix[: prefix.rfind('/') + 1]
        if folder not in listed:
            listed[folder] = _list_tensors(source, folder)
        if any(key.startswith(prefix) for key in listed[folder]):
            return listed[folder], layout
    if not any(listed.values()):
        raise FileNotFoundError('found neither model.safetensors nor pytorch_model.bin')
    return {}, None


def _list_tensors(source: str, folder: str) -> dict[str, str]:
    if Path(source).is_file():
        return {} if folder else dict.fromkeys(_load(Path(source)), '')
    for weights in ('model.safetensors', 'pytorch_model.bin'):
        for filename in (weights, f'{weights}.index.json'):
            try:
                path = _fetch(source, folder + filename)
            except (EntryNotFoundError, FileNotFoundError):
                continue
            if filename == weights:
                files = dict.fromkeys(_load(path), filename)
            else:
                files = json.loads(path.read_bytes())['weight_map']
            return {folder + key: folder + name for key, name in files.items()}
    return {}


def _fetch(source: str, filename: str) -> Path:
    if not Path(source).exists():
        return Path(hf_hub_download(source, filename))
    if not Path(source, filename).is_file():
        raise FileNotFoundError(f'it has no {filename}')
    return Path(source, filename)


def _load(path: Path) -> dict[str, Tensor]:
    return load_file(path) if path.suffix == '.safetensors' else load_pickled_tensors(path)
