"""A low-rank fit in which each rank keeps its own rows, and the columns' factors travel from rank to rank.

python rotation.py
closeranks run -n 4 --output out --kill 2,10,3,0 rotation.py
"""

import numpy as np

import closeranks as cr

cr.init()
random = np.random.default_rng(cr.rank())
table = random.normal(size=(300, 4)) @ np.random.default_rng(1000).normal(size=(4, 500))
columns = np.array_split(np.arange(500), 2 * cr.world_size())  # two slices for each rank

rotator = cr.Rotator(lambda number: random.normal(0, 0.1, (len(columns[number]), 4)), epochs=40, seed=1)
if rotator.fresh:
    rotator.local = {"rows": random.normal(0, 0.1, (300, 4)), "squares": 0.0}
local = rotator.local


def train(visit):
    errors = table[:, columns[visit.slice]] - local["rows"] @ visit.data.T
    local["rows"] += 0.001 * errors @ visit.data
    visit.data += 0.001 * errors.T @ local["rows"]
    local["squares"] += np.sum(errors**2)


for _ in rotator.run(train):
    cr.log(rmse=np.sqrt(cr.allreduce(local["squares"]) / (table.size * cr.world_size())))
    local["squares"] = 0.0

slices = dict(rotator.collect(root=0))
if cr.rank() == 0:
    factors = np.concatenate([slices[number] for number in sorted(slices)])
    print(f"largest error in rank 0's rows: {np.abs(table - local['rows'] @ factors.T).max():.2f}")
    np.save(cr.output_dir() / "columns.npy", factors)
