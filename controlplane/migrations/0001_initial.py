import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Attempt",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("number", models.PositiveIntegerField()),
                ("generation", models.PositiveIntegerField()),
                ("boot", models.CharField(max_length=32)),
                ("newcomer", models.BooleanField()),
                ("moved", models.BooleanField()),
                ("after_loss", models.BooleanField(default=False)),
                ("authorised", models.BooleanField(default=True)),
                (
                    "demand",
                    models.CharField(
                        choices=[
                            ("run", "run"),
                            ("inspect", "inspect"),
                            ("evict_at_checkpoint", "evict at checkpoint"),
                            ("kill_hung", "kill hung"),
                            ("kill_as_drill", "kill as drill"),
                        ],
                        default="run",
                        max_length=20,
                    ),
                ),
                ("grounds", models.JSONField(null=True)),
                ("kill_requested", models.BooleanField(default=False)),
                (
                    "phase",
                    models.CharField(
                        choices=[
                            ("ordered", "ordered"),
                            ("started", "started"),
                            ("restoring", "restoring"),
                            ("level", "level"),
                            ("finished", "finished"),
                            ("ended", "ended"),
                        ],
                        default="ordered",
                        max_length=10,
                    ),
                ),
                ("pid", models.PositiveIntegerField(null=True)),
                ("warm", models.BooleanField(default=False)),
                ("has_files", models.BooleanField(default=False)),
                (
                    "ending",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("clean", "clean"),
                            ("stopped", "stopped"),
                            ("exit_code", "exit code"),
                            ("signal", "signal"),
                            ("exception", "exception"),
                            ("out_of_memory", "out of memory"),
                            ("hang", "hang"),
                            ("gave_up", "gave up"),
                            ("cannot_start", "cannot start"),
                            ("mismatch", "mismatch"),
                            ("unrecoverable", "unrecoverable"),
                            ("damaged_checkpoint", "damaged checkpoint"),
                            ("drill", "drill"),
                            ("node_lost", "node lost"),
                            ("node_stopped", "node stopped"),
                            ("evicted", "evicted"),
                            ("disk", "disk"),
                        ],
                        max_length=20,
                    ),
                ),
                ("cause", models.TextField(blank=True)),
                ("traceback", models.TextField(blank=True)),
                ("ordered_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("started_at", models.DateTimeField(null=True)),
                ("joined_at", models.DateTimeField(null=True)),
                ("level_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(null=True)),
                ("stopped_since", models.DateTimeField(null=True)),
                ("waiting_since", models.DateTimeField(null=True)),
                ("silent_since", models.DateTimeField(null=True)),
                ("idle_since", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Checkpoint",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("generation", models.PositiveIntegerField()),
                ("version", models.BigIntegerField()),
                ("local_shards", models.PositiveIntegerField()),
                ("stored_at", models.DateTimeField(null=True)),
                ("damaged", models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name="Fault",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("device", models.CharField(blank=True, max_length=200)),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("exit_code", "exit code"),
                            ("signal", "signal"),
                            ("exception", "exception"),
                            ("out_of_memory", "out of memory"),
                            ("hang", "hang"),
                            ("gave_up", "gave up"),
                            ("cannot_start", "cannot start"),
                            ("mismatch", "mismatch"),
                            ("unrecoverable", "unrecoverable"),
                            ("damaged_checkpoint", "damaged checkpoint"),
                            ("drill", "drill"),
                            ("node_lost", "node lost"),
                            ("node_stopped", "node stopped"),
                            ("device", "device"),
                            ("subhealth", "subhealth"),
                            ("disk", "disk"),
                            ("drain", "drain"),
                            ("preemption", "preemption"),
                        ],
                        max_length=20,
                    ),
                ),
                ("cause", models.TextField()),
                ("traceback", models.TextField(blank=True)),
                ("ranks", models.JSONField(default=list)),
                (
                    "action",
                    models.CharField(
                        choices=[
                            ("replace", "replace"),
                            ("restart", "restart"),
                            ("requeue", "requeue"),
                            ("fail", "fail"),
                            ("wait", "wait"),
                            ("none", "none"),
                        ],
                        max_length=10,
                    ),
                ),
                ("why", models.TextField()),
                ("began_at", models.DateTimeField()),
                ("detected_at", models.DateTimeField()),
                ("recovered_at", models.DateTimeField(null=True)),
                ("redone_since", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Node",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=100, unique=True)),
                ("identity", models.CharField(max_length=64, unique=True)),
                ("boot", models.CharField(max_length=32)),
                ("joined_at", models.DateTimeField()),
                ("slots", models.PositiveIntegerField()),
                ("stretches", models.BooleanField()),
                ("machine", models.JSONField()),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("joining", "joining"),
                            ("online", "online"),
                            ("stopped", "stopped"),
                            ("lost", "lost"),
                            ("removed", "removed"),
                        ],
                        default="joining",
                        max_length=8,
                    ),
                ),
                ("since", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "drain",
                    models.CharField(
                        choices=[("no", "no"), ("gentle", "gentle"), ("forced", "forced")], default="no", max_length=8
                    ),
                ),
                ("strikes", models.JSONField(default=list)),
            ],
        ),
        migrations.CreateModel(
            name="SweepFile",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("text", models.TextField()),
                ("recipes", models.JSONField()),
                ("fingerprints", models.JSONField()),
                ("seed", models.BigIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Cluster",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("term", models.PositiveIntegerField(default=0)),
                ("last_event_posted", models.BigIntegerField(null=True)),
            ],
            options={
                "constraints": [models.CheckConstraint(condition=models.Q(("id", 1)), name="one_cluster")],
            },
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200)),
                ("key", models.CharField(blank=True, max_length=100)),
                ("program", models.JSONField()),
                ("policy", models.JSONField()),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("cancel_requested", models.BooleanField(default=False)),
                ("resume_requested", models.BooleanField(default=False)),
                ("pruned", models.JSONField(default=dict)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("queued", "queued"),
                            ("running", "running"),
                            ("restarting", "restarting"),
                            ("stopping", "stopping"),
                            ("succeeded", "succeeded"),
                            ("failed", "failed"),
                            ("cancelled", "cancelled"),
                        ],
                        db_index=True,
                        default="queued",
                        max_length=10,
                    ),
                ),
                ("waiting_for", models.TextField(blank=True, default="Waiting to be placed.")),
                ("outcome", models.CharField(blank=True, max_length=10)),
                ("reason", models.TextField(blank=True)),
                ("size", models.PositiveIntegerField(default=0)),
                ("generation", models.PositiveIntegerField(default=0)),
                ("version", models.BigIntegerField(default=0)),
                ("uses_library", models.BooleanField(default=False)),
                ("has_local_state", models.BooleanField(default=False)),
                ("python_needed", models.BooleanField(default=False)),
                ("ran_in_copy", models.BooleanField(default=False)),
                ("stretched", models.BooleanField(default=False)),
                ("overtaken", models.PositiveIntegerField(default=0)),
                ("departed", models.JSONField(null=True)),
                ("closing", models.BooleanField(default=False)),
                ("refilled_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("started_at", models.DateTimeField(null=True)),
                ("run_started_at", models.DateTimeField(null=True)),
                ("earlier_runs_s", models.FloatField(default=0)),
                ("ended_at", models.DateTimeField(null=True)),
                (
                    "cause",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="controlplane.fault",
                    ),
                ),
                ("owner", models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to=settings.AUTH_USER_MODEL)),
                (
                    "start_checkpoint",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="controlplane.checkpoint",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="fault",
            name="job",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.CASCADE, related_name="faults", to="controlplane.job"
            ),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="job",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="checkpoints", to="controlplane.job"
            ),
        ),
        migrations.CreateModel(
            name="Metric",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200)),
                ("rank", models.PositiveIntegerField()),
                ("version", models.BigIntegerField()),
                ("position", models.BigIntegerField()),
                ("value", models.FloatField(null=True)),
                ("at", models.FloatField()),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="metrics",
                        to="controlplane.job",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="MetricPack",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("last_row", models.BigIntegerField()),
                ("counts", models.JSONField()),
                ("points", models.BinaryField()),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="controlplane.job",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="fault",
            name="node",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.PROTECT, related_name="faults", to="controlplane.node"
            ),
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("path", models.CharField(max_length=200)),
                ("size", models.BigIntegerField()),
                ("sha256", models.CharField(max_length=64)),
                ("late", models.BooleanField()),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "attempt",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="deliveries",
                        to="controlplane.attempt",
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="deliveries", to="controlplane.job"
                    ),
                ),
                (
                    "node",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="controlplane.node"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Condition",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("card", models.CharField(blank=True, max_length=200)),
                ("unhealthy", models.BooleanField()),
                ("cause", models.CharField(max_length=500)),
                ("lasting", models.BooleanField()),
                ("since", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "node",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="conditions", to="controlplane.node"
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="attempt",
            name="node",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="attempts", to="controlplane.node"
            ),
        ),
        migrations.CreateModel(
            name="Assignment",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("revision", models.PositiveIntegerField(default=0)),
                ("digest", models.CharField(blank=True, max_length=32)),
                ("closed", models.BooleanField(default=False)),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="assignments", to="controlplane.job"
                    ),
                ),
                (
                    "node",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="assignments",
                        to="controlplane.node",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="OutputFile",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.TextField()),
                ("offset", models.BigIntegerField()),
                ("size", models.BigIntegerField()),
                ("sha256", models.CharField(max_length=64)),
                ("executable", models.BooleanField()),
                ("earlier", models.BooleanField()),
                (
                    "delivery",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="files", to="controlplane.delivery"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Rank",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("number", models.PositiveIntegerField()),
                ("threads", models.PositiveIntegerField()),
                ("seated", models.BooleanField(default=True)),
                ("app", models.PositiveIntegerField()),
                ("app_rank", models.PositiveIntegerField()),
                ("local_rank", models.PositiveIntegerField()),
                ("node_rank", models.PositiveIntegerField()),
                ("package", models.PositiveIntegerField(null=True)),
                ("cores", models.JSONField(default=list)),
                ("devices", models.JSONField(default=list)),
                (
                    "attempt",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="controlplane.attempt",
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="ranks", to="controlplane.job"
                    ),
                ),
                (
                    "node",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="ranks", to="controlplane.node"
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="attempt",
            name="rank",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="attempts", to="controlplane.rank"
            ),
        ),
        migrations.CreateModel(
            name="RotationRows",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("first_epoch", models.PositiveIntegerField()),
                ("rows", models.JSONField()),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="rotation_rows",
                        to="controlplane.job",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="RotationStep",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("epoch", models.PositiveIntegerField()),
                ("step", models.PositiveIntegerField()),
                ("rank", models.PositiveIntegerField()),
                ("block", models.PositiveIntegerField()),
                ("attempt", models.PositiveIntegerField()),
                ("compute_s", models.FloatField()),
                ("wait_s", models.FloatField()),
                ("at", models.FloatField()),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="rotation_steps",
                        to="controlplane.job",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Shard",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("path", models.CharField(max_length=200)),
                ("size", models.BigIntegerField()),
                ("sha256", models.CharField(max_length=64)),
                ("rank", models.PositiveIntegerField(null=True)),
                (
                    "checkpoint",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="shards", to="controlplane.checkpoint"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Sweep",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200)),
                ("superseded", models.BooleanField(default=False)),
                ("key", models.CharField(blank=True, max_length=100)),
                ("method", models.CharField(max_length=10)),
                ("metric", models.CharField(blank=True, max_length=200)),
                ("maximize", models.BooleanField(default=False)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("running", "running"),
                            ("paused", "paused"),
                            ("finished", "finished"),
                            ("cancelled", "cancelled"),
                        ],
                        default="running",
                        max_length=10,
                    ),
                ),
                ("reason", models.TextField(blank=True)),
                ("active", models.BooleanField(db_index=True, default=True)),
                ("counts", models.JSONField()),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("resumed_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("ended_before", models.PositiveIntegerField(default=0)),
                ("ended_at", models.DateTimeField(null=True)),
                ("owner", models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to=settings.AUTH_USER_MODEL)),
                (
                    "file",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="controlplane.sweepfile"
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="job",
            name="sweep",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="jobs",
                to="controlplane.sweep",
            ),
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("started", "Started"),
                            ("fault", "Fault"),
                            ("recovered", "Recovered"),
                            ("notice", "Notice"),
                            ("ended", "Ended"),
                        ],
                        max_length=10,
                    ),
                ),
                ("text", models.TextField()),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "fault",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="controlplane.fault",
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="events",
                        to="controlplane.job",
                    ),
                ),
                (
                    "sweep",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="controlplane.sweep",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Token",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "kind",
                    models.CharField(choices=[("api", "Api"), ("login", "Login"), ("join", "Join")], max_length=8),
                ),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("label", models.CharField(blank=True, max_length=100)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("expires_at", models.DateTimeField(null=True)),
                ("revoked", models.BooleanField(default=False)),
                ("user", models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, to=settings.AUTH_USER_MODEL)),
            ],
        ),
        migrations.AddField(
            model_name="node",
            name="join_token",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="controlplane.token"),
        ),
        migrations.CreateModel(
            name="Trial",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("point", models.BinaryField()),
                ("context", models.CharField(blank=True, max_length=100)),
                ("params_json", models.TextField()),
                ("repeat", models.PositiveIntegerField()),
                ("planned", models.BooleanField(default=True)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("pending", "pending"),
                            ("running", "running"),
                            ("succeeded", "succeeded"),
                            ("diverged", "diverged"),
                            ("stopped", "stopped"),
                            ("failed", "failed"),
                            ("cancelled", "cancelled"),
                        ],
                        default="running",
                        max_length=10,
                    ),
                ),
                (
                    "recall",
                    models.CharField(
                        blank=True,
                        choices=[("stopped", "stopped"), ("postponed", "postponed"), ("dropped", "dropped")],
                        max_length=10,
                    ),
                ),
                ("reason", models.TextField(blank=True)),
                ("value", models.FloatField(null=True)),
                ("metrics_json", models.TextField(default="{}")),
                ("bands_json", models.TextField(default="[]")),
                (
                    "job",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="trial",
                        to="controlplane.job",
                    ),
                ),
                (
                    "sweep",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="trials",
                        to="controlplane.sweep",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Blob",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("path", models.CharField(max_length=200)),
                ("size", models.BigIntegerField()),
                ("sha256", models.CharField(max_length=64)),
                ("owner", models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, to=settings.AUTH_USER_MODEL)),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("owner", "sha256"), name="blob_once")],
            },
        ),
        migrations.AddConstraint(
            model_name="checkpoint",
            constraint=models.UniqueConstraint(fields=("job", "generation", "version"), name="checkpoint_once"),
        ),
        migrations.AddConstraint(
            model_name="checkpoint",
            constraint=models.CheckConstraint(condition=models.Q(("version__gte", 1)), name="checkpoint_has_a_version"),
        ),
        migrations.AddIndex(
            model_name="metric",
            index=models.Index(fields=["job", "id"], name="metrics_by_arrival"),
        ),
        migrations.AddConstraint(
            model_name="metric",
            constraint=models.UniqueConstraint(
                fields=("job", "name", "rank", "version", "position"), name="replay_adds_no_metric"
            ),
        ),
        migrations.AddConstraint(
            model_name="metricpack",
            constraint=models.UniqueConstraint(fields=("job", "last_row"), name="pack_once"),
        ),
        migrations.AddIndex(
            model_name="fault",
            index=models.Index(fields=["job", "detected_at"], name="faults_by_time"),
        ),
        migrations.AddIndex(
            model_name="fault",
            index=models.Index(fields=["detected_at", "node", "kind", "job"], name="recent_faults"),
        ),
        migrations.AddIndex(
            model_name="fault",
            index=models.Index(fields=["node", "kind", "detected_at"], name="faults_by_node"),
        ),
        migrations.AddConstraint(
            model_name="fault",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    (
                        "kind__in",
                        [
                            "exit_code",
                            "signal",
                            "exception",
                            "out_of_memory",
                            "hang",
                            "gave_up",
                            "cannot_start",
                            "mismatch",
                            "unrecoverable",
                            "damaged_checkpoint",
                            "drill",
                            "node_lost",
                            "node_stopped",
                            "device",
                            "subhealth",
                            "disk",
                            "drain",
                            "preemption",
                        ],
                    )
                ),
                name="fault_kind_is_known",
            ),
        ),
        migrations.AddConstraint(
            model_name="fault",
            constraint=models.CheckConstraint(
                condition=models.Q(("action__in", ["replace", "restart", "requeue", "fail", "wait", "none"])),
                name="fault_action_is_known",
            ),
        ),
        migrations.AddConstraint(
            model_name="fault",
            constraint=models.CheckConstraint(
                condition=models.Q(("job__isnull", False), ("node__isnull", False), _connector="OR"),
                name="fault_hit_something",
            ),
        ),
        migrations.AddConstraint(
            model_name="fault",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    ("began_at__lte", models.F("detected_at")),
                    models.Q(
                        ("recovered_at__isnull", True), ("detected_at__lte", models.F("recovered_at")), _connector="OR"
                    ),
                ),
                name="fault_times_are_in_order",
            ),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(fields=["job", "node", "attempt"], name="deliveries_by_source"),
        ),
        migrations.AddConstraint(
            model_name="condition",
            constraint=models.UniqueConstraint(fields=("node", "card", "unhealthy", "cause"), name="condition_once"),
        ),
        migrations.AddIndex(
            model_name="assignment",
            index=models.Index(condition=models.Q(("closed", False)), fields=["node"], name="open_assignments"),
        ),
        migrations.AddConstraint(
            model_name="assignment",
            constraint=models.UniqueConstraint(fields=("job", "node"), name="assignment_once"),
        ),
        migrations.AddConstraint(
            model_name="rank",
            constraint=models.UniqueConstraint(fields=("job", "number"), name="rank_once"),
        ),
        migrations.AddConstraint(
            model_name="rank",
            constraint=models.UniqueConstraint(
                condition=models.Q(("seated", True)), fields=("node", "node_rank"), name="seat_taken_once"
            ),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.CheckConstraint(
                condition=models.Q(("phase__in", ["ordered", "started", "restoring", "level", "finished", "ended"])),
                name="attempt_phase_is_known",
            ),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    (
                        "ending__in",
                        [
                            "clean",
                            "stopped",
                            "exit_code",
                            "signal",
                            "exception",
                            "out_of_memory",
                            "hang",
                            "gave_up",
                            "cannot_start",
                            "mismatch",
                            "unrecoverable",
                            "damaged_checkpoint",
                            "drill",
                            "node_lost",
                            "node_stopped",
                            "evicted",
                            "disk",
                            "",
                        ],
                    )
                ),
                name="attempt_ending_is_known",
            ),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(fields=("rank", "number"), name="attempt_once"),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(
                condition=models.Q(("authorised", True)), fields=("rank",), name="one_authorised_attempt"
            ),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(
                condition=models.Q(("phase", "ended"), _negated=True), fields=("rank",), name="one_live_attempt"
            ),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.CheckConstraint(
                condition=models.Q(("ending", ""), ("phase", "ended"), _negated=True), name="attempt_ends_somehow"
            ),
        ),
        migrations.AddConstraint(
            model_name="rotationrows",
            constraint=models.UniqueConstraint(fields=("job", "first_epoch"), name="replay_adds_no_rotation_rows"),
        ),
        migrations.AddConstraint(
            model_name="rotationstep",
            constraint=models.UniqueConstraint(
                fields=("job", "epoch", "step", "rank"), name="replay_adds_no_rotation_step"
            ),
        ),
        migrations.AddConstraint(
            model_name="shard",
            constraint=models.UniqueConstraint(fields=("checkpoint", "rank"), name="local_shard_once"),
        ),
        migrations.AddConstraint(
            model_name="shard",
            constraint=models.UniqueConstraint(
                condition=models.Q(("rank__isnull", True)), fields=("checkpoint",), name="global_shard_once"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(condition=models.Q(("resume_requested", True)), fields=["id"], name="jobs_to_resume"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["sweep", "id", "name", "owner"], name="jobs_listed"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["sweep", "state", "id"], name="jobs_by_state"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("sweep", None)),
                fields=["sweep", "ended_at", "state", "size", "run_started_at"],
                name="jobs_by_end",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    ("state__in", ["queued", "running", "restarting", "stopping", "succeeded", "failed", "cancelled"])
                ),
                name="job_state_is_known",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(
                        ("ended_at__isnull", False),
                        ("state__in", ["succeeded", "failed", "cancelled"]),
                        models.Q(("reason", ""), _negated=True),
                    ),
                    models.Q(
                        models.Q(("state__in", ["succeeded", "failed", "cancelled"]), _negated=True),
                        ("ended_at__isnull", True),
                    ),
                    _connector="OR",
                ),
                name="job_ends_with_a_time_and_a_reason",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("state", "stopping"), _negated=True),
                    ("outcome__in", ["succeeded", "failed", "cancelled"]),
                    _connector="OR",
                ),
                name="job_stops_with_an_outcome",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.CheckConstraint(
                condition=models.Q(("state", "queued"), ("waiting_for", ""), _negated=True), name="queued_job_says_why"
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("key", ""), _negated=True), fields=("owner", "key"), name="job_key_once"
            ),
        ),
        migrations.AddConstraint(
            model_name="event",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    ("job__isnull", False), ("fault__isnull", False), ("sweep__isnull", False), _connector="OR"
                ),
                name="event_has_a_subject",
            ),
        ),
        migrations.AddConstraint(
            model_name="sweep",
            constraint=models.CheckConstraint(
                condition=models.Q(("state__in", ["running", "paused", "finished", "cancelled"])),
                name="sweep_state_is_known",
            ),
        ),
        migrations.AddConstraint(
            model_name="sweep",
            constraint=models.UniqueConstraint(
                condition=models.Q(("superseded", False)), fields=("owner", "name"), name="sweep_once"
            ),
        ),
        migrations.AddConstraint(
            model_name="token",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("kind", "login"), _negated=True), ("expires_at__isnull", False), _connector="OR"
                ),
                name="login_links_expire",
            ),
        ),
        migrations.AddConstraint(
            model_name="node",
            constraint=models.CheckConstraint(
                condition=models.Q(("state__in", ["joining", "online", "stopped", "lost", "removed"])),
                name="node_state_is_known",
            ),
        ),
        migrations.AddConstraint(
            model_name="node",
            constraint=models.CheckConstraint(condition=models.Q(("slots__gte", 1)), name="node_has_slots"),
        ),
        migrations.AddIndex(
            model_name="trial",
            index=models.Index(fields=["sweep", "state", "id"], name="trials_by_state"),
        ),
        migrations.AddIndex(
            model_name="trial",
            index=models.Index(fields=["sweep", "repeat", "id"], name="trials_by_repeat"),
        ),
        migrations.AddConstraint(
            model_name="trial",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    ("state__in", ["pending", "running", "succeeded", "diverged", "stopped", "failed", "cancelled"])
                ),
                name="trial_state_is_known",
            ),
        ),
        migrations.AddConstraint(
            model_name="trial",
            constraint=models.UniqueConstraint(fields=("sweep", "point", "repeat"), name="trial_once"),
        ),
    ]
