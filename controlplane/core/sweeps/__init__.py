"""Sweeps: reading the file, the points that it asks for, and what to do next. docs/sweeps.md is the manual."""
