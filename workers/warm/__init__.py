"""Warm starts. This package runs in the user's interpreter, under the name `_closeranks_warm`.

The other name keeps `workers` free for the user's own modules, and is why imports in here are relative.
"""
