import os
from pathlib import Path
from typing import Any

from django.core.files.storage import FileSystemStorage


class DurableStorage(FileSystemStorage):
    """A file is on the disk before the row that lists it, and a save that fails leaves nothing."""

    def save(self, name: str | None, content: Any, max_length: int | None = None) -> str:
        assert name is not None
        try:
            path = Path(self.path(saved := super().save(name, content, max_length)))
            for flushed in (path, path.parent):
                fd = os.open(flushed, os.O_RDONLY)
                try:
                    os.fsync(fd)
                finally:
                    os.close(fd)
        except BaseException:
            self.delete(name)
            raise
        return saved
