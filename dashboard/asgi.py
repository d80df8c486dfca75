from channels.routing import ProtocolTypeRouter
from django.core.asgi import get_asgi_application

from controlplane.api.gate import gate
from dashboard.consumers import PageConsumer

application = ProtocolTypeRouter({"http": gate(get_asgi_application()), "websocket": PageConsumer.as_asgi()})
