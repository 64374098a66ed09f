from collections.abc import Sequence

from PIL import Image
from torch import Tensor, nn

from hopmm.errors import UserError, require_positive_int
from hopmm.models.hints.base import Hint
from hopmm.structures import Context, Features, Tokens
from hopmm.structures.view import stack_images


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
    images = [Image.fromarray(frame.pixels) for frame in context.frames]
    scale = min(box[0] / images[0].height, box[1] / images[0].width)
    width, height = (max(round(side * scale / multiple), 1) * multiple for side in images[0].size)
    resized = [image.resize((width, height), Image.Resampling.BILINEAR) for image in images]
    return stack_images(resized, context.device)
