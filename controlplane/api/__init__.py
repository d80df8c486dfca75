"""The REST API: a thin way in to the services."""
