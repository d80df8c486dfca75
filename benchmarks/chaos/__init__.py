"""Real jobs under random faults, and a checker of what came of them. See docs/chaos.md."""
