"""Question answering about driving scenes with Hints of Prompt."""

from typing import TYPE_CHECKING, Any

from hopmm.config.catalog import list_models
from hopmm.errors import UserError
from hopmm.utils.compat.mmengine_import import allow_package_bases
from hopmm.version import __version__

if TYPE_CHECKING:
    from hopmm.apis.inferencer import HoPInferencer

__all__ = ['HoPInferencer', 'UserError', '__version__', 'list_models']

allow_package_bases()


def __getattr__(name: str) -> Any:
    # On demand, because torch and transformers take seconds to import.
    if name == 'HoPInferencer':
        from hopmm.apis.inferencer import HoPInferencer

        return HoPInferencer
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
