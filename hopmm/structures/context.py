from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hopmm.errors import UserError
from hopmm.media.frame import Frame
from hopmm.rows import column_name
from hopmm.structures.renderings import InView, Pictures, Rendering
from hopmm.structures.sample import Clip, Sample
from hopmm.structures.tokens import Tokens
from hopmm.structures.transfer import to_device
from hopmm.structures.view import View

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


def inputs_of(samples: Sequence[Sample]) -> dict[str, Any]:
    """Those inputs of a `Context` that need no model."""
    return {
        'frames': [frame for sample in samples for frame in sample.frames],
        'clips': [Clip(s.frames, i, s.origin) for s in samples for i in range(len(s.frames))],
        'questions': [sample.question for sample in samples for _ in sample.frames],
        'fields': [sample.fields for sample in samples for _ in sample.frames],
    }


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
    pictures: Pictures = field(default_factory=Pictures)
    """`images` and `render` look here before they render a frame themselves."""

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

    def images(
        self, size: int | tuple[int, int] | None = None, rendering: Rendering | None = None
    ) -> Tensor:
        """The frames as (F, 3, H, W) on the device, from 0 to 1.

        Args:
            size: A square's side or (height, width), and by default the encoder's own.
            rendering: What to make of each frame, in place of the encoder's view at `size`.
        """
        pictures = self.render(rendering or InView(self.view, size))
        return torch.stack(pictures).permute(0, 3, 1, 2) / 255

    def render(self, rendering: Rendering) -> list[Any]:
        """Each frame's picture, with its arrays as tensors on the device."""
        pictures = [self.pictures.of(frame, rendering) for frame in self.frames]
        return tree_map_only(Tensor, lambda tensor: to_device(tensor, self.device), pictures)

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
