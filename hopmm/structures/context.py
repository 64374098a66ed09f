from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hopmm.errors import UserError
from hopmm.media.frame import Frame
from hopmm.readers.rows import column_name
from hopmm.structures.sample import Clip, Sample
from hopmm.structures.tokens import Tokens, to_device
from hopmm.structures.view import InView, Pictures, Rendering, View

READABLE = ('frames', 'clips', 'visual', 'questions', 'question_embeddings', 'fields')


def _without_an_llm(texts: Sequence[str]) -> Any:
    raise UserError('only a model with an LLM can embed texts or count their tokens')


def select_columns(fields: Mapping[str, Any], columns: Collection[str] | None) -> Mapping[str, Any]:
    """Picks `columns` from a row, ignoring case and spacing in their names. None picks all."""
    if columns is None:
        return fields
    spellings = {column_name(str(key)): key for key in fields}
    keys = {name: name if name in fields else spellings.get(column_name(name)) for name in columns}
    return {name: fields[key] for name, key in keys.items() if key is not None}


def inputs_of(samples: Sequence[Sample], view: View) -> dict[str, Any]:
    """Collects the inputs of a `Context` that need no model."""
    rows = [(sample, *row) for sample in samples for row in view.rows_of(sample).items()]
    return {
        'frames': [frame for _, _, frame in rows],
        'clips': [Clip(sample.frames, position, sample.origin) for sample, position, _ in rows],
        'questions': [sample.question for sample, _, _ in rows],
        'fields': [sample.fields for sample, _, _ in rows],
    }


@dataclass(frozen=True)
class Context:
    """The inputs of an encoder or a hint, with one row for each of the batch's F frames.

    A part can read only the inputs that its `reads` names: `frames`, `clips`, `visual`,
    `questions`, `question_embeddings` or `fields`. Reading another raises `UserError`. A context
    never holds answers or the conversation's other turns. `HoP` builds the context, so build one
    yourself only to test a part.

    Examples:
        >>> import torch
        >>> from hopmm.structures import Context, Frame, View
        >>> view = View('pad', size=64, patch_size=8)
        >>> inputs = dict(frames=[Frame.blank()] * 2, fields=[dict(speed=30)] * 2)
        >>> context = Context(view, torch.device('cpu'), inputs)
        >>> context.images(32).shape
        torch.Size([2, 3, 32, 32])
        >>> context.fields[0]
        {'speed': 30}
    """

    view: View
    """How the encoder fits a frame to its input."""
    device: torch.device
    """The model's device."""
    inputs: Mapping[str, Any]
    """The readable inputs by name. Use the properties of the same names to read them."""
    reader: str = 'this part'
    """The name of the part that gets this context, for error messages."""
    embed_texts: Callable[[Sequence[str]], Tokens] = _without_an_llm
    """Looks texts up in the LLM's input embeddings. These may train, so avoid it in `extract`."""
    count_tokens: Callable[[str], int] = _without_an_llm
    """Counts a text's tokens with the LLM's tokenizer."""
    pictures: Pictures = field(default_factory=Pictures)
    """Frames that were resized ahead of time. `images` and `render` look here first."""

    @property
    def frames(self) -> Sequence[Frame]:
        """The frames of all samples, in order. Of two that a base merges, only the later."""
        return self._read('frames')

    @property
    def clips(self) -> Sequence[Clip]:
        """For each frame, all the frames of its sample and its position among them."""
        return self._read('clips')

    @property
    def visual(self) -> Tokens:
        """The encoder's tokens, which the paper calls P. Only hints can read them."""
        return self._read('visual')

    @property
    def questions(self) -> Sequence[str]:
        """For each frame, its sample's question."""
        return self._read('questions')

    @property
    def question_embeddings(self) -> Tokens:
        """For each frame, the LLM's input embeddings of its question, `(F, T, D)`.

        The embeddings may train, so `extract` cannot read them.
        """
        return self._read('question_embeddings')

    @property
    def fields(self) -> Sequence[Mapping[str, Any]]:
        """For each frame, its sample's other columns. `reads_columns` limits which ones."""
        return self._read('fields')

    def images(
        self, size: int | tuple[int, int] | None = None, rendering: Rendering | None = None
    ) -> Tensor:
        """Returns the frames as one batch of images, in the encoder's view by default.

        Args:
            size: The side of a square, or (height, width). By default, the encoder's input size.
            rendering: A function from a frame to a uint8 `(H, W, 3)` array, which replaces the
                encoder's view and `size`.

        Returns:
            RGB images from 0 to 1, `(F, 3, H, W)`, on the model's device.
        """
        pictures = self.render(rendering or InView(self.view, size))
        return torch.stack(pictures).permute(0, 3, 1, 2) / 255

    def render(self, rendering: Rendering) -> list[Any]:
        """Applies a rendering to each frame, without stacking or rescaling the results.

        Args:
            rendering: A function from a frame to an array, or to a dict that holds arrays.

        Returns:
            One result for each frame, with its arrays as tensors on the model's device.
        """
        pictures = [self.pictures.of(frame, rendering) for frame in self.frames]
        return tree_map_only(Tensor, lambda tensor: to_device(tensor, self.device), pictures)

    def rows_by_clip(self) -> list[range]:
        """Returns the rows of each clip. It reads `clips`."""
        ends = [row + 1 for row, clip in enumerate(self.clips) if clip.is_last]
        return list(map(range, [0, *ends], ends))

    def adding(self, **inputs: Any) -> 'Context':
        """Returns a copy with further inputs."""
        return replace(self, inputs={**self.inputs, **inputs})

    def only(
        self, names: Collection[str], reader: str, columns: Collection[str] | None = None
    ) -> 'Context':
        """Returns a copy for `reader`, with only the named inputs and columns."""
        kept = {name: value for name, value in self.inputs.items() if name in names}
        if 'fields' in kept:
            kept['fields'] = [select_columns(row, columns) for row in kept['fields']]
        return replace(self, inputs=kept, reader=reader)

    def take(self, rows: Sequence[int]) -> 'Context':
        """Returns a copy with only the given rows, in that order."""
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
