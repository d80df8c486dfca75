from django.conf import settings
from django.db import models
from django.db.models import Q
from django.utils import timezone

from controlplane.models.jobs import Attempt, Job
from controlplane.models.nodes import Node


class StoredFile(models.Model):
    path = models.CharField(max_length=200)  # in Django's storage
    size = models.BigIntegerField()
    sha256 = models.CharField(max_length=64)

    class Meta:
        abstract = True


class Blob(StoredFile):
    """A snapshot of code, or an input. Each user has their own, so knowing a checksum gives no access."""

    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE)

    class Meta:
        constraints = [models.UniqueConstraint(name="blob_once", fields=["owner", "sha256"])]


class Checkpoint(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="checkpoints")
    generation = models.PositiveIntegerField()
    version = models.BigIntegerField()
    local_shards = models.PositiveIntegerField()
    stored_at = models.DateTimeField(null=True)  # set, and so listed, once every shard is in
    damaged = models.BooleanField(default=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(name="checkpoint_once", fields=["job", "generation", "version"]),
            models.CheckConstraint(name="checkpoint_has_a_version", condition=Q(version__gte=1)),
        ]


class Shard(StoredFile):
    checkpoint = models.ForeignKey(Checkpoint, models.CASCADE, related_name="shards")
    rank = models.PositiveIntegerField(null=True)  # none for the global state

    class Meta:
        constraints = [
            models.UniqueConstraint(name="local_shard_once", fields=["checkpoint", "rank"]),
            models.UniqueConstraint(name="global_shard_once", fields=["checkpoint"], condition=Q(rank__isnull=True)),
        ]

    @property
    def name(self) -> str:
        return "global.safetensors" if self.rank is None else f"rank-{self.rank}.safetensors"


class Delivery(StoredFile):
    """A tar file from a node: one rank's folder or, with no attempt, what was new in the working directory."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="deliveries")
    node = models.ForeignKey(Node, models.PROTECT, related_name="+")
    attempt = models.ForeignKey(Attempt, models.CASCADE, null=True, related_name="deliveries")
    late = models.BooleanField()  # it came after the rank had gone on elsewhere
    at = models.DateTimeField(default=timezone.now)

    class Meta:
        # Without it, SQLite goes through all that the node has ever delivered.
        indexes = [models.Index(name="deliveries_by_source", fields=["job", "node", "attempt"])]


class OutputFile(models.Model):
    delivery = models.ForeignKey(Delivery, models.CASCADE, related_name="files")
    name = models.TextField()
    offset = models.BigIntegerField()
    size = models.BigIntegerField()
    sha256 = models.CharField(max_length=64)
    executable = models.BooleanField()
    earlier = models.BooleanField()  # in a working directory, and older than the ranks that ran there last
