"""A node's processors, accelerators and disk: finding them, and judging their health."""
