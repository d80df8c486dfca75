from django.core.asgi import get_asgi_application

from controlplane.api.gate import gate

application = gate(get_asgi_application())
