"""The visitors' files, which outlast a restart. Gradio would delete its own when it stops."""

import asyncio
import re
import secrets
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

KEEP_SECONDS = 3600
SWEEP_SECONDS = 600


class UploadStore:
    """Keeps each file in a folder named by a token that cannot be guessed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, content: bytes) -> str:
        """Returns the file's token."""
        folder = self.folder / secrets.token_hex(16)
        folder.mkdir(0o700, parents=True)
        (folder / 'upload').write_bytes(content)
        return folder.name

    def find(self, token: str) -> Path | None:
        """Returns the file and renews its lifetime, or returns None if it has expired."""
        if not re.fullmatch('[0-9a-f]{32}', token):  # it comes from the browser
            return None
        path = self.folder / token / 'upload'
        if not path.is_file():
            return None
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
