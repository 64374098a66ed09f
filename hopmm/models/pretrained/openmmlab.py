"""Frozen models of mmdet, mmsegmentation and mmpretrain, with the weights of a `.pth` file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope
from torch import Tensor

from hopmm.errors import UserError, first_line
from hopmm.models.pretrained.modules import Pretrained
from hopmm.models.pretrained.weights import Prefixes
from hopmm.registry import MODELS
from hopmm.utils.compat.mmengine_import import find_package_config
from hopmm.utils.compat.mmengine_logs import quiet_initialisation
from hopmm.utils.compat.mmengine_pickles import load_pickled
from hopmm.utils.compat.openmmlab import TOOLBOXES, import_toolbox
from hopmm.utils.compat.transformers_building import building_on

_CLASSES = 'classes.json'
_NOT_WEIGHTS = ('num_batches_tracked', 'relative_position_index', 'data_preprocessor.')


class ToolboxModel(Pretrained):
    """A frozen model that an OpenMMLab toolbox builds.

    Args:
        cfg: The model's config. Its `type` starts with the toolbox, as in `mmdet.DINO`. The types
            inside it need no such prefix.
        source: A `.pth` file or an export's folder. With None, the weights stay random.
        layouts: The `Prefixes` that a checkpoint may store this model's tensors under.
        others: The prefixes of the checkpoint's other parts. See `Pretrained`.
    """

    def __init__(
        self,
        cfg: Mapping,
        source: str | None,
        layouts: Sequence[Prefixes] = ({'': ''},),
        others: Sequence[str] = (),
    ) -> None:
        toolbox = str(cfg.get('type')).partition('.')[0]
        if toolbox not in TOOLBOXES:
            raise UserError(
                f'architecture.type must start with one of {", ".join(TOOLBOXES)} and a dot, '
                f'and is {cfg.get("type")!r}'
            )
        import_toolbox(toolbox)
        device = torch.empty(0).device
        try:
            with DefaultScope.overwrite_default_scope(toolbox), building_on(device):
                model = MODELS.build(ConfigDict(_without_downloads(cfg)))
                if source is None and device.type != 'meta':
                    with quiet_initialisation():
                        model.init_weights()
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise UserError(f'architecture: {first_line(error)}') from error
        model.requires_grad_(False).eval()
        super().__init__(model, source, layouts, _NOT_WEIGHTS, others)
        self.cfg = ConfigDict(_without_downloads(cfg)).to_dict()

    @property
    def architecture(self) -> dict:
        return self.cfg

    @property
    def companions(self) -> dict[str, Any]:
        return {_CLASSES: self.read_classes()}

    def read_classes(self) -> list[str]:
        """Reads the class names, which the toolboxes save beside the weights."""
        source = Path(self.source or '')
        if source.suffix == '.pth':
            meta = load_pickled(source).get('meta', {})
            return list(meta.get('dataset_meta', {}).get('classes') or meta.get('CLASSES', ()))
        is_exported = self.source and (source / _CLASSES).is_file()
        return json.loads((source / _CLASSES).read_bytes()) if is_exported else []

    def _adopt(self, tensors: dict[str, Tensor]) -> dict[str, list[str]]:
        # The model's own hooks rename older tensors, and resize position embeddings.
        try:
            missing, unused = self.model.load_state_dict(tensors, strict=False)
        except RuntimeError as error:
            raise UserError(
                f'{self.source} does not fit: {str(error).splitlines()[1].strip()}'
            ) from error
        return {'it lacks': list(filter(self._is_wanted, missing)), 'nothing takes': unused}


def read_model_config(architecture: Mapping | str) -> Mapping:
    """Reads a config file's `model`. `mmdet::PATH` names one of the files that mmdet ships."""
    if not isinstance(architecture, str):
        return architecture
    with _reading_config(architecture) as cfg:
        return {**cfg.model, 'type': f'{cfg.default_scope}.{cfg.model.type.rpartition(".")[2]}'}


def read_test_set(architecture: Mapping | str) -> Mapping:
    """Reads the test dataset's config from a config file. For a dict, the result is empty."""
    if not isinstance(architecture, str):
        return {}
    with _reading_config(architecture) as cfg:
        dataset = (cfg.get('test_dataloader') or {}).get('dataset') or {}
        while 'pipeline' not in dataset and ('dataset' in dataset or 'datasets' in dataset):
            dataset = dataset.get('dataset') or dataset['datasets'][0]
        return {'pipeline': cfg.get('test_pipeline', ()), **dataset}


@contextmanager
def _reading_config(name: str) -> Iterator[Config]:
    try:
        yield Config.fromfile(str(find_package_config(name) or name), import_custom_modules=False)
    except Exception as error:  # a config is a program, and may raise anything
        raise UserError(f'architecture: {name}: {first_line(error)}') from error


def _without_downloads(node: Any) -> Any:
    """Drops the settings that download ImageNet weights, which the checkpoint would overwrite."""
    if isinstance(node, list):
        return list(map(_without_downloads, node))
    if not isinstance(node, Mapping):
        return node
    return {
        key: _without_downloads(value)
        for key, value in node.items()
        if not (key == 'init_cfg' and 'Pretrained' in str(value)) and key != 'pretrained'
    }
