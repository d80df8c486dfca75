from django.urls import include, path

from dashboard import views
from dashboard.pages import accounts, faults, job, jobs, node, nodes, overview, rotation, submit, sweep, sweeps

urlpatterns = [
    path("", include("controlplane.api.urls")),
    # A route with a `build` is a live page, and a WebSocket too.
    path("", views.show, {"build": overview.build}, name="overview"),
    path("jobs", views.show, {"build": jobs.build}, name="jobs"),
    path("jobs/<int:id>", views.show, {"build": job.build}, name="job"),
    path("jobs/<int:id>/rotation", views.show, {"build": rotation.build}, name="rotation"),
    path("sweeps", views.show, {"build": sweeps.build}, name="sweeps"),
    path("sweeps/<int:id>", views.show, {"build": sweep.build}, name="sweep"),
    path("submit", views.show, {"build": submit.build}, name="submit"),
    path("account", views.show, {"build": accounts.build_own}, name="account"),
    path("users", views.show, {"build": accounts.build_users}, name="users"),
    path("faults", views.show, {"build": faults.build}, name="faults"),
    path("nodes", views.show, {"build": nodes.build}, name="nodes"),
    path("nodes/<str:name>", views.show, {"build": node.build}, name="node"),
    path("login", views.login, name="login"),
    path("login/<str:token>", views.redeem, name="redeem"),
    path("logout", views.logout, name="logout"),
]
