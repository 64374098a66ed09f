import os
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from hopmm.compat.mmengine_logs import quiet_config_parsing
from hopmm.config.catalog import find_config
from hopmm.config.checking import check_config, check_option
from hopmm.config.plugins import import_plugins
from hopmm.errors import UserError, first_line


def load_config(
    name_or_path: str | os.PathLike, options: Mapping[str, Any] | None = None
) -> Config:
    """Reads a config, applies overrides, imports its plugins and checks its keys.

    Args:
        name_or_path: A config file, or a model name from `hopmm list`.
        options: Overrides by dotted key, as in `--cfg-options`.

    Returns:
        The merged mmengine config.

    Examples:
        >>> from hopmm.config.loading import load_config
        >>> cfg = load_config('hop_smolvlm-256m_camvid', {'model.hints.semantic.top_k': 8})
        >>> cfg.model.hints.semantic.top_k
        8
    """
    cfg = read_python_config(find_config(name_or_path))
    for key, value in (options or {}).items():
        check_option(cfg, key, value)
        try:
            cfg.merge_from_dict({key: value})
        except (KeyError, TypeError) as error:
            raise UserError(f'--cfg-options {key}: {first_line(error)}') from error
    import_plugins(cfg.get('custom_imports'))
    check_config(cfg)
    return cfg


def read_python_config(path: os.PathLike) -> Config:
    try:
        with quiet_config_parsing():
            return Config.fromfile(str(path), import_custom_modules=False)
    except Exception as error:  # a config is a program, and may raise anything
        raise UserError(f'{path}: {type(error).__name__}: {first_line(error)}') from error
