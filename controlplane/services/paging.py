"""Long lists, a page at a time. A cursor names the last row seen, so rows that come and go shift no page."""

import base64
import json
from typing import Generic, NamedTuple, TypeVar

from django.core.exceptions import ValidationError
from django.db.models import F, Model, Q, QuerySet

from controlplane.services.errors import invalid

M = TypeVar("M", bound=Model)


class Page(NamedTuple, Generic[M]):
    rows: list[M]
    cursor: str | None  # of the next page, if there is one


def page(rows: QuerySet[M], cursor: str, limit: int, order: str = "-id") -> Page[M]:
    """`order` is a field or an annotation, with a minus for descending. Ids break ties, and nulls come last."""
    field, descending = order.removeprefix("-"), order.startswith("-")
    ordering = [F("id").desc() if descending else F("id").asc()]
    if field != "id":
        ordering.insert(0, F(field).desc(nulls_last=True) if descending else F(field).asc(nulls_last=True))
    if cursor:
        try:
            rows = rows.filter(_after(cursor, field, "lt" if descending else "gt"))
        except (ValueError, TypeError, OverflowError, RecursionError, ValidationError):
            raise invalid("cursor", "that is not a cursor of this list") from None
    found = list(rows.order_by(*ordering)[: limit + 1])
    if len(found) <= limit:
        return Page(found, None)
    last = found[limit - 1]
    place = json.dumps([getattr(last, field), last.pk], default=str)
    return Page(found[:limit], base64.urlsafe_b64encode(place.encode()).decode().rstrip("="))


def _after(cursor: str, field: str, beyond: str) -> Q:
    value, id = json.loads(base64.urlsafe_b64decode(cursor + "=="))
    if isinstance(value, list | dict) or b"\0" in str(value).encode():
        raise ValueError
    later_id = Q(**{f"id__{beyond}": int(id)})
    if field == "id":
        return later_id
    missing = Q(**{f"{field}__isnull": True})
    if value is None:
        return missing & later_id
    return Q(**{f"{field}__{beyond}": value}) | (Q(**{field: value}) & later_id) | missing
