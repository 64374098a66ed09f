import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from hopmm.models import Hint
from hopmm.registry import HINTS
from hopmm.structures import Clip, Context, Features, Tokens, View
from hopmm.structures.tokens import flatten_maps

_SIZE = 256  # the side of the image on which the flow is computed


@HINTS.register_module()
class MotionHint(Hint):
    """Makes one token per grid cell, from the optical flow since this camera's previous frame.

    A camera's first frame gives no tokens.

    Args:
        cells: The number of cells along each side.
        width: The width of the tokens.
    """

    reads = ('clips',)

    def __init__(self, cells: int = 8, width: int = 64) -> None:
        super().__init__()
        self.cells = cells
        self.out_width = width
        self.embed = nn.Sequential(nn.Linear(3, width), nn.GELU(), nn.Linear(width, width))
        self.places = nn.Parameter(0.1 * torch.randn(cells * cells, width))

    def extract(self, context: Context) -> Features:
        flows = [_flow(clip, context.view) for clip in context.clips]
        known = torch.tensor([flow is not None for flow in flows])
        maps = torch.stack([torch.zeros(2, _SIZE, _SIZE) if f is None else f for f in flows])
        # Add the magnitude, because opposite motions within a cell cancel out in the mean flow.
        maps = torch.cat([maps, maps.norm(dim=1, keepdim=True)], dim=1)
        return {'motion': flatten_maps(adaptive_avg_pool2d(maps, self.cells)), 'known': known}

    def forward(self, features: Features, context: Context) -> Tokens:
        motion = features['motion'].asinh().to(self.places.dtype)  # compresses large flows
        values = self.embed(motion) + self.places
        mask = features['known'][:, None].expand(values.shape[:2])
        return Tokens(values, mask, [(self.cells, self.cells)] * len(values))


def _flow(clip: Clip, view: View) -> Tensor | None:
    """Returns the `(2, H, W)` flow to the right and down, in percent of the view per second."""
    frame = clip.frames[clip.position]
    earlier = [other for other in clip.frames[: clip.position] if other.camera == frame.camera]
    if not earlier:
        return None
    now, before = (np.asarray(view.render(f, _SIZE).convert('L')) for f in (frame, earlier[-1]))
    # The flow is computed backwards in time, so that it is aligned with this frame's pixels.
    finder = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    back = finder.calc(now, before, np.zeros((_SIZE, _SIZE, 2), np.float32))
    then = earlier[-1].time
    seconds = 1 if frame.time is None or then is None else (frame.time - then) or 1
    return torch.from_numpy(back).permute(2, 0, 1) * -100 / _SIZE / seconds
