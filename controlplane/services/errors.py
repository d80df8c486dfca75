from collections.abc import Mapping


class Refusal(Exception):
    """A request that cannot be granted, with the HTTP status that says so.

    `fields` holds what is wrong with each field, by its dotted path in the request, for a form to show beside it.
    """

    def __init__(self, status: int, detail: str, fields: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status, self.fields = status, dict(fields or {})


def invalid(field: str, problem: str) -> Refusal:
    return Refusal(422, problem, {field: problem})
