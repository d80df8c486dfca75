"""Prints the bytes that a rank sends on average, for each byte of a 16 MiB call. Nothing else may use loopback."""

import numpy as np
import psutil

import closeranks as cr

cr.init()
x, REPEATS = np.zeros(4 << 20, np.float32), 4
for call in (cr.allreduce, cr.broadcast, cr.reduce):
    cr.barrier()
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    cr.barrier()
    for _ in range(REPEATS):
        call(x)
    cr.barrier()
    if cr.rank() == 0:
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
        print(f"{call.__name__} {sent / cr.world_size() / REPEATS / x.nbytes:.2f}")
