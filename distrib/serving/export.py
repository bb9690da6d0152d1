"""`popshift export`: the served model's vectors and scoring rule, for another index."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import console, files
from distrib.errors import UserError
from distrib.evaluation.ranker import Ranker
from distrib.evaluation.topk import Catalogue
from distrib.options import option
from distrib.parallel import world as ranks
from distrib.parallel.world import World
from distrib.serving.options import RankingOptions
from distrib.serving.served import Served
from distrib.training.run import Run

FORMAT = 1
_ROWS_AT_ONCE = 65536
_DOT = "dot(user.vector, item.vector)"
_LINKS = {"identity": _DOT, "softplus": f"log(1 + exp({_DOT}))", "elu_plus_one": f"(elu({_DOT}) + 1)"}


@dataclass(kw_only=True)
class ExportOptions(RankingOptions):
    """Write the user and item vectors as Parquet, with the log's own ids, and the rule that scores them.

    Example:
      popshift export run=runs/first out=vectors
    """

    run: str = option("The run's folder.")
    out: str = option("The folder to write to.")
    mode: str | None = option("The way to rank to export, for a method with several.", None)
    overwrite: bool = option("Replace an export that is already there.", False)


def export(options: ExportOptions) -> None:
    if "://" in options.out:
        raise UserError(f"out={options.out}: an export is a local folder")
    out = files.path_of(options.out)
    with ranks.join(options.device) as world, ExitStack() as publishing:
        run = Run.finished(files.path_of(options.run))
        folder = world.on_first(lambda: publishing.enter_context(files.staged_folder(out, "export", options.overwrite)))
        served = Served(run, world)
        ranker = served.ranker(options.mode, options.popularity)
        if ranker.catalogue is None:
            raise UserError(f"method={run.options.method.name} has no vectors to export; recommend writes its lists")
        vectors = _Vectors(served, ranker, ranker.catalogue)
        _write(folder / "items.parquet", vectors.items(), world)
        _write(folder / "users.parquet", vectors.users(), world)
        manifest = vectors.manifest() | {"popularity": run.dial + options.popularity}
        world.on_first(lambda: files.write_json(folder / "manifest.json", manifest))
        world.on_first(publishing.close, patient=True)
    console.say(
        f"Wrote {manifest['users']:,} user and {manifest['items']:,} item vectors of length {manifest['dim']} to {out}"
        f"\nscore = {manifest['score']}"
    )


class _Vectors:
    """Without a link, each item's scale and bias are folded into its vector, so that the score is an inner product."""

    def __init__(self, served: Served, ranker: Ranker, catalogue: Catalogue) -> None:
        self._served, self._ranker, self._catalogue, self._world = served, ranker, catalogue, served.world
        self._is_inner_product = catalogue.link == "identity"
        self._has_bias_column = self._is_inner_product and catalogue.bias is not None

    def manifest(self) -> dict[str, Any]:
        run, history, link = self._served.run, self._ranker.history, self._catalogue.link
        return {
            "popshift": "export",
            "format": FORMAT,
            "fingerprint": run.dataset.fingerprint,
            "method": run.options.method.name,
            "mode": self._ranker.mode,
            "users": history.num_users,
            "items": history.num_items,
            "dim": self._catalogue.vectors.shape[1] + self._has_bias_column,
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
        catalogue, items = self._catalogue, self._ranker.own_items[places]
        vectors = catalogue.vectors[places[0] : places[-1] + 1].cpu().numpy()
        scale = np.ones(len(items)) if catalogue.scale is None else catalogue.scale[places]
        bias = np.zeros(len(items)) if catalogue.bias is None else catalogue.bias[places]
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
