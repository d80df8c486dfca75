"""A package, so that its hosts are removed when its last test ends."""
