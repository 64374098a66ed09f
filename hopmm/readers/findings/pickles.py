"""Reads a pickle as plain values, and runs none of the code that it may name.

numpy's own loaders trust the state that a pickle gives them, so stand-ins take their place: a
scalar becomes a number, and an array a list.
"""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from hopmm.errors import UserError, first_line


def read_pickle(path: Path) -> Any:
    with path.open('rb') as file:
        try:
            return _Unpickler(file).load()
        except UserError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise UserError(f'not a pickle, or a damaged one ({first_line(error)})') from error


class _Dtype:
    def __init__(self, code: str, *flags: bool) -> None:
        if not re.fullmatch(r'[biufSU]\d+', code):
            raise UserError(
                f'it holds the numpy dtype {code!r:.20}; only numbers and text are read'
            )
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(list):
    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, is_fortran, data = state
        self.extend(_from_buffer(data, dtype, shape or -1, 'F' if is_fortran else 'C'))


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any = -1, order: Any = 'C') -> Any:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order).tolist() if data else []


_STAND_INS = {
    'numpy.dtype': _Dtype,
    'numpy.ndarray': None,  # only ever an argument of `_reconstruct`
    'numpy.core.multiarray._reconstruct': lambda *_: _Array(),
    'numpy.core.multiarray.scalar': lambda dtype, data: (
        _from_buffer(data, dtype, ()) if data else ''
    ),
    'numpy.core.numeric._frombuffer': _from_buffer,
    # How protocol 2, which mmengine writes, spells bytes and sets.
    '_codecs.encode': lambda text, _: text.encode('latin1'),
    '__builtin__.bytes': lambda: b'',
    '__builtin__.set': set,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        named = f'{module}.{name}'
        if (key := named.replace('numpy._core.', 'numpy.core.')) not in _STAND_INS:
            raise UserError(
                f'it names {named!r:.100}, which could run code; only plain values and numpy '
                'arrays are read'
            )
        return _STAND_INS[key]
