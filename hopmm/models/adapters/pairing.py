"""Which encoder and LLM a pretrained adapter belongs with. Equal widths do not tell."""

from itertools import islice
from pathlib import Path

import torch
from torch import nn

from hopmm.errors import UserError
from hopmm.models.encoders import CLIPEncoder
from hopmm.models.pretrained.hub import CLIP, is_weights_file, read_config, reading
from hopmm.models.pretrained.modules import Pretrained, pretrained_parts
from hopmm.models.pretrained.weights import find_layout, stream_tensors

_TENSORS_COMPARED = 8  # in the order of their names, which reaches into the first layer


def check_pairing(source: str, encoder: nn.Module, llm: nn.Module) -> None:
    """They are the ones in the adapter's own checkpoint, or the CLIP that a LLaVA was built on."""
    if _comes_from(encoder, [source]) and _comes_from(llm, [source]):
        return
    with reading(source):
        names, _ = find_layout(source, [{'': ''}, {'projector/': ''}])
    if any('embed_tokens' in name for name in names) and not _belongs_to(llm, [source]):
        raise _mismatch(source, 'llm', llm, 'its own LLM')
    towers = [source] if any('patch_embed' in name for name in names) else []
    if not is_weights_file(source) and any('_projector.' in name for name in names):
        towers += _clip_of_llava(source)
    # xtuner's checkpoints neither hold a frozen encoder nor name it.
    if not (_belongs_to(encoder, towers) if towers else isinstance(encoder, CLIPEncoder)):
        raise _mismatch(source, 'encoder', encoder, f'the tower of {" or ".join(towers) or "CLIP"}')


def _clip_of_llava(source: str) -> list[str]:
    config = read_config(source)
    if hasattr(config, 'mm_vision_tower'):
        return [config.mm_vision_tower]
    tower = getattr(config, 'vision_config', config)
    is_stock = tower.model_type.startswith('clip') and tower.image_size == 336
    return [CLIP] if is_stock else []


def _belongs_to(part: nn.Module, sources: list[str]) -> bool:
    """By its name, or else by its weights: a copy may lie in a folder of any name."""
    own = [module for module in pretrained_parts(part).values() if module.source]
    return _comes_from(part, sources) or any(_starts_alike(m, sources[0]) for m in own)


def _starts_alike(module: Pretrained, other: str) -> bool:
    try:
        with reading(other):
            streams = (
                stream_tensors(str(source), module.layouts) for source in (module.source, other)
            )
            pairs = zip(*(islice(stream, _TENSORS_COMPARED) for stream in streams), strict=False)
            return all(
                a.shape == b.shape and torch.allclose(a.half(), b.half(), rtol=1e-2, atol=1e-6)
                for (_, a), (_, b) in pairs
            )
    except UserError:  # it has no such part
        return False


def _comes_from(part: nn.Module, sources: list[str]) -> bool:
    own = [module.source for module in pretrained_parts(part).values() if module.source]
    return any(_is_same_model(one, other) for one in own for other in sources)


def _is_same_model(one: str, other: str) -> bool:
    """A folder is taken for a hub model's copy if its path holds that model's name."""
    local = [Path(name).resolve() for name in (one, other) if Path(name).exists()]
    if len(local) == 1:
        name = (other if Path(one).exists() else one).rpartition('/')[2]
        return any(part.rpartition('--')[2] == name for part in local[0].parts)
    return local[0] == local[1] if local else one == other


def _mismatch(source: str, key: str, part: nn.Module, wanted: str) -> UserError:
    own = ', '.join(module.source or 'no file' for module in pretrained_parts(part).values())
    return UserError(
        f'model.adapter: {source} was trained with {wanted}, and model.{key} is a '
        f'{type(part).__name__} from {own or "no file"}; set model.adapter.pretrained=None to '
        'train a new adapter, or model.adapter.allow_mismatch=True to start from this one'
    )
