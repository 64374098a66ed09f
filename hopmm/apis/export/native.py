"""Writes and checks an export in hopmm's own format, which `checkpoints.exported` opens."""

import inspect
import json
import os
from collections.abc import Mapping
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from hopmm.apis.export.drafts import check_logits, written_draft
from hopmm.apis.model_loading import load_model
from hopmm.config.components import arguments_of
from hopmm.config.migrations import TRAINING_KEYS
from hopmm.config.plugins import plugins_of
from hopmm.errors import UserError
from hopmm.models.checkpoints.exported import FORMAT_VERSION, INSIDE, MANIFEST
from hopmm.models.checkpoints.folder import collect, read_trained_on
from hopmm.models.efficient.heads import HeadSegmenter
from hopmm.models.hop import HoP
from hopmm.models.llms.int4 import Int4Linear, save_int4
from hopmm.models.llms.memory_saving import make_plain
from hopmm.models.pretrained.modules import Pretrained, pretrained_parts
from hopmm.models.remote.llm import why_not_remote
from hopmm.models.remote.signature import Signature
from hopmm.models.sources.scene_words import SceneWords
from hopmm.models.vlm.composing import PARTS, part_configs
from hopmm.models.vlm.marker import Marker
from hopmm.models.vlm.tower import Tower
from hopmm.models.vlm.vision import VLMEncoder
from hopmm.readers.leakage import write_hashes
from hopmm.structures import Sample
from hopmm.utils.compat.transformers_building import quiet_transformers
from hopmm.utils.compat.transformers_versions import rewrite_for_both_versions
from hopmm.version import __version__


def write_checked(
    held: list,
    config: Mapping,
    out: Path,
    sample: Sample,
    device: str | None,
    tolerance: float,
    precision: str | None = None,
) -> float:
    """Writes an export in hopmm's format, and returns the relative difference of its logits.

    The model is popped from the one-item list `held`, so that it is freed before its copy loads.
    """
    expected, prompt = held[0]([sample]).float(), held[0].llm.encode(sample, with_answer=True)
    with written_draft(out, lambda folder: write_export(folder, held.pop(), config)) as draft:
        with redirect_stderr(StringIO()):  # which would name the draft as a checkpoint
            copy, _ = load_model(draft, None, device, precision)
        if copy.llm.encode(sample, with_answer=True) != prompt:
            raise UserError(f'{out} was not written: its tokenizer spells a prompt differently')
        remedy = 'if the model has a part of your own, try hopmm.testing.check_hint on it'
        difference = check_logits(out, copy([sample]).float(), expected, tolerance, remedy)
        if not why_not_remote(copy.llm):
            Signature.of(copy, sample.fields).write(copy.llm.lm.source)
    return difference


def write_export(folder: Path, model: HoP, config: Mapping) -> None:
    """Writes the export, and merges any LoRA in place. `config` has `model` and `precision`."""
    folder.mkdir()
    write_hashes(folder, read_trained_on(model, config.get('load_from')))
    cfg = {key: value for key, value in config['model'].items() if value is not None}
    cfg['type'] = _name_of(cfg['type'])
    if not model.list_choices:  # it may follow from the LLM's source
        cfg['list_choices'] = False
    if not getattr(getattr(model.llm, 'prompts', None), 'has_default_labels', True):  # as may this
        cfg.setdefault('frame_label', '')
    base_parts = PARTS.keys() if 'base' in cfg else set()
    for key in {'encoder', 'fusion', 'adapter', 'reducer'} & cfg.keys() - base_parts:
        cfg[key] = _write_part(folder, key, getattr(model, key), cfg[key])
    cfg['hints'] = {
        name: _write_part(folder, f'hints.{name}', hint, cfg['hints'][name])
        for name, hint in model.hints.items()
    }
    written, subfolder = (base_parts, 'base') if base_parts else (['llm'], 'llm')
    cfg |= _write_base(folder, model, cfg) if base_parts else _write_llm(folder, model, cfg)
    for each in folder.glob('parts/*'):
        rewrite_for_both_versions(each)

    tensors, parts = collect(model)
    held = tuple(
        f'{key}.{name}.' for key in written for name in pretrained_parts(getattr(model, key))
    )
    own = {n: t.detach().contiguous() for n, t in tensors.items() if not n.startswith(held)}
    save_file(own, folder / 'model.safetensors')
    frozen = {
        name: {'source': 'the export', 'fingerprint': record['fingerprint']}
        for name, record in parts['frozen'].items()
    }
    frozen |= {prefix[:-1]: {'source': f'{subfolder}/', 'fingerprint': None} for prefix in held}
    manifest = dict(
        format_version=FORMAT_VERSION,
        hopmm=__version__,
        transformers=transformers.__version__,
        model=cfg,
        precision=config.get('precision', 'auto'),
        plugins=plugins_of(model),
        frozen=frozen,
    )
    try:
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding='utf-8')
    except TypeError as error:
        raise UserError(f'the config of an export is JSON, and an {error}') from error


def save_base(folder: Path, encoder: Any, adapter: Any, llm: Any) -> None:
    """Saves the whole VLM, with its trained weights and processor. LoRAs are merged in place."""
    base, tower, lm = llm.base, encoder.tower.model, llm.lm.model
    make_plain(tower)
    make_plain(lm)
    weights = tower.state_dict()
    if base.is_split:
        # The adapter also has the tower's embeddings, but only the encoder's copy can train.
        own = set(Tower.of(tower).own_parameters())
        weights |= adapter.projector.model.state_dict()
        weights |= {name: weight for name, weight in tower.named_parameters() if weight in own}
    whole = base.load() if base.source else base.build()  # includes any other modalities
    whole.load_state_dict(weights | lm.state_dict(), strict=False, assign=True)
    whole.to(lm.dtype).tie_weights()
    whole.generation_config.eos_token_id = sorted(llm.prompts.stop_ids)
    with quiet_transformers():
        if llm.quantize == 'int4':
            for name, layer in lm.named_modules():
                if isinstance(layer, Int4Linear):
                    whole.set_submodule(name, layer)
            save_int4(whole, folder)
        else:
            whole.save_pretrained(folder, max_shard_size='5GB')
        base.processor.save_pretrained(folder)


def _write_llm(folder: Path, model: HoP, cfg: Mapping) -> dict[str, Any]:
    settings = model.llm.export(folder / 'llm')
    rewrite_for_both_versions(folder / 'llm')
    return {'llm': {'type': _name_of(cfg['llm']['type']), 'pretrained': f'{INSIDE}llm', **settings}}


def _write_base(folder: Path, model: HoP, cfg: Mapping) -> dict[str, Any]:
    save_base(folder / 'base', model.encoder, model.adapter, model.llm)
    Marker.of(model).write(folder / 'base')
    parts = {
        key: {k: v for k, v in part.items() if k not in TRAINING_KEYS}
        | {'type': _name_of(part['type'])}
        for key, part in part_configs(cfg).items()
    }
    return {'base': f'{INSIDE}base', **parts}


def _write_part(folder: Path, name: str, part: nn.Module, cfg: Mapping) -> dict[str, Any]:
    """Copies the files that the part was built from, and returns a config that names the copies."""
    if isinstance(part, VLMEncoder):
        raise UserError(f"model.{name} is a second base's tower, which an export cannot carry")
    defaults = _defaults_of(type(part))
    given = {**defaults, **cfg}
    settings = {**cfg, 'type': _name_of(cfg['type'])}
    # Parts that are built from configs inside this one get folders of their own.
    inner: dict[str, nn.Module] = {}
    if isinstance(part, SceneWords):
        inner = dict(part.sources)
        settings['sources'] = {
            key: _write_part(folder, f'{name}.{key}', source, cfg['sources'][key])
            for key, source in inner.items()
        }
    elif isinstance(part, HeadSegmenter) and part.encoder is not None:
        inner = {'encoder': part.encoder}
        settings['encoder'] = _write_part(folder, f'{name}.encoder', part.encoder, cfg['encoder'])
    written = {module for each in inner.values() for module in each.modules()}
    held = [module for module in pretrained_parts(part).values() if module not in written]
    sourced = [module for module in held if module.source]
    for number, module in enumerate(sourced):
        subfolder = f'parts/{name}{number or ""}'
        _write_source(folder / subfolder, module)
        if tokenizer := getattr(part, 'tokenizer', None):
            tokenizer.save_pretrained(folder / subfolder)
        keys = [key for key, value in given.items() if str(value) == str(module.source)]
        if len(sourced) == 1 and given.get('pretrained'):  # which may have led to the source
            keys.append('pretrained')
        if not keys:
            raise UserError(
                f'model.{name} loads {module.source}, which none of its arguments names; '
                'to be exported, it must take that as `pretrained`'
            )
        settings.update(dict.fromkeys(keys, INSIDE + subfolder))
    if 'architecture' in defaults and len(held) == 1 and (built := held[0].architecture):
        settings['architecture'] = built
    _refuse_outside_files(name, part, {**given, **settings})
    return settings | getattr(part, 'settings_from_files', {})


def _defaults_of(kind: type) -> dict[str, Any]:
    """Returns a constructor's defaults, including those of the bases that get its `**options`."""
    taken, defaults = arguments_of(kind) or (), dict[str, Any]()
    for base in reversed(kind.__mro__):
        arguments = inspect.signature(vars(base).get('__init__', lambda: None)).parameters
        defaults |= {key: argument.default for key, argument in arguments.items() if key in taken}
    return defaults


def _refuse_outside_files(name: str, part: nn.Module, settings: Mapping) -> None:
    """Rejects a part that reads files outside the export, as it would fail on other machines."""
    held = {module for each in pretrained_parts(part).values() for module in each.modules()}
    loose = (
        getattr(module, 'name_or_path', None) for module in part.modules() if module not in held
    )
    texts = (str(value) for value in settings.values() if isinstance(value, str | Path))
    paths = (text for text in texts if {'/', '.'} & set(text) and os.path.exists(text))
    for source in filter(None, (*loose, *paths, settings.get('pretrained'))):
        if isinstance(source, str) and not source.startswith(f'{INSIDE}parts/'):
            raise UserError(
                f'model.{name} reads {source} by itself, which an export cannot carry; hold a '
                'model in a hopmm.models.Backbone, and give other data as values in the config'
            )


def _write_source(folder: Path, module: Pretrained) -> None:
    """Saves a module's tensors as its source stores them, so that its fingerprint is unchanged."""
    folder.mkdir(parents=True)
    layout = module.layouts[0].items()
    tensors = {
        next(
            prefix + name.removeprefix(own) for prefix, own in layout if name.startswith(own)
        ): tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in module.read_source()
    }
    save_file(tensors, folder / 'model.safetensors', {'format': 'pt'})
    for name, content in module.companions.items():
        (folder / name).write_text(json.dumps(content, indent=2))


def _name_of(kind: str | type) -> str:
    """Returns the class name of a config's `type`, which may be a class or a dotted path."""
    return kind.__name__ if isinstance(kind, type) else kind.rpartition('.')[2]
