from django.conf import settings
from django.db import models
from django.db.models import Q


class Token(models.Model):
    """Only its digest is stored."""

    class Kind(models.TextChoices):
        API = "api"
        LOGIN = "login"
        JOIN = "join"

    kind = models.CharField(max_length=8, choices=Kind)
    digest = models.CharField(max_length=64, unique=True)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE)
    label = models.CharField(max_length=100, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True)
    revoked = models.BooleanField(default=False)

    class Meta:
        constraints = [
            models.CheckConstraint(name="login_links_expire", condition=~Q(kind="login") | Q(expires_at__isnull=False))
        ]
