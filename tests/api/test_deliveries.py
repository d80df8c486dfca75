"""A rank's files on their way through the control plane."""

import asyncio

from harness import latest, write_script

from workers.files.rank_folders import RankFolders
from workers.files.spare_folders import SpareFolders

# The rank's old node delivers again just as the delivery that its successor is to get has been chosen.
OVERTAKEN = """
    import io, tarfile
    from closeranks.files import archives
    from controlplane.models import Job
    from controlplane.services import outputs

    job, pieces_of = Job.objects.get(id={id}), outputs.pieces_of
    node = job.deliveries.get(attempt__isnull=False).node

    def overtaken(delivery):
        outputs.pieces_of = pieces_of
        newer = b"".join(archives.stream([archives.Member("outputs/model", 5, False, [b"newer"])]))
        outputs.take_delivery(job, node, 0, io.BytesIO(newer))
        return pieces_of(delivery)

    outputs.pieces_of = overtaken
    with tarfile.open(fileobj=io.BytesIO(b"".join(outputs.for_successor(job, node, 0)))) as archive:
        return archive.extractfile("outputs/model").read().decode()
"""

BELATED = """
    import io
    from closeranks.files import archives
    from controlplane.models import Job, Node
    from controlplane.services import outputs

    older = b"".join(archives.stream([archives.Member("outputs/model", 1, False, [b"0"])]))
    outputs.take_delivery(Job.objects.get(id={id}), Node.objects.get(name={node!r}), 0, io.BytesIO(older))
"""

UNHEARD = """
    import io, tarfile
    from controlplane.models import Attempt, Job
    from controlplane.services import outputs

    job, attempts = Job.objects.get(id={id}), Attempt.objects.filter(rank__job={id})

    def names():
        archive = b"".join(outputs.for_successor(job, attempts.get().node, 0))
        return tarfile.open(fileobj=io.BytesIO(archive)).getnames()

    before = names()
    attempts.update(started_at=None, ending="node_lost")
    return [before, names(), names()]
"""


def test_a_rank_that_was_lost_before_its_start_was_reported_may_have_had_files(cluster, ask_django, tmp_path):
    source = "import closeranks as cr\ncr.init()\ncr.checkpoint(None)"
    id = cluster.run("-n", 1, write_script(tmp_path, source), cwd=tmp_path)["id"]
    assert ask_django(cluster, UNHEARD.format(id=id)) == [[], ["incomplete"], ["incomplete"]]
    assert sum("are missing" in text for text in cluster.events(id)) == 1


def test_a_successor_gets_the_delivery_that_replaces_the_one_it_was_about_to_get(cluster, ask_django, tmp_path):
    source = "import closeranks as cr\ncr.init()\n(cr.output_dir() / 'model').write_text('older')"
    job = cluster.run("-n", 1, write_script(tmp_path, source), cwd=tmp_path)
    assert ask_django(cluster, OVERTAKEN.format(id=job["id"])) == "newer"


def test_files_that_come_after_a_drained_rank_has_gone_on_do_not_replace_its_results(cluster, ask_django, tmp_path):
    source = """
        import closeranks as cr, time
        cr.init()
        cr.load_checkpoint()
        (cr.output_dir() / "model").write_text(str(cr.attempt()))
        while not cr.attempt():
            time.sleep(0.01)
            cr.checkpoint(None)
    """
    id = cluster.submit("-n", 1, write_script(tmp_path, source), cwd=tmp_path)
    node = latest(cluster.until(id, lambda job: job["version"]))[0]["node"]
    cluster.api.drain(node)
    try:
        cluster.wait(id)
    finally:
        cluster.api.release(node)
    ask_django(cluster, BELATED.format(id=id, node=node))
    assert cluster.outputs(id) == {"model": b"1", f"recovered/{node}/rank0/model": b"0"}


def test_a_folder_that_had_not_arrived_whole_is_not_delivered(tmp_path):
    class Transfers:
        uploads, is_slow = [], True

        async def download(self, folder, rank):
            (folder / "outputs/first").touch()
            await asyncio.sleep(600 if self.is_slow else 0)
            (folder / "outputs/second").touch()

        async def upload(self, files, rank):
            self.uploads.append([name for name, _ in files])

    async def move_twice():
        folders = RankFolders(tmp_path / "ranks", transfers := Transfers(), SpareFolders(tmp_path / "spare"))
        arrival = asyncio.create_task(folders.receive(0, 1, moved=True))
        await asyncio.sleep(0)
        arrival.cancel()
        await folders.deliver(0, final=False)
        transfers.is_slow = False
        await folders.receive(0, 3, moved=True)
        await folders.deliver(0, final=False)

    asyncio.run(move_twice())
    assert Transfers.uploads == [["outputs/first", "outputs/second"]]
