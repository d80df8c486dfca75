"""The recovery protocol as a state machine with no I/O. docs/architecture.md explains it."""
