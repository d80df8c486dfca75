"""What a page's address asks for."""

from typing import Annotated, TypeVar

import msgspec
from django.http import HttpRequest

from controlplane.services.errors import Refusal

Q = TypeVar("Q")

Number = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Text = Annotated[str, msgspec.Meta(max_length=200, pattern=r"\A[^\x00]*\Z")]


def query_of(request: HttpRequest, kind: type[Q]) -> Q:
    """A form sends its empty fields too, and those mean "any"."""
    try:
        return msgspec.convert(
            {name: it.strip() for name, it in request.GET.dict().items() if it.strip()}, kind, strict=False
        )
    except msgspec.ValidationError as error:
        name = str(error).rpartition("$.")[2].rstrip("`")
        raise Refusal(422, f"the address has a value for “{name}” that this page does not know") from None


def address_with(request: HttpRequest, cursor: str | None) -> str:
    query = request.GET.copy()
    query.pop("cursor", None)
    if cursor:
        query["cursor"] = cursor
    return f"{request.path}?{query.urlencode()}"


def neighbours(request: HttpRequest, next_cursor: str | None) -> dict[str, str]:
    """For the template `paging.html`."""
    return {
        "newest": address_with(request, None) if request.GET.get("cursor") else "",
        "older": address_with(request, next_cursor) if next_cursor else "",
    }
