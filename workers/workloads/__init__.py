"""Built-in programs, written against the public closeranks API like any user's."""
