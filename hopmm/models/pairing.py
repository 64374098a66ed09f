"""Checks that a pretrained adapter is used with the encoder and the LLM it was trained with.

Equal widths do not show that. A model is identified by its Hub id, or by its config and weights.
Neither its folder's name nor `_name_or_path` is used: a fine-tuned model may keep its base's.
"""

import warnings
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn

from hopmm.errors import HopmmWarning, UserError
from hopmm.models.encoders import CLIPEncoder
from hopmm.models.pretrained.hub import (
    CLIP,
    DownloadError,
    is_weights_file,
    read_architecture,
    read_config,
    reading,
)
from hopmm.models.pretrained.modules import Pretrained, pretrained_parts
from hopmm.models.pretrained.weights import find_layout, stream_tensors

_TENSORS_COMPARED = 8  # in order of name, which is enough to reach into the first layer
_SECTIONS = {'encoder': 'vision_config', 'llm': 'text_config'}
_SIZES = ('hidden_size', 'num_hidden_layers', 'vocab_size', 'image_size', 'patch_size')


def check_pairing(source: str, encoder: nn.Module, llm: nn.Module) -> None:
    """Raises `UserError` unless the adapter in `source` was trained with `encoder` and `llm`.

    Both must be the ones in the adapter's own checkpoint, or copies of them. The encoder may also
    be the CLIP that a LLaVA was built on. A local copy whose original cannot be read, as when
    offline, is accepted with a warning unless its config shows that it is another model.
    """
    if _comes_from(encoder, [source]) and _comes_from(llm, [source]):
        return
    with reading(source):
        names, _ = find_layout(source, [{'': ''}, {'projector/': ''}])
    if any('embed_tokens' in name for name in names) and not _belongs_to(llm, 'llm', [source]):
        raise _mismatch(source, 'llm', llm, 'its own LLM')
    towers = [source] if any('patch_embed' in name for name in names) else []
    if not is_weights_file(source) and any('_projector.' in name for name in names):
        towers += _clip_of_llava(source)
    # xtuner's checkpoints neither hold a frozen encoder nor name it.
    fits = _belongs_to(encoder, 'encoder', towers) if towers else isinstance(encoder, CLIPEncoder)
    if not fits:
        raise _mismatch(source, 'encoder', encoder, f'the tower of {" or ".join(towers) or "CLIP"}')


def _clip_of_llava(source: str) -> list[str]:
    config = read_config(source)
    if hasattr(config, 'mm_vision_tower'):
        return [config.mm_vision_tower]
    return [CLIP] if _is_like_stock_clip(getattr(config, 'vision_config', config).to_dict()) else []


def _is_like_stock_clip(architecture: dict) -> bool:
    is_clip = architecture.get('model_type', '').startswith('clip')
    return is_clip and architecture.get('image_size') == 336


def _comes_from(part: nn.Module, originals: list[str]) -> bool:
    own = [module.source for module in pretrained_parts(part).values() if module.source]
    return any(_is_same_source(one, original) for one in own for original in originals)


def _belongs_to(part: nn.Module, key: str, originals: list[str]) -> bool:
    """Whether `part`, which is `model.<key>`, loads one of `originals` or a copy of one."""
    if _comes_from(part, originals):
        return True
    unverified = []
    for module in pretrained_parts(part).values():
        for original in originals if module.source else ():
            if is_copy := _is_copy(module, key, original):
                return True
            # Two different Hub ids, or two local paths, need their weights to prove a match.
            if is_copy is None and Path(str(module.source)).exists() != Path(original).exists():
                unverified.append((module.source, original))
    if unverified:
        own, original = unverified[0]
        message = (
            f'model.adapter was trained with the {key} of {original}, whose weights cannot be read '
            f'here, so {own} is assumed to be the same model; if it is, set '
            'model.adapter.allow_mismatch=True to skip this check'
        )
        warnings.warn(message, HopmmWarning, stacklevel=1)
    return bool(unverified)


def _is_copy(module: Pretrained, key: str, original: str) -> bool | None:
    """Whether `module` has the weights of `original`, or None if those cannot be read."""
    own, source = module.architecture or {}, str(module.source)
    if original == CLIP and own and not _is_like_stock_clip(own):
        return False
    # The config comes first, since reading weights may download a shard.
    try:
        theirs = read_architecture(original, None, _SECTIONS[key])
    except UserError as error:
        if isinstance(error, DownloadError) and not Path(original).exists():
            return None
        theirs = {}  # a bare weights file has no config
    if any(own[size] != theirs[size] for size in _SIZES if size in own and size in theirs):
        return False
    try:
        with reading(original):
            if find_layout(original, module.layouts)[1] is None:
                return False
        wanted = _first_tensors(original, module)
    except UserError:
        return None
    try:
        given = _first_tensors(source, module)
    except UserError as error:
        raise type(error)(f'model.{key}: {error}') from error
    return all(
        a.shape == b.shape and torch.allclose(a.half(), b.half(), rtol=1e-2, atol=1e-6)
        for a, b in zip(given, wanted, strict=False)
    )


def _first_tensors(source: str, module: Pretrained) -> list[Tensor]:
    with reading(source):
        tensors = stream_tensors(source, module.layouts)
        return [tensor for _, tensor in islice(tensors, _TENSORS_COMPARED)]


def _mismatch(source: str, key: str, part: nn.Module, wanted: str) -> UserError:
    own = ', '.join(module.source or 'no file' for module in pretrained_parts(part).values())
    return UserError(
        f'model.adapter: {source} was trained with {wanted}, and model.{key} is a '
        f'{type(part).__name__} from {own or "no file"}; set model.adapter.pretrained=None to '
        'train a new adapter, or model.adapter.allow_mismatch=True to start from this one'
    )


def _is_same_source(one: str, other: str) -> bool:
    """Whether two sources are the same path, the same Hub id, or a Hub id and its snapshot."""
    paths = [Path(source).resolve() for source in (one, other) if Path(source).exists()]
    if len(paths) != 1:
        return paths[0] == paths[1] if paths else one == other
    repo_id = other if Path(one).exists() else one
    # The Hub cache keeps each revision in models--ORG--NAME/snapshots/COMMIT.
    return paths[0].parts[-3:-1] == (f'models--{repo_id.replace("/", "--")}', 'snapshots')
