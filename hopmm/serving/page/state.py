"""What a visit holds, which outlasts a lost connection and a restart.

The browser keeps the conversation. The files are in an `UploadStore`, since Gradio deletes its own
copies when it stops.
"""

import asyncio
import re
import secrets
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from hopmm.analysis.explanation import Explanation
from hopmm.structures import Frame
from hopmm.visualization.pictures import base64_jpeg, captions_of

KEEP_SECONDS = 3600
SWEEP_SECONDS = 600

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


class UploadList(BaseModel):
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


class UploadStore:
    """Keeps each file under its own name, in a folder named by a token that cannot be guessed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, name: str, content: bytes) -> str:
        """Returns the file's token."""
        folder = self.folder / secrets.token_hex(16)
        folder.mkdir(0o700, parents=True)
        (folder / name).write_bytes(content)
        return folder.name

    def find(self, token: str) -> Path | None:
        """Returns the file and renews its lifetime, or returns None if it has expired."""
        if not re.fullmatch('[0-9a-f]{32}', token):  # it comes from the browser
            return None
        path = next((self.folder / token).glob('*'), None)
        if path:
            path.parent.touch()
        return path

    def sweep(self) -> None:
        for folder in self.folder.glob('*'):
            with suppress(FileNotFoundError):  # another server may sweep the same folder
                if folder.stat().st_mtime < time.time() - KEEP_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)

    @asynccontextmanager
    async def sweeping(self) -> AsyncIterator[None]:
        async def repeat() -> None:
            while True:
                await asyncio.to_thread(self.sweep)
                await asyncio.sleep(SWEEP_SECONDS)

        task = asyncio.create_task(repeat())
        try:
            yield
        finally:
            task.cancel()
