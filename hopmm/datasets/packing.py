import pickle
from array import array
from typing import Any

import numpy as np


class Packer:
    """Pickles objects end to end, in the layout of mmengine's `data_bytes` and `data_address`.

    mmengine's own way first holds every object, and then every pickle twice.
    """

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._ends = array('q')

    def add(self, value: Any) -> int:
        self._bytes += pickle.dumps(value)
        self._ends.append(len(self._bytes))
        return len(self._ends) - 1

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.frombuffer(self._bytes, np.uint8), np.frombuffer(self._ends, np.int64)


def unpack(data: np.ndarray, ends: np.ndarray, index: int) -> Any:
    return pickle.loads(data[ends[index - 1] if index else 0 : ends[index]].data)
