"""The built-in `kmeans`. docs/kmeans.md is its manual."""

from workers.workloads.kmeans.program import main

__all__ = ["main"]
