from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torchvision.ops import box_convert

from hopmm.errors import UserError, require_positive_int
from hopmm.models.hints.base import Hint
from hopmm.models.pretrained.modules import pretrained_parts
from hopmm.structures import Context, Features, FittedInBox, Region, Tokens


class QueryHint(Hint):
    """The most confident queries of a DETR-like model. Write `find_queries`.

    Args:
        top_k: How many queries to keep.
        label_embedding: Adds a learnt embedding of each query's label to it.
    """

    def __init__(
        self, num_queries: int, width: int, num_labels: int, top_k: int, label_embedding: bool
    ) -> None:
        super().__init__()
        require_positive_int('top_k', top_k)
        if top_k > num_queries:
            raise UserError(f'top_k is {top_k}, and the teacher has {num_queries} queries')
        self.top_k = top_k
        self.out_width = width
        self.label_embedding = nn.Embedding(num_labels, width) if label_embedding else None

    def find_queries(self, context: Context) -> tuple[Tensor, Tensor]:
        """Queries (frames, queries, width), and each one's probability of each label."""
        raise NotImplementedError

    def name_labels(self) -> Sequence[str]:
        """As far as they are known."""
        return ()

    def shapes_in(self, output: Any) -> Tensor | None:
        """From the model's output: its queries' boxes, as centre and size, or their masks' logits.

        Models give them last, and some for each layer, as (layers, frames, queries, 4).
        """
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        shapes = tensors[-1]
        return shapes[-1] if shapes.ndim == 5 or shapes.shape[3:] == (4,) else shapes

    def find_regions(self, context: Context) -> list[Region]:
        models, outputs = list(pretrained_parts(self).values()), list[Any]()
        if len(models) != 1:
            return []
        with models[0].register_forward_hook(lambda _, __, output: outputs.append(output)):
            confidence, labels = self.find_queries(context)[1][0].max(-1)
        shapes, names = self.shapes_in(outputs[-1]) if outputs else None, self.name_labels()
        if shapes is None or (shapes.ndim != 4 and shapes.shape[-1] != 4):
            return []
        regions = []
        for query in confidence.topk(self.top_k).indices:
            label, shape = int(labels[query]), shapes[0, query].float().cpu()
            name = names[label] if label < len(names) else f'label {label}'
            box = tuple(box_convert(shape, 'cxcywh', 'xyxy').tolist()) if shape.ndim == 1 else None
            mask = None if box else shape.sigmoid().numpy()
            regions.append(Region(name, float(confidence[query]), box, mask))
        return regions

    def extract(self, context: Context) -> Features:
        queries, probabilities = self.find_queries(context)
        confidence, labels = probabilities.max(-1)
        best = confidence.topk(self.top_k).indices
        return {
            'queries': queries.take_along_dim(best[..., None], dim=1),
            'labels': labels.take_along_dim(best, dim=1),
        }

    def forward(self, features: Features, context: Context) -> Tokens:
        if self.label_embedding is None:
            return Tokens.dense(features['queries'])
        return Tokens.dense(features['queries'] + self.label_embedding(features['labels']))


def check_box(image_size: Sequence[int]) -> Sequence[int]:
    if not isinstance(image_size, Sequence) or len(image_size) != 2:
        raise UserError(f'image_size must be (height, width), not {image_size!r}')
    return image_size


def fitted_images(context: Context, box: Sequence[int], multiple: int) -> Tensor:
    """Queries form no grid, so their model sees the whole frame, with its aspect kept, in `box`."""
    return context.images(rendering=FittedInBox(tuple(box), multiple))
