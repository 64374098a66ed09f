from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from mmengine.evaluator import BaseMetric

from hopmm.registry import METRICS


@METRICS.register_module()
class AffinityMetric(BaseMetric):
    """How well an `AffinityDistiller`'s decoder matches its teacher, as means over the frames.

    `cosine` compares a patch's two tokens. `map_correlation` is Pearson's r between its two
    similarity maps, which hold its cosine with each other patch.
    """

    def __init__(self, prefix: str | None = None) -> None:
        super().__init__(prefix=prefix)

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        self.results += [sample['frames'] for sample in data_samples]

    def compute_metrics(self, results: list[list[dict[str, float]]]) -> dict[str, float]:
        frames = [frame for clip in results for frame in clip]
        return {name: fmean(frame[name] for frame in frames) for name in frames[0]}
