"""`popshift splits`: a dataset's splits with the log's own ids, for other tools to train on."""

from contextlib import ExitStack
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distrib import console, files
from distrib.data.dataset import SIDES, Dataset
from distrib.options import option

FORMAT = 1


@dataclass(kw_only=True)
class SplitFilesOptions:
    """Write each split of a dataset as a Parquet file with the log's own ids.

    The columns are user_id, item_id and liked, and timestamp and rating if the log has them.

    Example:
      popshift splits data=dataset out=splits
    """

    data: str = option("A prepared dataset.")
    out: str = option("The folder to write train.parquet, valid.parquet and the test files to.")
    overwrite: bool = option("Replace splits that are already there.", False)


def write_splits(options: SplitFilesOptions) -> None:
    dataset, out = Dataset(files.path_of(options.data)), files.path_of(options.out)
    ids = {side: dataset.ids(side) for side in SIDES}

    def with_own_ids(rows: pa.RecordBatch | pa.Table) -> pa.Table:
        columns = {f"{side}_id": ids[side].take(rows[side]) for side in SIDES} | {"liked": rows["liked"]}
        if dataset.has_times:
            columns["timestamp"] = rows["time"].cast(pa.timestamp("ns", "UTC"))
        if dataset.has_ratings:
            columns["rating"] = rows["rating"]
        return pa.table(columns)

    with files.staged_folder(out, "set of splits", options.overwrite) as folder, ExitStack() as stack:
        rows = stack.enter_context(pq.ParquetFile(dataset.path / "rows.parquet"))
        schema = with_own_ids(rows.schema_arrow.empty_table()).schema
        writers = [stack.enter_context(pq.ParquetWriter(folder / f"{name}.parquet", schema)) for name in dataset.splits]
        for group in range(rows.num_row_groups):
            batch = rows.read_row_group(group)
            for place in pc.unique(batch["split"]).to_pylist():
                writers[place].write_table(with_own_ids(batch.filter(pc.field("split") == place)))
        manifest = {"popshift": "set of splits", "format": FORMAT, "fingerprint": dataset.fingerprint}
        files.write_json(folder / "manifest.json", manifest | {"rows": dataset.manifest["rows"]})
    sizes = ", ".join(f"{name}.parquet ({count:,} rows)" for name, count in dataset.manifest["rows"].items())
    console.say(f"Wrote {out}: {sizes}")
