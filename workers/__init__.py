"""What runs on a node: the Celery worker, and the supervisor that owns the ranks."""
