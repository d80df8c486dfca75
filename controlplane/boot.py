"""What each server process does first."""

import os
from contextlib import AbstractContextManager

import django

from closeranks.errors import Error
from closeranks.home import Home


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

    from controlplane.models import Token
    from controlplane.services import accounts

    with _lock(home):
        executor = MigrationExecutor(connection)
        if executor.loader.applied_migrations.keys() - executor.loader.disk_migrations.keys():
            raise Error(f"the database of {home.path} was written by a newer Closeranks.")
        if executor.migration_plan(executor.loader.graph.leaf_nodes()):
            from django.core.management import call_command

            call_command("migrate", verbosity=0, skip_checks=True)
        accounts.seed(home.secrets)
    # With other secrets, this home's reconciler would depose the rightful one and find none of its nodes.
    if not Token.objects.filter(digest=accounts.digest(home.secrets.admin_token)).exists():
        raise Error(f"the database belongs to another home. Use that home, or copy its secrets to {home.secrets_file}.")


def _lock(home: Home) -> AbstractContextManager[object]:
    """PostgreSQL's is in the database, since its users may be on several machines."""
    from django.db import OperationalError, connection

    if connection.vendor == "sqlite":
        return home.lock("migrating")
    try:
        return connection.lock_migrations()  # type: ignore[attr-defined, no-any-return]
    except OperationalError as error:
        raise Error(f"cannot open the database: {str(error).splitlines()[0]}") from None
