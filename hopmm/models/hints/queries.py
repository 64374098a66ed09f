from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torchvision.ops import box_convert

from hopmm.errors import UserError, require_positive_int
from hopmm.models.hints.base import Hint
from hopmm.models.pretrained.modules import pretrained_parts
from hopmm.structures import Context, Features, Finding, FittedInBox, Tokens


class QueryHint(Hint):
    """The base class of Semantic hints: the most confident queries of a DETR-like model.

    Implement `find_queries`. Its top queries are cached, and only the label embedding trains.

    Args:
        num_queries: How many queries the model has.
        width: The width of a query, and so of the hint's tokens.
        num_labels: How many classes the model has, not counting "no object".
        top_k: How many of the most confident queries to keep for each frame.
        label_embedding: Whether to add a learnt embedding of each query's label to the query.

    Examples:
        >>> import torch
        >>> from hopmm.models import QueryHint
        >>> from hopmm.structures import Context, Frame, View
        >>> class RandomQueries(QueryHint):
        ...     def find_queries(self, context):
        ...         frames = len(context.frames)
        ...         return torch.randn(frames, 100, 32), torch.rand(frames, 100, 5)
        >>> hint = RandomQueries(100, width=32, num_labels=5, top_k=16, label_embedding=True)
        >>> context = Context(View('pad', 64, 8), torch.device('cpu'), {'frames': [Frame.blank()]})
        >>> hint(hint.extract(context), context).values.shape
        torch.Size([1, 16, 32])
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
        """Runs the frozen model on the context's F frames.

        Args:
            context: The inputs that `reads` declares.

        Returns:
            The queries, `(F, num_queries, width)`.
            Their class probabilities, `(F, num_queries, num_labels)`.
        """
        raise NotImplementedError

    def name_labels(self) -> Sequence[str]:
        """Returns the class names by class index, or none if they are unknown."""
        return ()

    def shapes_in(self, output: Any) -> Tensor | None:
        """Picks the queries' boxes or masks from the model's output, for `hopmm explain`.

        The default takes the output's last tensor. If that has an entry for each decoder layer, it
        takes the last layer's.

        Args:
            output: What the frozen model returned.

        Returns:
            Boxes as (cx, cy, w, h), `(F, num_queries, 4)`; or mask logits,
                `(F, num_queries, H, W)`; or None if there are neither.
        """
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        shapes = tensors[-1]
        return shapes[-1] if shapes.ndim == 5 or shapes.shape[3:] == (4,) else shapes

    def find_regions(self, context: Context) -> list[Finding]:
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
            regions.append(Finding(name, float(confidence[query]), box, mask))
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
    """Scales whole frames to fit `box`. Queries form no grid, so they need no aligned view."""
    return context.images(rendering=FittedInBox(tuple(box), multiple))
