import pytest
from deployment.postgres_server import Postgres, programs
from harness import write_script


@pytest.fixture
def postgres():
    """A server that a test may set up and restart. It is not started."""
    if programs() is None:
        pytest.skip("PostgreSQL is not installed")
    server = Postgres()
    yield server
    server.remove()


@pytest.fixture
def summing(tmp_path):
    """A program of five versions. Where an argument names a file, it waits at the third until that exists."""
    return write_script(
        tmp_path / "code",
        """
        import os, sys, time
        import numpy as np
        import closeranks as cr

        cr.init()
        version, total, _ = cr.load_checkpoint()
        total = total or 0
        for step in range(version, 5):
            while step == 2 and sys.argv[1:] and not os.path.exists(sys.argv[1]):
                time.sleep(0.01)
            total += int(cr.allreduce(np.ones(50_000)).sum())
            cr.log(total=total)
            cr.checkpoint(total)
        if cr.rank() == 0:
            (cr.output_dir() / "total").write_text(str(total // (5 * 50_000)))
        """,
    )
