from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, TypeVar

from asgiref.sync import sync_to_async
from django.db import connection
from django.db.models import Model, QuerySet
from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header
from pydantic import Field

from controlplane.services.errors import Refusal

M = TypeVar("M", bound=Model)

Id = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Limit = Annotated[int, Field(ge=1, le=10_000)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Text = Annotated[str, Field(max_length=200, pattern="^[^\\x00]*$")]


def find(rows: QuerySet[M], what: str, **lookup: Any) -> M:
    found = rows.filter(**lookup).first()
    if found is None:
        raise Refusal(404, f"there is no {what}")
    return found


def page(rows: QuerySet[M], before: int | None, limit: int) -> QuerySet[M]:
    """Newest first. The id of the last row is the next page's `before`."""
    return (rows if before is None else rows.filter(pk__lt=before)).order_by("-pk")[:limit]


def download(pieces: Iterator[bytes], name: str) -> StreamingHttpResponse:
    """Under ASGI, Django would read a plain iterator whole before it sent a byte."""

    async def read() -> AsyncIterator[bytes]:
        while piece := await sync_to_async(lambda: next(pieces, b""))():
            yield piece

    connection.close()  # or slow downloads would hold all of PostgreSQL's pool
    disposition = content_disposition_header(True, "".join(filter(str.isprintable, name))) or "attachment"
    return StreamingHttpResponse(read(), "application/octet-stream", headers={"Content-Disposition": disposition})
