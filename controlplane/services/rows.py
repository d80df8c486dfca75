from typing import Any

from django.db.models import Model


def write(row: Model, **fields: Any) -> bool:
    """Save only what differs, so that the fields which the web server writes are never overwritten."""
    changed = {name: value for name, value in fields.items() if getattr(row, name) != value}
    for name, value in changed.items():
        setattr(row, name, value)
    if changed:
        row.save(update_fields=changed)
    return bool(changed)
