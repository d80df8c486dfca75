from django.urls import include, path

urlpatterns = [path("", include("controlplane.api.urls"))]
