from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from mmengine.evaluator import BaseMetric

from hopmm.registry import METRICS


@METRICS.register_module()
class AffinityMetric(BaseMetric):
    """Measures how well an `AffinityDistiller`'s decoder matches its teacher.

    Both scores are means over the frames. `cosine` is the cosine similarity between the decoder's
    and the teacher's token for a patch. `map_correlation` is Pearson's r between their similarity
    maps, which hold a patch's cosine with every other patch.

    Args:
        prefix: A prefix for the scores' names.
    """

    def __init__(self, prefix: str | None = None) -> None:
        super().__init__(prefix=prefix)

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        self.results += [sample['frames'] for sample in data_samples]

    def compute_metrics(self, results: list[list[dict[str, float]]]) -> dict[str, float]:
        frames = [frame for clip in results for frame in clip]
        return {name: fmean(frame[name] for frame in frames) for name in frames[0]}
