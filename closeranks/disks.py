from __future__ import annotations

import shutil
from pathlib import Path

RESERVE, RESERVED_SHARE = 1 << 30, 0.05


def is_nearly_full(folder: Path | str) -> bool:
    """Logs and metrics stop here, and leave the rest of the disk to checkpoints, outputs and the database."""
    usage = shutil.disk_usage(folder)
    return usage.free < min(RESERVE, RESERVED_SHARE * usage.total)
