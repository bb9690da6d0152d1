"""The served model's vectors and scoring rule, for another index."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import files
from distrib.errors import UserError
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker
from distrib.ranking.topk import ItemIndex
from distrib.serving.served import Served

FORMAT = 1
_ROWS_AT_ONCE = 65536
_DOT = "dot(user.vector, item.vector)"
_LINKS = {"identity": _DOT, "softplus": f"log(1 + exp({_DOT}))", "elu_plus_one": f"(elu({_DOT}) + 1)"}


def export_vectors(
    served: Served, mode: str | None, popularity: float, out: files.Location, overwrite: bool
) -> dict[str, Any]:
    """Returns the export's manifest."""
    run, world = served.run, served.world
    with ExitStack() as publishing:
        folder = world.on_first(lambda: publishing.enter_context(files.staged_folder(out, "export", overwrite)))
        ranker = served.ranker(mode, popularity)
        if ranker.item_index is None:
            raise UserError(f"method={run.options.method.name} has no vectors to export; recommend writes its lists")
        vectors = _Vectors(served, ranker, ranker.item_index)
        _write(folder / "items.parquet", vectors.items(), world)
        _write(folder / "users.parquet", vectors.users(), world)
        manifest = vectors.manifest() | {"popularity": run.dial + popularity}
        world.on_first(lambda: files.write_json(folder / "manifest.json", manifest))
        world.on_first(publishing.close, patient=True)
    return manifest


class _Vectors:
    """Without a link, each item's scale and bias are folded into its vector, so that the score is an inner product."""

    def __init__(self, served: Served, ranker: Ranker, item_index: ItemIndex) -> None:
        self._served, self._ranker, self._item_index, self._world = served, ranker, item_index, served.world
        self._is_inner_product = item_index.link == "identity"
        self._has_bias_column = self._is_inner_product and item_index.bias is not None

    def manifest(self) -> dict[str, Any]:
        run, history, link = self._served.run, self._ranker.history, self._item_index.link
        return {
            "popshift": "export",
            "format": FORMAT,
            "fingerprint": run.dataset.fingerprint,
            "method": run.options.method.name,
            "mode": self._ranker.mode,
            "users": history.num_users,
            "items": history.num_items,
            "dim": self._item_index.vectors.shape[1] + self._has_bias_column,
            "inner_product": self._is_inner_product,
            "link": link,
            "score": _DOT if self._is_inner_product else f"item.scale * {_LINKS[link]} + item.bias",
        }

    def users(self) -> Iterator[pa.Table]:
        for users in _chunks(self._ranker.history.num_users):
            vectors = self._served.scorer.user_vectors(users, self._ranker.mode).cpu().numpy()
            if self._has_bias_column:
                vectors = np.column_stack([vectors, np.ones(len(users), np.float32)])
            yield pa.table({"user_id": self._served.user_ids.take(users), "vector": _list_column(vectors)})

    def items(self) -> Iterator[pa.Table]:
        """Each rank in turn sends its items, a chunk at a time."""
        world, ranker = self._world, self._ranker
        fallback = ranker.fallback.pair_scores(ranker.items, ranker.items, ranker.items)
        for rank, count in enumerate(world.gather(len(ranker.own_items))):
            for places in _chunks(count):
                yield world.gather(self._own_items(places, fallback) if rank == world.rank else None)[rank]

    def _own_items(self, places: np.ndarray, fallback: np.ndarray) -> pa.Table:
        item_index, items = self._item_index, self._ranker.own_items[places]
        vectors = item_index.vectors[places[0] : places[-1] + 1].cpu().numpy()
        scale = np.ones(len(items)) if item_index.scale is None else item_index.scale[places]
        bias = np.zeros(len(items)) if item_index.bias is None else item_index.bias[places]
        if self._is_inner_product:
            vectors = np.column_stack([vectors * scale[:, None], *[bias] * self._has_bias_column])
        columns = {"item_id": self._served.item_ids.take(items), "vector": _list_column(vectors)}
        terms = {} if self._is_inner_product else {"scale": scale, "bias": bias}
        return pa.table(columns | terms | {"fallback_score": fallback[items]})


def _chunks(count: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + _ROWS_AT_ONCE, count)) for start in range(0, count, _ROWS_AT_ONCE))


def _list_column(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32, copy=False).ravel(), vectors.shape[1])


def _write(path: Path, tables: Iterable[pa.Table], world: World) -> None:
    """All ranks make the tables, and the first writes them."""
    with ExitStack() as opened:
        writers: list[pq.ParquetWriter] = []

        def append(table: pa.Table) -> None:
            if not writers:
                writers.append(opened.enter_context(pq.ParquetWriter(path, table.schema, use_dictionary=False)))
            writers[0].write_table(table)

        for table in tables:
            world.on_first(partial(append, table))
        world.on_first(opened.close)
