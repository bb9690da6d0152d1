"""A layer of counted tables on disk: a folder with TABLE.offsets.npy, TABLE.ids.npy and TABLE.values.npy.

The last is empty where the ids hold the values too. The manifest has each table's mask for that. A signal's sums
by item are in SIGNAL.tally.npy.
"""

from functools import partial

import numpy as np

from distrib import files
from distrib.kernels.strongest import SparseRows
from distrib.models.signals.counts import Layer

KIND, FORMAT = "counts", 1
_ARRAYS = "offsets", "ids", "values"


def write_layer(layer: Layer, parent: files.Location) -> None:
    """One that was read from a run is linked or copied as it is."""
    if files.kind_of(folder := parent / layer.name) == KIND:
        return
    if layer.stored is not None:
        files.copy_output(layer.stored, folder)
        return
    with files.drafted_folder(folder, KIND, overwrite=True) as written:
        arrays = {
            written / f"{table}.{name}.npy": array
            for table, rows in layer.tables.items()
            for name, array in zip(_ARRAYS, rows.whole(), strict=True)
        } | {written / f"{signal}.tally.npy": array for signal, array in layer.tallies.items()}
        files.side_by_side(lambda path: np.save(path, arrays[path]), list(arrays))
        masks = {table: rows.mask for table, rows in layer.tables.items()}
        facts = {"tables": masks, "tallies": list(layer.tallies), "rows": layer.num_rows, "end_time": layer.end_time}
        files.write_json(written / "manifest.json", {"popshift": KIND, "format": FORMAT, **facts})


def read_layer(folder: files.Location) -> Layer:
    stored, none = files.Snapshot(folder, KIND, FORMAT), np.empty(0, np.int64)
    tables = {}
    for table, mask in stored.manifest["tables"].items():
        offsets, *entries = (stored[f"{table}.{name}.npy"] for name in _ARRAYS)
        ids, values = (file.covering(none, none) for file in entries)
        filled = entries if len(values) else entries[:1]
        tables[table] = SparseRows(offsets.array(), ids, values, mask, partial(_check, stored, filled))
    tallies = {signal: stored[f"{signal}.tally.npy"].array() for signal in stored.manifest["tallies"]}
    return Layer(folder.name, tables, tallies, stored.manifest["rows"], stored.manifest["end_time"], folder)


def _check(held: files.Snapshot, entries: list[files.CheckedFile], starts: np.ndarray, stops: np.ndarray) -> None:
    """`held` keeps a copy from S3 alive."""
    for file in entries:
        file.covering(starts, stops)
