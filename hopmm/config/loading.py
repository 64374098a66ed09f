import os
from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.config import Config

from hopmm.config.catalog import find_config
from hopmm.config.checking import check_config, check_option
from hopmm.config.migrations import keep_defaults_of_format
from hopmm.config.plugins import import_plugins
from hopmm.errors import UserError, first_line
from hopmm.utils.compat.mmengine_logs import quiet_config_parsing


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
    vars(cfg)['_overridden_keys'] = list(_keys_in(options or {}))
    keep_defaults_of_format(cfg.get('defaults_of_format'), cfg)
    import_plugins(cfg.get('custom_imports'))
    check_config(cfg)
    return cfg


def overridden_keys(cfg: Config) -> list[str]:
    """Returns the dotted keys that `load_config` was given as `options`."""
    return vars(cfg).get('_overridden_keys', [])


def as_written(cfg: Config) -> dict[str, Any]:
    """Returns the settings in a config's file, before any override."""
    has_file = cfg.filename and os.path.isfile(cfg.filename)
    return (read_python_config(cfg.filename) if has_file else cfg).to_dict()


def _keys_in(options: Mapping[str, Any], prefix: str = '') -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping) and value:
            yield from _keys_in(value, f'{prefix}{key}.')
        else:
            yield f'{prefix}{key}'


def read_python_config(path: os.PathLike) -> Config:
    try:
        with quiet_config_parsing():
            return Config.fromfile(str(path), import_custom_modules=False)
    except Exception as error:  # a config is a program, and may raise anything
        raise UserError(f'{path}: {type(error).__name__}: {first_line(error)}') from error
