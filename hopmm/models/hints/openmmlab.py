"""The Semantic hint from a DETR-like model of mmdet or mmsegmentation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from mmengine.structures import BaseDataElement
from torch import Tensor, nn

from hopmm.errors import UserError
from hopmm.models.hints.queries import QueryHint, check_box, fitted_images
from hopmm.models.pretrained.openmmlab import ToolboxModel, read_model_config
from hopmm.registry import HINTS
from hopmm.structures import Context, FittedInBox, Rendering, View

_STRIDE = 32


@HINTS.register_module()
class OpenMMLabSemantic(QueryHint):
    """The Semantic hint from a query-based model of mmdet or mmsegmentation.

    It takes DETR, Deformable DETR, DINO, MaskFormer, Mask2Former and other models whose queries end
    in a linear classifier.

    Args:
        architecture: The model's config, with a type such as `mmdet.DINO`; or its config file, such
            as `mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py`.
        pretrained: The model's `.pth` file. None gives random weights.
        top_k: How many of the most confident queries to keep for each frame.
        image_size: The (height, width) that a frame is scaled to fit, with its aspect ratio kept.
        label_embedding: Whether to add a learnt embedding of each query's label to the query.
    """

    def __init__(
        self,
        architecture: Mapping | str,
        pretrained: str | None,
        top_k: int = 16,
        image_size: Sequence[int] = (800, 1333),
        label_embedding: bool = True,
    ) -> None:
        teacher = _QueryModel(read_model_config(architecture), pretrained)
        queries = QueryRecorder(teacher.model)
        super().__init__(queries.count, queries.width, queries.labels, top_k, label_embedding)
        self.teacher, self.queries = teacher, queries
        self.image_size = check_box(image_size)

    def name_labels(self) -> Sequence[str]:
        return self.teacher.read_classes()

    def renderings(self, view: View) -> Sequence[Rendering]:
        return [FittedInBox(tuple(self.image_size), _STRIDE)]

    def find_queries(self, context: Context) -> tuple[Tensor, Tensor]:
        return self.queries.record(self.teacher, fitted_images(context, self.image_size, _STRIDE))


class _QueryModel(ToolboxModel):
    def forward(self, images: Tensor) -> Any:
        """Runs the model, normalising as its own preprocessor does for BGR from 0 to 255."""
        self.require_loaded()
        settings = self.model.data_preprocessor
        to_rgb = any(getattr(settings, f'{x}channel_conversion', False) for x in ('', '_'))
        pixels = 255 * (images if to_rgb else images.flip(1))
        if hasattr(settings, 'mean'):
            pixels = (pixels - settings.mean) / settings.std
        samples = blank_samples(pixels)
        if hasattr(self.model, 'decode_head'):  # mmseg's `tensor` mode leaves out the samples
            return self.model.decode_head(self.model.extract_feat(pixels), samples)
        return self.model(pixels, samples, mode='tensor')


class QueryRecorder:
    """Hooks the last layer's queries and class scores, since these models return no queries."""

    def __init__(self, model: nn.Module) -> None:
        modules: list[Any] = list(model.modules())
        names = ('cls_embed', 'fc_cls', 'cls_branches')
        found = [(m, getattr(m, name)) for m in modules for name in names if hasattr(m, name)]
        counts = [m.num_queries for m in modules if hasattr(m, 'num_queries')]
        head, classifier = found[0] if found else (None, None)
        self.classifiers: list[Any] = (
            list(classifier) if isinstance(classifier, nn.ModuleList) else [classifier]
        )
        last = self.classifiers[-1]
        if head is None or not counts or not isinstance(last, nn.Linear):
            raise UserError(f'{type(model).__name__} has no queries with a linear classifier')
        self.count, self.width, self.labels = counts[0], last.in_features, head.num_classes
        # A mask head's queries are taken before its last norm, as transformers gives them.
        self.norm = getattr(getattr(head, 'transformer_decoder', None), 'post_norm', None)

    def record(self, run: Callable, *inputs: Any) -> tuple[Tensor, Tensor]:
        """Calls `run(*inputs)`, and returns the queries and scores as `find_queries` does."""
        classified, normed = [], []
        with ExitStack() as hooks:
            for layer in self.classifiers:
                hook = layer.register_forward_hook(lambda _, x, y: classified.append((x[0], y)))
                hooks.enter_context(hook)
            if self.norm is not None:
                hook = self.norm.register_forward_pre_hook(lambda _, x: normed.append(x[0]))
                hooks.enter_context(hook)
            run(*inputs)
        # Some heads classify all layers' queries at once.
        queries, logits = (x[-1] if x.ndim == 4 else x for x in classified[-1])
        has_no_object = logits.shape[-1] > self.labels
        scores = logits.float().softmax(-1)[..., :-1] if has_no_object else logits.float().sigmoid()
        return normed[-1] if normed else queries, scores


def blank_samples(inputs: Tensor) -> list[BaseDataElement]:
    """Makes the OpenMMLab data samples for a batch that has no padding and no labels."""
    shape = tuple(inputs.shape[2:])
    sizes = {'img_shape': shape, 'batch_input_shape': shape}
    return [BaseDataElement(metainfo=sizes) for _ in inputs]
