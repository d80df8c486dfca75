"""What `mf` does, with a peer. Arguments: libmf|surprise TRAIN TEST OUTPUT THREADS EPOCHS...

For each number of epochs it prints the seconds of the fit alone, and the test RMSE.
"""

import sys
import time

import numpy as np
import pandas as pd

FACTORS = 100
peer, train_path, test_path, output, threads, *ladder = sys.argv[1:]
train, test = (pd.read_csv(path, engine="pyarrow").iloc[:, :3] for path in (train_path, test_path))


def with_libmf(epochs):
    from libmf import mf

    (users, user_ids), (items, item_ids) = (pd.factorize(train.iloc[:, column]) for column in (0, 1))
    # LIBMF's own defaults. The wrapper's put the penalty on the L1 norm.
    penalties = {"lambda_p1": 0, "lambda_q1": 0, "lambda_p2": 0.1, "lambda_q2": 0.1}
    model = mf.MF(k=FACTORS, nr_threads=int(threads), nr_bins=20, nr_iters=epochs, quiet=True, **penalties)
    ratings = np.stack([users, items, train.iloc[:, 2]], axis=1)
    began = time.perf_counter()
    model.fit(ratings)
    fit_s = time.perf_counter() - began
    p, q = model.p_factors(), model.q_factors()
    np.savez(output, user_ids=user_ids, item_ids=item_ids, p=p, q=q)
    u, i = user_ids.get_indexer(test.iloc[:, 0]), item_ids.get_indexer(test.iloc[:, 1])
    return fit_s, np.where((u < 0) | (i < 0), train.iloc[:, 2].mean(), np.einsum("ij,ij->i", p[u], q[i]))


def with_surprise(epochs):
    import surprise

    scale = surprise.Reader(rating_scale=(train.iloc[:, 2].min(), train.iloc[:, 2].max()))
    ratings = surprise.Dataset.load_from_df(train, scale).build_full_trainset()
    began = time.perf_counter()
    model = surprise.SVD(n_factors=FACTORS, n_epochs=epochs, random_state=0).fit(ratings)
    fit_s = time.perf_counter() - began
    np.savez(output, p=model.pu, q=model.qi, user_biases=model.bu, item_biases=model.bi)
    return fit_s, [model.predict(user, item).est for user, item, _ in test.itertuples(index=False)]


for epochs in map(int, ladder):
    fit_s, predictions = {"libmf": with_libmf, "surprise": with_surprise}[peer](epochs)
    print("result", fit_s, np.sqrt(np.mean((test.iloc[:, 2] - np.asarray(predictions)) ** 2)))
