"""`hopmm data generate`: true and balanced questions from annotations. It imports no torch."""

from hopmm.apis.questions import kinds  # noqa: F401 (it registers them)
from hopmm.apis.questions.facts import Fact, in_every_frame
from hopmm.apis.questions.generating import generate_questions
from hopmm.apis.questions.truth import FrameTruth, Thing

__all__ = ['Fact', 'FrameTruth', 'Thing', 'generate_questions', 'in_every_frame']
