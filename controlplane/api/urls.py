import logging

from django.db import OperationalError, connection
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from ninja import NinjaAPI
from ninja.errors import AuthenticationError, ValidationError

from controlplane.api import cluster, for_nodes, jobs
from controlplane.api.auth import BrowserSession, UserToken
from controlplane.services.errors import Refusal

api = NinjaAPI(
    title="Closeranks", version="1", auth=[UserToken(), BrowserSession()], docs_url=None, urls_namespace="api"
)
api.add_router("", jobs.router)
api.add_router("", cluster.router)
api.add_router("/node", for_nodes.router)


def _error(status: int, detail: str) -> HttpResponse:
    return JsonResponse({"detail": detail}, status=status)


@api.exception_handler(Refusal)
def _refused(request: HttpRequest, refusal: Refusal) -> HttpResponse:
    return _error(refusal.status, str(refusal))


@api.exception_handler(AuthenticationError)
def _stranger(request: HttpRequest, error: AuthenticationError) -> HttpResponse:
    return _error(401, "the token is missing, wrong or revoked")


@api.exception_handler(ValidationError)
def _malformed(request: HttpRequest, error: ValidationError) -> HttpResponse:
    return _error(422, "; ".join(f"{'.'.join(map(str, it['loc'][1:]))}: {it['msg']}" for it in error.errors[:5]))


@api.exception_handler(OperationalError)
def _unavailable(request: HttpRequest, error: OperationalError) -> HttpResponse:
    """Nodes wait out a 503 however long it lasts, and give up on repeated 500s."""
    logging.getLogger(__name__).warning("The database is not available: %s", error)
    return _error(503, "the database is not available")


def healthz(request: HttpRequest) -> HttpResponse:
    try:
        connection.ensure_connection()
    except OperationalError as error:
        return _unavailable(request, error)
    return JsonResponse({"ok": True})


urlpatterns = [path("api/v1/", api.urls), path("healthz", healthz)]
