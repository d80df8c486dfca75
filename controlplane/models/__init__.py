from controlplane.models.accounts import Token
from controlplane.models.files import Blob, Checkpoint, Delivery, OutputFile, Shard
from controlplane.models.history import Event, Fault, Metric, MetricPack
from controlplane.models.jobs import Assignment, Attempt, Job, Rank
from controlplane.models.nodes import Cluster, Condition, Node
from controlplane.models.rotation import RotationRows, RotationStep
from controlplane.models.sweeps import Sweep, SweepFile, Trial

__all__ = [
    "Assignment",
    "Attempt",
    "Blob",
    "Checkpoint",
    "Cluster",
    "Condition",
    "Delivery",
    "Event",
    "Fault",
    "Job",
    "Metric",
    "MetricPack",
    "Node",
    "OutputFile",
    "Rank",
    "RotationRows",
    "RotationStep",
    "Shard",
    "Sweep",
    "SweepFile",
    "Token",
    "Trial",
]
