"""The `closeranks` command."""
