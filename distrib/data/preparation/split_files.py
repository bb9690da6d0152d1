"""A dataset's splits with the log's own ids, for other tools to train on."""

from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import files
from distrib.data.blocks import Block, take
from distrib.data.dataset import SIDES, Dataset
from distrib.data.parts import TYPES

FORMAT = 1


def write_splits(dataset: Dataset, out: files.Location, overwrite: bool) -> None:
    ids = {side: dataset.ids(side) for side in SIDES}
    optional = {"time": dataset.has_times, "rating": dataset.has_ratings, "weight": dataset.has_weights}
    names = [*SIDES, "split", "liked", "hit", "seen", *filter(optional.get, optional)]
    options = dataset.manifest["options"]

    def with_own_ids(rows: Block) -> pa.Table:
        columns = {f"{side}_id": ids[side].take(rows[side]) for side in SIDES}
        columns["liked"] = rows["liked"] | rows["hit"]
        columns |= {name: rows[name] for name, option in (("hit", "hits"), ("seen", "seen")) if options.get(option)}
        if dataset.has_times:
            columns["timestamp"] = pa.array(rows["time"], pa.timestamp("ns", "UTC"))
        if dataset.has_weights:
            rows["weight"] = rows["weight"].clip(min=0)
        columns |= {name: pa.array(rows[name], from_pandas=True) for name in ("rating", "weight") if name in rows}
        return pa.table(columns)

    with files.drafted_folder(out, "set of splits", overwrite, [dataset.location]) as folder, ExitStack() as stack:
        schema = with_own_ids({name: np.empty(0, TYPES[name]) for name in names}).schema
        writers = [stack.enter_context(pq.ParquetWriter(folder / f"{name}.parquet", schema)) for name in dataset.splits]
        for rows in dataset.rows(dataset.splits, names, as_logged=True):
            for place in np.unique(rows["split"]):
                writers[place].write_table(with_own_ids(take(rows, rows["split"] == place)))
        manifest = {"popshift": "set of splits", "format": FORMAT, "fingerprint": dataset.fingerprint}
        files.write_json(folder / "manifest.json", manifest | {"rows": dataset.manifest["rows"]})
