"""hopmm's checkpoint: a folder with meta.json, model.safetensors and, to resume, training.pt."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import is_main_process
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

from hopmm.config.migrations import keep_defaults_of_format
from hopmm.config.plugins import plugins_of
from hopmm.config.trust import import_stored_code, remember_own_code
from hopmm.errors import UserError, first_line, some_of
from hopmm.models.checkpoints.exported import is_export, read_manifest
from hopmm.models.checkpoints.settings import (
    LORAS,
    added_parts,
    check_settings,
    modules_of,
    removed_hints,
)
from hopmm.models.encoders import Encoder
from hopmm.models.pretrained.hub import refuse_lora
from hopmm.models.pretrained.modules import pretrained_parts, shape_mismatches
from hopmm.readers.leakage import read_hashes, write_hashes
from hopmm.utils.compat.transformers_versions import renaming_remedy
from hopmm.utils.files import atomic_path
from hopmm.version import __version__

FORMAT_VERSION = 3
LAST_CHECKPOINT, BEST = 'last_checkpoint', 'best'
_META, _WEIGHTS, _TRAINING = 'meta.json', 'model.safetensors', 'training.pt'


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint or an export on disk. Opening one reads its metadata and no weights.

    Examples:
        >>> from hopmm.models.checkpoints.folder import Checkpoint
        >>> Checkpoint.open('work_dirs/hop').meta['config']['model']['type']
        'HoP'
    """

    folder: Path
    """The folder that holds the files."""
    meta: dict[str, Any]
    """The content of meta.json, such as the `config` and the `frozen` parts' fingerprints."""

    @classmethod
    def open(cls, path: str | PathLike, best: bool = False) -> 'Checkpoint':
        """Opens a checkpoint or an export.

        Args:
            path: A checkpoint's folder, a work folder or its `last_checkpoint` file, or an export.
            best: Whether a work folder stands for its best checkpoint, if it has one.

        Returns:
            The checkpoint. A work folder otherwise gives its last, also when asked for `best/`.
        """
        folder = _find_folder(Path(path), best)
        meta = read_manifest(folder) if is_export(folder) else _read_meta(folder)
        keep_defaults_of_format(meta['format_version'], meta.get('config', {}))
        return cls(folder, meta)

    def trusted_config(self) -> dict[str, Any]:
        """Returns the stored config for building, once the code that it names is imported."""
        import_stored_code(self.meta['config'], self.meta.get('plugins', {}), self.folder)
        return self.meta['config']

    @property
    def weights_file(self) -> Path:
        return self.folder / _WEIGHTS

    def load_into(
        self, model: nn.Module, model_cfg: Mapping | None = None, allow_new_hints: bool = False
    ) -> list[str]:
        """Loads the weights into `model`, which is left unchanged unless all of them fit.

        Args:
            model: The model, with its pretrained weights already loaded.
            model_cfg: The config that `model` was built from, to compare with the checkpoint's.
            allow_new_hints: Whether `model` may have hints, a fusion or a LoRA that the checkpoint
                lacks. They keep their current weights.

        Returns:
            The names of those new parts, such as `hints.affinity`.
        """
        new = self.check_fit(model, model_cfg, allow_new_hints)
        stored, own = load_file(self.weights_file), _unique_tensors(model)
        with torch.no_grad():
            for name in stored.keys() & own.keys():  # the others are of absent parts
                own[name].copy_(shard_like(stored[name], own[name]))
        for prefix, part in pretrained_parts(model).items():
            part.overwritten |= {n for n in _unique_tensors(part) if f'{prefix}.{n}' in stored}
        if (cache := getattr(model, 'feature_cache', None)) is not None:
            cache.clear()
        return new

    def check_fit(
        self, model: nn.Module, model_cfg: Mapping | None = None, allow_new_hints: bool = False
    ) -> list[str]:
        """Runs the checks of `load_into` and returns the same names, but changes no weight."""
        trained_cfg = self.meta.get('config', {}).get('model')
        if is_export(self.folder) and any(
            (model_cfg or {}).get(key) != trained_cfg.get(key) for key in ('llm', 'base')
        ):
            raise UserError(
                f'{self.folder} is an export, and has its own config; give it as --model'
            )
        new, gone = list[str](), list[str]()
        if trained_cfg and model_cfg:
            new = added_parts(trained_cfg, model_cfg) if allow_new_hints else []
            gone = removed_hints(trained_cfg, model_cfg)
            check_settings(trained_cfg, model_cfg, str(self.folder), [*new, *gone])
        try:
            stored = load_file(self.weights_file)
        except (OSError, SafetensorError) as error:
            raise UserError(f'{self.weights_file} is damaged: {first_line(error)}') from error
        own = _unique_tensors(model)
        parts = pretrained_parts(model)
        absent = *modules_of(gone), *getattr(model, 'remote_parts', ())
        removed = tuple(f'{name}.' for name in absent)
        stored = {name: each for name, each in stored.items() if not name.startswith(removed)}
        frozen = {n: each for n, each in self.meta['frozen'].items() if not n.startswith(removed)}
        left_out = tuple(f'{name}.' for name in [*frozen, *modules_of(new)])
        new_loras = tuple(part.removesuffix('lora') for part in new if part in LORAS)
        lacking = [name for name in own if name not in stored]
        faults = {
            'the model has no place for': [name for name in stored if name not in own]
            + [name for name in frozen if name not in parts],
            'it lacks': [
                name
                for name in lacking
                if not name.startswith(new_loras if '.lora_' in name else left_out)
            ],
            'another shape in': shape_mismatches(stored, own),
            'it was trained with other frozen weights in': [
                f'{name} (then {record["source"]}, now {parts[name].source or "random"})'
                for name, record in frozen.items()
                if name in parts and record['fingerprint'] not in (None, parts[name].fingerprint)
            ],
        }
        for fault, names in faults.items():
            if names:
                remedy = renaming_remedy(self.meta.get('transformers'))
                raise UserError(
                    f'{self.folder} does not fit this model: {fault} {some_of(names)}; '
                    f'{remedy or "use the config that it was trained with"}'
                )
        return new

    def read_training_state(self) -> dict[str, Any]:
        path = self.folder / _TRAINING
        if not path.is_file():
            raise UserError(f'{self.folder} has no optimizer state to resume; use it as load_from')
        try:
            return torch.load(path, map_location='cpu', weights_only=True, mmap=True)
        except Exception as error:  # torch raises whatever its unpickler meets
            raise UserError(f'{path} is damaged: {first_line(error)}') from error


def read_trained_on(model: nn.Module, checkpoint: str | PathLike | None) -> set[int]:
    """Returns the hashes of the data that a checkpoint, and the model's parts, were trained on."""
    sources = [checkpoint, *(part.source for part in pretrained_parts(model).values())]
    return set().union(*map(read_hashes, filter(None, sources)))


def save_checkpoint(
    folder: Path, model: nn.Module, meta: Mapping[str, Any], training_state: Mapping | None = None
) -> None:
    tensors, parts = collect(model)
    write_checkpoint(folder, tensors, {**meta, **parts}, training_state)


def collect(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the tensors to save, and the entries of meta.json that describe the model.

    Frozen tensors that came from a file are left out. Their source and fingerprint are recorded.
    """
    tensors = _unique_tensors(model)
    frozen = {}
    for prefix, part in pretrained_parts(model).items():
        if part.fingerprint is None:
            continue
        own = _unique_tensors(part)
        trains = any(tensor.requires_grad for name, tensor in own.items() if '.lora_' not in name)
        # Buffers, such as running means, change only in a part that trains.
        for name, tensor in own.items():
            changes = tensor.requires_grad if isinstance(tensor, nn.Parameter) else trains
            if not changes and name not in part.overwritten:
                tensors.pop(f'{prefix}.{name}', None)
                frozen[prefix] = {'source': part.source, 'fingerprint': part.fingerprint}
    encoder = next((module for module in model.modules() if isinstance(module, Encoder)), None)
    described = {'encoder': encoder.describe()} if encoder else {}
    return tensors, {'frozen': frozen, 'plugins': plugins_of(model), **described}


def write_checkpoint(
    folder: Path,
    tensors: Mapping[str, Tensor],
    meta: Mapping[str, Any],
    training_state: Mapping | None = None,
    trained_on: Collection[int] = (),
) -> None:
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise UserError(f'not saved: NaN or infinity in {some_of(broken)}; lower the learning rate')
    meta = {'format_version': FORMAT_VERSION, 'hopmm': __version__, **meta}
    text = json.dumps(meta, indent=2, default=_plain)
    with atomic_path(folder) as draft:
        draft.mkdir()
        (draft / _META).write_text(text, encoding='utf-8')
        write_hashes(draft, trained_on)
        try:
            save_file({n: t.detach().contiguous() for n, t in tensors.items()}, draft / _WEIGHTS)
            if training_state is not None:
                torch.save(training_state, draft / _TRAINING)
        except (SafetensorError, RuntimeError) as error:  # a full disk raises one of these
            raise OSError(first_line(error)) from error
    remember_own_code(json.loads(text).get('config', {}), meta.get('plugins', {}))


def gather_on_main(tree: Any) -> Any:
    """Gathers each sharded tensor into the CPU memory of rank 0. Every rank must call this."""

    def gather(tensor: DTensor) -> Tensor | None:
        whole = tensor.full_tensor().detach()
        return whole.cpu() if is_main_process() else None

    return tree_map_only(DTensor, gather, tree)


def shard_like(whole: Tensor, own: Tensor) -> Tensor:
    """Returns this rank's shard of `whole` if `own` is sharded, and else `whole` itself.

    Nothing is sent between ranks, since each one reads the file itself.
    """
    if not isinstance(own, DTensor) or whole.shape != own.shape:
        return whole
    return distribute_tensor(whole, own.device_mesh, own.placements, src_data_rank=None)


def _read_meta(folder: Path) -> dict[str, Any]:
    if not (folder / _META).is_file():
        refuse_lora(folder)
        raise UserError(
            f'{folder}: not a hopmm checkpoint; give a folder such as work_dirs/NAME/iter_100'
        )
    try:
        meta = json.loads((folder / _META).read_bytes())
        version = meta['format_version']
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f'{folder / _META} is damaged: {first_line(error)}') from error
    if version not in (1, 2, FORMAT_VERSION):
        raise UserError(
            f'{folder} has format version {version}, and this hopmm reads {FORMAT_VERSION}; '
            'upgrade hopmm'
        )
    return meta


def _find_folder(path: Path, best: bool) -> Path:
    if best and (path / BEST / _META).is_file():
        return path / BEST
    if path.name == BEST and not path.exists() and path.with_name(LAST_CHECKPOINT).is_file():
        path = path.parent  # the run had too little validation data to choose by
    pointer = path if path.name == LAST_CHECKPOINT else path / LAST_CHECKPOINT
    if not pointer.is_file():
        return path
    target = Path(pointer.read_text(encoding='utf-8').strip())
    # The work folder may have been moved or copied, so prefer the checkpoint beside the pointer.
    beside = pointer.with_name(target.name)
    return beside if beside.is_dir() else target


def _unique_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the state dict, with tied weights under their first name only.

    A weight keeps its name when peft wraps its layer, so that a LoRA can start from a checkpoint.
    """
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name.replace('.base_layer.', '.'), tensor))
    return dict(first.values())


def _plain(value: Any) -> str:
    """Converts what JSON cannot hold, such as a path or a class given as `type`, to a string."""
    return f'{value.__module__}.{value.__qualname__}' if isinstance(value, type) else str(value)
