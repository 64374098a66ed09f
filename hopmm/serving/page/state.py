"""What a visit holds. The browser keeps it, so it outlasts a lost connection and a restart."""

from pydantic import BaseModel

from hopmm.analysis.explanation import Explanation
from hopmm.structures import Frame
from hopmm.visualization.frames import base64_jpeg, captions_of

_THUMBNAIL = (192, 144)


class Thumbnail(BaseModel):
    name: str
    jpeg: str
    """In base64."""

    @classmethod
    def of(cls, frame: Frame, name: str) -> 'Thumbnail':
        return cls(name=name, jpeg=base64_jpeg(frame, _THUMBNAIL))


class Upload(BaseModel):
    token: str
    """The file's, in the `UploadStore`."""
    thumbnail: Thumbnail


class Clip(BaseModel):
    uploads: list[Upload] = []
    is_example: bool = False


class Turn(BaseModel):
    question: str
    answer: str
    without_hints: str | None
    """The answer with the hints masked. None for a model that has no hints."""
    probabilities: dict[str, float]
    is_cut: bool

    @classmethod
    def of(cls, seen: Explanation) -> 'Turn':
        return cls(
            question=seen.question,
            answer=seen.answer,
            without_hints=seen.answers['without hints'] if len(seen.answers) > 1 else None,
            probabilities=seen.probabilities,
            is_cut=seen.finish_reason == 'length',
        )


class Conversation(BaseModel):
    subject: list[str] = []
    """The files' tokens, cameras and times. A question about any others starts a new one."""
    frames: list[Thumbnail] = []
    turns: list[Turn] = []

    def add(self, seen: Explanation, names: list[str]) -> None:
        """`names` has one for each frame, or one video's."""
        frames = [shown.frame for shown in seen.frames]
        self.frames = list(map(Thumbnail.of, frames, captions_of(frames, names)))
        self.turns.append(Turn.of(seen))
