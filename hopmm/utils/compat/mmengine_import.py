"""Prepares mmengine as it is imported.

A config may inherit from a package, as in `_base_ = 'hopmm::...'`. mmengine does not know
`hopmm::`, and its version 0.10 needs pkg_resources for `mmseg::`. That patch can go when any
package can tell mmengine where its configs are.

mmengine and mmcv require opencv-python by name, which needs libraries that servers lack. That
check can go when they accept the headless build.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hopmm.errors import UserError, first_line
from hopmm.utils.files import CONFIG_ROOT

_MODULE = 'mmengine.config.config'


def allow_package_bases() -> None:
    """Patches mmengine now or when it is imported, since importing it here would be slow."""
    if _MODULE in sys.modules:
        _patch(sys.modules[_MODULE].Config)
    else:
        sys.meta_path.insert(0, _Finder())


def find_package_config(name: str) -> Path | None:
    """The file that `PACKAGE::PATH` names, for hopmm and the toolboxes that it builds on."""
    package, _, path = name.rpartition('::')
    if package == 'hopmm':
        return CONFIG_ROOT / path
    spec = find_spec(package) if package in ('mmdet', 'mmseg', 'mmpretrain') else None
    return Path(spec.origin or '').parent / '.mim' / 'configs' / path if spec else None


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name == 'mmengine':
            _require_opencv()  # before mmengine trips over a broken one
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec and spec.origin:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        _patch(module.Config)
        sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _Finder)]


def _patch(config_class: Any) -> None:
    find_locally = config_class._get_cfg_path

    def find(base: str, filename: str) -> tuple[str, str | None]:
        if path := find_package_config(base):
            return str(path), base.partition('::')[0].removeprefix('hopmm') or None
        return find_locally(base, filename)

    config_class._get_cfg_path = staticmethod(find)


def _require_opencv() -> None:
    try:
        import cv2  # noqa: F401
    except ImportError as error:
        raise UserError(
            f'OpenCV does not import ({first_line(error)}); run: pip uninstall -y opencv-python '
            '&& pip install --force-reinstall --no-deps opencv-python-headless'
        ) from error
