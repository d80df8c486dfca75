"""The Django project. Importing this package loads no Django, so that client commands start quickly."""
