"""Django's PostgreSQL back end, quicker to come back after a restart of the database."""

from typing import Any

import psycopg
from django.db.backends.postgresql import base

MIGRATION_LOCK = int.from_bytes(b"closerk")  # any number that other programs are unlikely to choose


class DatabaseWrapper(base.DatabaseWrapper):
    def get_new_connection(self, conn_params: Any) -> Any:
        """A restart leaves the pool full of dead connections. Its own check sleeps after each, twice as long."""
        while True:
            connection = super().get_new_connection(conn_params)
            try:
                connection.execute("")
            except psycopg.OperationalError:
                self.pool.putconn(connection)
            else:
                return connection

    def lock_migrations(self) -> psycopg.Connection[Any]:
        """Held until it is closed. Not from the pool, which would report any failure to connect as a time-out."""
        with self.wrap_database_errors:
            connection = psycopg.connect(**self.get_connection_params(), autocommit=True)
            connection.execute("SELECT pg_advisory_lock(%s)", [MIGRATION_LOCK])
        return connection
