"""What `kmeans` does, as a user of a peer would write it: `kmeans_peer.py PEER DATA OUT K [START ITERATIONS]`."""

import json
import sys
from pathlib import Path

import numpy as np

peer, data, out, k, *given = sys.argv[1:]
if data.endswith(".npy"):
    rows = np.load(data)
else:
    import pandas as pd

    rows = np.ascontiguousarray(pd.read_csv(data, dtype=np.float32))
start = np.load(given[0]).astype(np.float32) if given else None

if peer == "faiss":
    import faiss

    model = faiss.Kmeans(rows.shape[1], int(k), niter=int(given[1]), max_points_per_centroid=len(rows))
    model.train(rows, init_centroids=start)
    distances, labels = model.index.search(rows, 1)
    centroids, inertia = model.centroids, distances.sum(dtype=np.float64)
else:
    from sklearn.cluster import KMeans

    options = {"init": start, "max_iter": int(given[1]), "tol": 0} if given else {"random_state": 0}
    model = KMeans(int(k), **options).fit(rows)
    centroids, labels, inertia = model.cluster_centers_, model.labels_, model.inertia_

np.savetxt(Path(out, "centroids.csv"), centroids, fmt="%.9g", delimiter=",")
Path(out, "labels.csv").write_text("\n".join(map(str, labels.ravel().tolist())) + "\n")
Path(out, "result.json").write_text(json.dumps({"inertia": float(inertia)}))
