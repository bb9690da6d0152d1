"""A dataset's splits with the log's own ids, for other tools to train on."""

from contextlib import ExitStack
from pathlib import Path
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distrib import console, files
from distrib.data.dataset import SIDES, Dataset
from distrib.options import option

FORMAT = 1




def write_splits(dataset: Dataset, out: Path, overwrite: bool) -> None:
    ids = {side: dataset.ids(side) for side in SIDES}

    def with_own_ids(rows: pa.RecordBatch | pa.Table) -> pa.Table:
        columns = {f"{side}_id": ids[side].take(rows[side]) for side in SIDES} | {"liked": rows["liked"]}
        if dataset.has_times:
            columns["timestamp"] = rows["time"].cast(pa.timestamp("ns", "UTC"))
        if dataset.has_ratings:
            columns["rating"] = rows["rating"]
        return pa.table(columns)

    with files.staged_folder(out, "set of splits", overwrite) as folder, ExitStack() as stack:
        rows = stack.enter_context(pq.ParquetFile(dataset.path / "rows.parquet"))
        schema = with_own_ids(rows.schema_arrow.empty_table()).schema
        writers = [stack.enter_context(pq.ParquetWriter(folder / f"{name}.parquet", schema)) for name in dataset.splits]
        for group in range(rows.num_row_groups):
            batch = rows.read_row_group(group)
            for place in pc.unique(batch["split"]).to_pylist():
                writers[place].write_table(with_own_ids(batch.filter(pc.field("split") == place)))
        manifest = {"popshift": "set of splits", "format": FORMAT, "fingerprint": dataset.fingerprint}
        files.write_json(folder / "manifest.json", manifest | {"rows": dataset.manifest["rows"]})
