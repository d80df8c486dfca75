"""How messages get from one rank to another: shared memory, direct links or Redis."""
