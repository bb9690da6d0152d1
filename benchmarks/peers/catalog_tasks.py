"""The peers that rank unsold items by their text. `peers.call` starts it in their environment.

The items that have rows come first, and the unsold ones after them.
"""

import json
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

ROWS = dict(np.load("pairs.npz"))
NUM_SOLD = ROWS["items"].max() + 1
FEATURES = TfidfVectorizer(min_df=2, dtype=np.float32).fit_transform(ROWS["texts"])


def pairs(memory: float) -> sparse.csr_matrix:
    """Each user's items, halved for every `memory` rows of theirs that follow."""
    order = np.argsort(ROWS["users"], kind="stable")
    users = ROWS["users"][order]
    following = users.searchsorted(users, "right") - 1 - np.arange(len(users))
    return sparse.csr_matrix((0.5 ** (following / memory), (users, ROWS["items"][order]))).minimum(1)


def tfidf(memory: float) -> np.ndarray:
    return (pairs(memory)[ROWS["asked"]] @ FEATURES[:NUM_SOLD] @ FEATURES[NUM_SOLD:].T).toarray()


def lightfm(with_ids: bool, epochs: int) -> np.ndarray:
    """A longer setting goes on from the one before it."""
    model, done = _lightfm(with_ids)
    own = [sparse.eye(FEATURES.shape[0], NUM_SOLD, dtype=np.float32)] * with_ids
    features = sparse.hstack([FEATURES, *own]).tocsr()
    model.fit_partial(pairs(np.inf).tocoo(), item_features=features[:NUM_SOLD], epochs=epochs - done[-1])
    done.append(epochs)
    biases, vectors = model.get_item_representations(features[NUM_SOLD:])
    return model.user_embeddings[ROWS["asked"]] @ vectors.T + biases


@cache
def _lightfm(with_ids: bool) -> tuple[Any, list[int]]:
    from lightfm import LightFM

    return LightFM(64, loss="warp", random_state=0), [0]


if __name__ == "__main__":
    given, peer = json.loads(sys.argv[2]), globals()[sys.argv[1]]
    best = [np.argsort(-peer(**settings), axis=1, kind="stable")[:, : given["k"]] for settings in given["grid"]]
    Path("result.json").write_text(json.dumps([(NUM_SOLD + each).tolist() for each in best]))
