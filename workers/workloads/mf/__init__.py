"""The built-in `mf`: matrix factorisation by SGD, with the users in place and the items in rotation."""

from workers.workloads.mf.program import main

__all__ = ["main"]
