from django.db import OperationalError, connection
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from ninja import NinjaAPI

from controlplane.api import errors
from controlplane.api.auth import BY_METHOD

api = NinjaAPI(title="Closeranks", version="1", auth=BY_METHOD, docs_url=None, urls_namespace="api")
errors.handle_errors(api)
api.add_router("", "controlplane.api.jobs.router")
api.add_router("", "controlplane.api.cluster.router")
api.add_router("", "controlplane.api.rotation.router")
api.add_router("/node", "controlplane.api.for_nodes.router")


def healthz(request: HttpRequest) -> HttpResponse:
    try:
        connection.ensure_connection()
    except OperationalError as error:
        return errors.unavailable(request, error)
    return JsonResponse({"ok": True})


urlpatterns = [path("api/v1/", api.urls), path("healthz", healthz)]
