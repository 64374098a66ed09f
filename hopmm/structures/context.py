from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hopmm.errors import UserError
from hopmm.media.frame import Frame
from hopmm.rows import column_name
from hopmm.structures.sample import Clip
from hopmm.structures.tokens import Tokens
from hopmm.structures.view import View, stack_images

READABLE = ('frames', 'clips', 'visual', 'questions', 'question_embeddings', 'fields')


def _without_an_llm(texts: Sequence[str]) -> Any:
    raise UserError('only a model with an LLM can embed texts or count their tokens')


def select_columns(fields: Mapping[str, Any], columns: Collection[str] | None) -> Mapping[str, Any]:
    """Those that the row has, however it capitalises or spaces them. None selects all."""
    if columns is None:
        return fields
    spellings = {column_name(str(key)): key for key in fields}
    keys = {name: name if name in fields else spellings.get(column_name(name)) for name in columns}
    return {name: fields[key] for name, key in keys.items() if key is not None}


@dataclass(frozen=True)
class Context:
    """All that an encoder or a hint may look at, with one row for each frame of the batch.

    A part gets only what its `reads` names. Answers and other turns are never here.
    """

    view: View
    device: torch.device
    inputs: Mapping[str, Any]
    reader: str = 'this part'
    embed_texts: Callable[[Sequence[str]], Tokens] = _without_an_llm
    """The LLM's input embeddings. They may train, so it is not for the frozen half."""
    count_tokens: Callable[[str], int] = _without_an_llm
    """How many tokens the LLM makes of a text."""

    @property
    def frames(self) -> Sequence[Frame]:
        return self._read('frames')

    @property
    def clips(self) -> Sequence[Clip]:
        return self._read('clips')

    @property
    def visual(self) -> Tokens:
        """The encoder's tokens, P. For hints only."""
        return self._read('visual')

    @property
    def questions(self) -> Sequence[str]:
        return self._read('questions')

    @property
    def question_embeddings(self) -> Tokens:
        """From the LLM's input embeddings. They may train, so the frozen half cannot read them."""
        return self._read('question_embeddings')

    @property
    def fields(self) -> Sequence[Mapping[str, Any]]:
        return self._read('fields')

    def images(self, size: int | tuple[int, int] | None = None) -> Tensor:
        """The frames in the encoder's view: (frames, 3, height, width), from 0 to 1.

        `size` is a square's side or (height, width), and by default the encoder's own.
        """
        return stack_images([self.view.render(frame, size) for frame in self.frames], self.device)

    def adding(self, **inputs: Any) -> 'Context':
        return replace(self, inputs={**self.inputs, **inputs})

    def only(
        self, names: Collection[str], reader: str, columns: Collection[str] | None = None
    ) -> 'Context':
        kept = {name: value for name, value in self.inputs.items() if name in names}
        if 'fields' in kept:
            kept['fields'] = [select_columns(row, columns) for row in kept['fields']]
        return replace(self, inputs=kept, reader=reader)

    def take(self, rows: Sequence[int]) -> 'Context':
        taken = {
            name: value.take(rows) if isinstance(value, Tokens) else [value[row] for row in rows]
            for name, value in self.inputs.items()
        }
        return replace(self, inputs=taken)

    def _read(self, name: str) -> Any:
        if name not in self.inputs:
            raise UserError(
                f'{self.reader} cannot read context.{name}: list {name!r} in its `reads` '
                '(extract never gets question_embeddings, and an encoder never gets visual)'
            )
        return self.inputs[name]
