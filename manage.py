#!/usr/bin/env python
"""Django's own commands, on the home that CLOSERANKS_HOME names."""

import sys

from django.core.management import execute_from_command_line

from controlplane.boot import configure

if __name__ == "__main__":
    configure()
    execute_from_command_line(sys.argv)
