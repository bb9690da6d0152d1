"""The served model's vectors and scoring rule, for another index."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from distrib import console, files
from distrib.errors import UserError
from distrib.models.scoring import PairTerms
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker
from distrib.serving.served import Served

# An export with pair terms has the later format, which a reader of the earlier one would score wrongly.
FORMAT, FORMAT_WITH_PAIRS = 1, 2
_ROWS_AT_ONCE = 8192
_DOT = "dot(user.vector, item.vector)"
_LINKS = {"identity": _DOT, "softplus": f"log(1 + exp({_DOT}))", "elu_plus_one": f"(elu({_DOT}) + 1)"}

# Rows for the file of that name.
FileRows = tuple[str, pa.Table]


def export_vectors(
    served: Served, mode: str | None, popularity: float, out: files.Location, overwrite: bool
) -> dict[str, Any]:
    """Returns the export's manifest."""
    world = served.world
    with ExitStack() as publishing:
        folder = world.on_first(lambda: publishing.enter_context(files.drafted_folder(out, "export", overwrite)))
        ranker = served.ranker(mode, popularity)
        manifest, vectors = manifest_of(served, ranker, popularity), _Vectors(served, ranker)
        _write(folder, itertools.chain(vectors.items(), vectors.users()), world)
        manifest |= vectors.manifest()
        world.on_first(lambda: files.write_json(folder / "manifest.json", manifest))
        world.on_first(publishing.close, patient=True)
    return manifest


def manifest_of(served: Served, ranker: Ranker, popularity: float) -> dict[str, Any]:
    """What an export of either format says of itself."""
    run, method = served.run, served.run.options.method.name
    if ranker.item_index is None:
        raise UserError(f"method={method} has no vectors to export; recommend writes its lists")
    manifest = {"popshift": "export", "format": FORMAT, "fingerprint": run.dataset.fingerprint, "method": method}
    return manifest | {"mode": ranker.mode, "popularity": run.dial + popularity, "items": len(ranker.items)}


class _Vectors:
    """Without a link, each item's scale and bias are folded into its vector, so that the score is an inner product."""

    def __init__(self, served: Served, ranker: Ranker) -> None:
        item_index = ranker.item_index
        assert item_index is not None
        self._served, self._ranker, self._item_index, self._world = served, ranker, item_index, served.world
        self._is_linear = item_index.link == "identity"
        self._has_bias_column = self._is_linear and item_index.bias is not None
        self._num_pairs: int | None = None

    def manifest(self) -> dict[str, Any]:
        link = self._item_index.link
        score = _DOT if self._is_linear else f"item.scale * {_LINKS[link]} + item.bias"
        manifest = {
            "users": self._ranker.history.num_users,
            "dim": self._item_index.vectors.shape[1] + self._has_bias_column,
            "inner_product": self._is_linear,
            "link": link,
            "score": score,
        }
        if self._num_pairs is not None:
            manifest |= {"format": FORMAT_WITH_PAIRS, "inner_product": False, "score": f"{score} + pair.value"}
            manifest["pairs"] = self._num_pairs
        return manifest

    def users(self) -> Iterator[list[FileRows]]:
        """The ranks take chunks in turn. Stored weights can be read by each alone."""
        count, world = self._ranker.history.num_users, self._world
        rounds = ((len(each), each) for each in _chunks(count, _ROWS_AT_ONCE * world.size))
        for users in console.counted("Exporting", count, "user", rounds):
            users = users[world.rank * _ROWS_AT_ONCE :][:_ROWS_AT_ONCE]
            yield [*self._own_users(users)] if len(users) else []
        if found := [count for count in world.gather(self._num_pairs) if count is not None]:
            self._num_pairs = sum(found)

    def _own_users(self, users: np.ndarray) -> Iterator[FileRows]:
        vectors, terms = self._served.scorer.user_terms(users, self._ranker.mode)
        padded = torch.nn.functional.pad(vectors, (0, int(self._has_bias_column)), value=1.0).cpu().numpy()
        ids = self._served.user_ids.take(users)
        yield "users", pa.table({"user_id": ids, "vector": _list_column(padded)})
        if terms:
            yield "pairs", self._pairs(ids, terms)

    def _pairs(self, user_ids: pa.Array, terms: list[PairTerms]) -> pa.Table:
        """One row for each pair whose terms do not add up to 0."""
        parts = [each.on_host() for each in terms]
        rows = np.concatenate([np.arange(len(user_ids)).repeat(np.diff(offsets)) for offsets, _, _ in parts])
        items, values = (np.concatenate([each[column] for each in parts]) for column in (1, 2))
        keys, kept = (rows << 32) | items, self._served.scorer.is_rankable[items]
        keys, places = np.unique(keys[kept], return_inverse=True)
        sums = np.bincount(places, values[kept]).astype(np.float32)
        rows, items = np.divmod(keys[sums != 0], 1 << 32)
        self._num_pairs = (self._num_pairs or 0) + len(rows)
        ids = {"user_id": user_ids.take(rows), "item_id": self._served.item_ids.take(items)}
        return pa.table(ids | {"value": sums[sums != 0]})

    def items(self) -> Iterator[list[FileRows]]:
        """Each rank that holds some in turn, a chunk at a time."""
        world, ranker = self._world, self._ranker
        fallback = ranker.fallback.pair_scores(ranker.own_items, ranker.own_items, ranker.own_items)
        counts = world.gather(len(ranker.own_items))
        for rank, count in enumerate(counts[:1] if ranker.scorer.divides_users else counts):
            for places in _chunks(count, _ROWS_AT_ONCE):
                yield [("items", self._own_items(places, fallback))] if rank == world.rank else []

    def _own_items(self, places: np.ndarray, fallback: np.ndarray) -> pa.Table:
        item_index, items = self._item_index, self._ranker.own_items[places]
        vectors = item_index.vectors[places[0] : places[-1] + 1].cpu().numpy()
        scale = np.ones(len(items)) if item_index.scale is None else item_index.scale[places]
        bias = np.zeros(len(items)) if item_index.bias is None else item_index.bias[places]
        if self._is_linear:
            vectors = np.column_stack([vectors * scale[:, None], *[bias] * self._has_bias_column])
        columns = {"item_id": self._served.item_ids.take(items), "vector": _list_column(vectors)}
        terms = {} if self._is_linear else {"scale": scale, "bias": bias}
        return pa.table(columns | terms | {"fallback_score": fallback[places]})


def _chunks(count: int, size: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def _list_column(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32, copy=False).ravel(), vectors.shape[1])


def _write(folder: Path, rounds: Iterable[list[FileRows]], world: World) -> None:
    """Each rank makes its own tables, and the first writes them."""
    with ExitStack() as opened:
        writers: dict[str, pq.ParquetWriter] = {}

        def append(by_rank: list[list[FileRows]]) -> None:
            for name, table in itertools.chain(*by_rank):
                if name not in writers:
                    repeated = ["user_id", "item_id"] if name == "pairs" else False
                    writer = pq.ParquetWriter(folder / f"{name}.parquet", table.schema, use_dictionary=repeated)
                    writers[name] = opened.enter_context(writer)
                writers[name].write_table(table)

        for own in rounds:
            world.on_first(partial(append, world.gather_on_first(own)))
        world.on_first(opened.close)
