"""The one reader of the built-in programs: a rank's contiguous share of a table of numbers, or of ratings."""

import os

# Loading Arrow would otherwise start a thread, and a template must have none when it forks.
os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")

from workers.workloads.tables.ratings import Coded, Ids, Ratings, merge_ids, read_ratings
from workers.workloads.tables.reading import read_share
from workers.workloads.tables.share import Floats, Hints, Share, TableError

__all__ = [
    "Coded",
    "Floats",
    "Hints",
    "Ids",
    "Ratings",
    "Share",
    "TableError",
    "merge_ids",
    "read_ratings",
    "read_share",
]
