from hopmm.models.hints.base import Hint
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, Tokens


@HINTS.register_module()
class LLMQuestion(Hint):
    """The LLM's input embeddings of the question's tokens."""

    reads = ('question_embeddings',)

    def __init__(self, text_width: int) -> None:
        super().__init__()
        self.out_width = text_width

    def forward(self, features: Features, context: Context) -> Tokens:
        return context.question_embeddings
