"""Pure decisions: no I/O, no ORM and no clock."""
