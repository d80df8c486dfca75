from django.conf import settings
from django.contrib.auth.models import User
from django.http import HttpRequest
from ninja.security import HttpBearer, SessionAuth

from controlplane.models import Node, Token
from controlplane.services import accounts, nodes


class UserToken(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> User | None:
        found = accounts.find(Token.Kind.API, token)
        if found is not None:
            settings.HOME.activity.touch()
        return found.user if found else None


class JoinToken(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> Token | None:
        return accounts.find(Token.Kind.JOIN, token)


class NodeToken(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> Node | None:
        return nodes.holder_of(token)


class BrowserSession(SessionAuth):
    """Checks the CSRF token too, but only of a browser that is logged in: a wrong bearer token should get a 401."""

    def __call__(self, request: HttpRequest) -> object:
        return super().__call__(request) if request.user.is_authenticated else None


class UserRequest(HttpRequest):
    auth: User


class JoiningRequest(HttpRequest):
    auth: Token


class NodeRequest(HttpRequest):
    auth: Node
