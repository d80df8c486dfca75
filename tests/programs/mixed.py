"""Every call of the library, with global, local and lazy state. Its outputs depend on all that it has received.

mixed.py STEPS [GATE]     goes round until STEPS are done; with GATE, step 1 waits for that file
"""

import hashlib
import sys
import time
from pathlib import Path

import numpy as np

import closeranks as cr

LARGE = 300_000  # numbers: several rounds of each kind


def main(steps, gate=None):
    cr.init()
    me, size = cr.rank(), cr.world_size()
    seed = cr.broadcast(7 if me == 0 else None)
    neighbour = cr.rotate(me * 11)
    sizes = cr.allgather(me + seed)

    version, model, local = cr.load_checkpoint()
    if version == 0:
        model = {"weights": np.linspace(0, 1, 64), "trail": b""}
        local = {"block": np.full(32, float(neighbour)), "trail": b""}

    def absorb(state, *values):
        state["trail"] = hashlib.sha256(state["trail"] + b"".join(np.asarray(it).tobytes() for it in values)).digest()

    for step in range(version, steps):
        while gate and step == 1 and not Path(gate).exists():
            time.sleep(0.01)
        random = np.random.default_rng([seed, step, me])
        count = LARGE if step % 5 == 2 else 64
        noise = random.random(count) * local["block"].sum()

        def prepare(x, noise=noise):
            x[:] = noise

        summed = cr.allreduce(np.empty(count), prepare=prepare)
        model["weights"] += np.sin(summed[:64])  # in place, between the calls of a lazy step too
        spread = cr.broadcast(noise if me == step % size else None, root=step % size)
        gathered = cr.allgather(noise[: 1 + me * count // size])
        absorb(model, summed, spread, *gathered, cr.allreduce(float(noise[0]), "max"), sizes)

        local["block"] = np.cos(
            cr.rotate(np.resize(local["block"], count), shift=1 + step)[:32] + model["weights"][:32]
        )
        swapped = cr.start(cr.alltoall, [noise[rank::size] for rank in range(size)])
        part, reduced = cr.start(cr.reduce_scatter, noise), cr.reduce(noise.copy(), root=(step + 1) % size)
        absorb(local, *swapped.result(), part.result(), 0 if reduced is None else reduced)
        cr.start(cr.barrier)  # still in flight at the log, and perhaps at the checkpoint
        cr.log(first=model["weights"][0])
        with (cr.output_dir() / f"steps-{me}.txt").open("a") as file:
            print(step, file=file)
        if step == 0:
            (cr.output_dir() / f"draft-{me}").touch()
        if step == steps - 1:  # it may have been lost with a node
            (cr.output_dir() / f"draft-{me}").unlink()
        cr.checkpoint(model, local, lazy=step % 2 == 1)

    (cr.output_dir() / "model.bin").write_bytes(model["weights"].tobytes() + model["trail"])
    (cr.output_dir() / f"local-{me}.bin").write_bytes(local["block"].tobytes() + local["trail"])


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
