from django.db import models

from controlplane.models.jobs import Job


class RotationRows(models.Model):
    """A run of rows from a job's rotation table, one for each epoch."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="rotation_rows", db_index=False)
    first_epoch = models.PositiveIntegerField()
    rows = models.JSONField()

    class Meta:
        constraints = [models.UniqueConstraint(name="replay_adds_no_rotation_rows", fields=["job", "first_epoch"])]


class RotationStep(models.Model):
    """One block's stay on one rank."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="rotation_steps", db_index=False)
    epoch = models.PositiveIntegerField()
    step = models.PositiveIntegerField()
    rank = models.PositiveIntegerField()
    block = models.PositiveIntegerField()
    attempt = models.PositiveIntegerField()
    compute_s = models.FloatField()
    wait_s = models.FloatField()
    at = models.FloatField()  # when it ended, in seconds since 1970 by the node's clock

    class Meta:
        constraints = [
            models.UniqueConstraint(name="replay_adds_no_rotation_step", fields=["job", "epoch", "step", "rank"])
        ]
