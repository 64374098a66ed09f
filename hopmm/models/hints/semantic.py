from collections.abc import Mapping, Sequence

from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import normalize
from transformers import (
    DetrConfig,
    DetrForObjectDetection,
    Mask2FormerConfig,
    Mask2FormerForUniversalSegmentation,
)
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from hopmm.errors import UserError, require_positive_int
from hopmm.models.checkpoints.hub import read_architecture
from hopmm.models.checkpoints.pretrained import Backbone
from hopmm.models.hints.base import Hint
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, Frame, Tokens
from hopmm.structures.view import stack_images


class QuerySemantic(Hint):
    """The most confident queries of a DETR-like teacher, each plus an embedding of its label.

    Queries form no grid, so the teacher sees the whole frame with its aspect kept.

    Args:
        top_k: How many queries to keep.
        image_size: The (height, width) that a frame is scaled to fit.
    """

    size_multiple = 1

    def __init__(self, teacher: Backbone, top_k: int, image_size: Sequence[int]) -> None:
        super().__init__()
        config = teacher.model.config
        require_positive_int('top_k', top_k)
        if top_k > config.num_queries:
            raise UserError(f'top_k is {top_k}, and the teacher has {config.num_queries} queries')
        if not isinstance(image_size, Sequence) or len(image_size) != 2:
            raise UserError(f'image_size must be (height, width), not {image_size!r}')
        self.teacher = teacher
        self.top_k = top_k
        self.image_size = image_size
        self.out_width = config.hidden_size
        self.label_embedding = nn.Embedding(config.num_labels, self.out_width)

    def run_teacher(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Queries (frames, queries, width), and their class logits with "no object" last."""
        raise NotImplementedError

    def extract(self, context: Context) -> Features:
        images = stack_images([self._resize(frame) for frame in context.frames], context.device)
        pixels = normalize(images, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        queries, logits = self.run_teacher(pixels)
        confidence, labels = logits.float().softmax(-1)[..., :-1].max(-1)
        best = confidence.topk(self.top_k).indices
        return {
            'queries': queries.take_along_dim(best[..., None], dim=1),
            'labels': labels.take_along_dim(best, dim=1),
        }

    def forward(self, features: Features, context: Context) -> Tokens:
        return Tokens.dense(features['queries'] + self.label_embedding(features['labels']))

    def _resize(self, frame: Frame) -> Image.Image:
        image, step = Image.fromarray(frame.pixels), self.size_multiple
        scale = min(self.image_size[0] / image.height, self.image_size[1] / image.width)
        width, height = (max(round(side * scale / step), 1) * step for side in image.size)
        return image.resize((width, height), Image.Resampling.BILINEAR)


@HINTS.register_module()
class DETRSemantic(QuerySemantic):
    """Object queries from DETR."""

    def __init__(
        self,
        pretrained: str | None = 'facebook/detr-resnet-50',
        architecture: Mapping | None = None,
        top_k: int = 16,
        image_size: Sequence[int] = (800, 1333),
    ) -> None:
        settings = read_architecture(pretrained, architecture, families=('detr',))
        # Otherwise transformers 4 downloads an ImageNet ResNet, only to overwrite it.
        config = DetrConfig(**{**settings, 'use_pretrained_backbone': False})
        ignored = ['num_batches_tracked']
        teacher = Backbone(DetrForObjectDetection, config, pretrained, ignored=ignored)
        super().__init__(teacher, top_k, image_size)

    def run_teacher(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.teacher(pixel_values=pixels)
        return output.last_hidden_state, output.logits


@HINTS.register_module()
class Mask2FormerSemantic(QuerySemantic):
    """Mask queries from Mask2Former. Its stock 384 pixels would erase distant objects."""

    size_multiple = 32

    def __init__(
        self,
        pretrained: str | None = 'facebook/mask2former-swin-large-cityscapes-semantic',
        architecture: Mapping | None = None,
        top_k: int = 16,
        image_size: Sequence[int] = (512, 1024),
    ) -> None:
        settings = read_architecture(pretrained, architecture, families=('mask2former',))
        config = Mask2FormerConfig(**settings)
        ignored = ['relative_position_index', 'criterion.']
        teacher = Backbone(Mask2FormerForUniversalSegmentation, config, pretrained, ignored=ignored)
        super().__init__(teacher, top_k, image_size)

    def run_teacher(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.teacher(pixel_values=pixels)
        return output.transformer_decoder_last_hidden_state, output.class_queries_logits
