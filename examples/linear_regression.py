"""Data-parallel gradient descent that survives the death of any rank.

python linear_regression.py
closeranks run -n 4 --output out --kill 2,40,0,0 linear_regression.py
"""

import numpy as np

import closeranks as cr

cr.init()
random = np.random.default_rng(cr.rank())
x = random.normal(size=(1000, 3))
y = x @ [2.0, -1.0, 0.5] + random.normal(0, 0.1, len(x))
rows = cr.allreduce(len(x))

version, weights, _ = cr.load_checkpoint()
if version == 0:
    weights = cr.broadcast(random.normal(size=3), root=0)
for _ in range(version, 100):
    errors = x @ weights - y
    weights -= 0.1 * cr.allreduce(x.T @ errors) / rows
    cr.log(loss=np.mean(errors**2))
    cr.checkpoint(weights)

if cr.rank() == 0:
    print("weights:", weights.round(1))
    np.save(cr.output_dir() / "weights.npy", weights)
