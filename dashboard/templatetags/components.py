"""Small pieces that several pages are made of."""

from django import template
from django.template.context import RequestContext
from django.urls import reverse
from django.utils.html import format_html
from django.utils.safestring import mark_safe

HUES = 8

register = template.Library()


@register.simple_tag(takes_context=True)
def tab(context: RequestContext, route: str, label: str) -> str:
    """A link of the navigation. It is current on its own page and on those below it."""
    url = reverse(route)
    current = context.request.path == url or context.request.path.startswith(f"{url}/")
    return format_html('<a href="{}"{}>{}</a>', url, mark_safe(' aria-current="page"' * current), label)


@register.filter
def badge(state: str) -> str:
    return format_html('<span class="state {0}">{0}</span>', state)


@register.filter
def hue(number: int) -> str:
    """The class that gives a job, or a block, the same colour everywhere."""
    return f"hue-{number % HUES}"
