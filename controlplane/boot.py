"""What each server process does first."""

import os

import django

from controlplane.home import Home


def configure() -> Home:
    home = Home()
    home.prepare()
    os.environ["DJANGO_SETTINGS_MODULE"] = "controlplane.settings"
    django.setup()
    return home


def migrate(home: Home) -> None:
    """Whichever process comes first migrates, and the others wait for it."""
    from django.db import connection
    from django.db.migrations.executor import MigrationExecutor

    from controlplane.services import accounts

    with home.lock("migrating"):
        executor = MigrationExecutor(connection)
        if executor.loader.applied_migrations.keys() - executor.loader.disk_migrations.keys():
            raise SystemExit(f"Error: the database of {home.path} was written by a newer Closeranks.")
        if executor.migration_plan(executor.loader.graph.leaf_nodes()):
            from django.core.management import call_command

            call_command("migrate", verbosity=0, skip_checks=True)
        accounts.seed(home.secrets)
