from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Self, TypeVar

from asgiref.sync import sync_to_async
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from django.utils.http import content_disposition_header
from ninja import Schema
from ninja.params.functions import Header
from pydantic import Field, ValidationInfo, model_validator

from controlplane.models import Job
from controlplane.services import paging
from controlplane.services.errors import Refusal, invalid

M = TypeVar("M", bound=Model)

Id = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Limit = Annotated[int, Field(ge=1, le=10_000)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Key = Annotated[str, Field(max_length=100, pattern="^[^\\x00]*$")]
Text = Annotated[str, Field(max_length=200, pattern="^[^\\x00]*$")]
KEY_HEADER = Header("", alias="Idempotency-Key", description="A repeat returns what the first request made.")


def find(rows: QuerySet[M], what: str, **lookup: Any) -> M:
    found = rows.filter(**lookup).first()
    if found is None:
        raise Refusal(404, f"there is no {what}")
    return found


def find_job(id: int) -> Job:
    return find(Job.objects.select_related("owner"), f"job {id}", id=id)


class Filters(Schema):
    """A whole query. It refuses a name that it does not know, since a misspelt filter would let everything through."""

    @model_validator(mode="after")
    def _refuse_others(self, info: ValidationInfo) -> Self:
        known = sorted(field.alias or name for name, field in type(self).model_fields.items())
        for name in info.context["request"].GET if info.context else ():
            if name not in known:
                raise invalid(name, f"this route takes no {name!r}, only {', '.join(known)}")
        return self


class Paging(Filters):
    """A list's query. Extend it with the list's filters."""

    cursor: str = Field("", max_length=2000, description="From the `Link` header of the page before.")
    limit: int = Field(100, ge=1, le=1000)


def paged(request: HttpRequest, response: HttpResponse, rows: QuerySet[M], wish: Paging, order: str = "-id") -> list[M]:
    found = paging.page(rows, wish.cursor, wish.limit, order)
    link_next(request, response, found.cursor)
    return found.rows


def link_next(request: HttpRequest, response: HttpResponse, cursor: str | None) -> None:
    if cursor is not None:
        query = request.GET.copy()
        query["cursor"] = cursor
        response["Link"] = f'<{request.build_absolute_uri("?" + query.urlencode())}>; rel="next"'


def given(**filters: object) -> dict[str, object]:
    """The filters that the request has set, for `QuerySet.filter`."""
    return {lookup: value for lookup, value in filters.items() if value is not None}


def download(pieces: Iterator[bytes], name: str) -> StreamingHttpResponse:
    """Under ASGI, Django would read a plain iterator whole before it sent a byte."""

    async def read() -> AsyncIterator[bytes]:
        while piece := await sync_to_async(lambda: next(pieces, b""))():
            yield piece

    disposition = content_disposition_header(True, "".join(filter(str.isprintable, name))) or "attachment"
    return StreamingHttpResponse(read(), "application/octet-stream", headers={"Content-Disposition": disposition})
