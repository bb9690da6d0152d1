"""A table's data, prepared once and checked before any training."""

from pathlib import Path

from benchmarks.tables.catalogue import Data
from benchmarks.tables.records import Records
from distrib import files
from distrib.commands.train_options import train_options
from distrib.data.dataset import Dataset
from distrib.errors import UserError
from distrib.jobs.source import TrainingData


def open_dataset(data: Data, location: str, scratch: Path, records: Records) -> Dataset:
    """A copy in `scratch`, so that the runs beside it can link to its files."""
    is_prepared = files.kind_of(files.path_of(location)) == "dataset"
    given = {"method": "popular", "data": location} | ({} if is_prepared else {"split": data.split_rule})
    dataset = TrainingData(train_options(given)).write(scratch / data.name)
    if dataset.split_rule != data.split_rule:
        raise UserError(f"{data.title}'s table needs split={data.split_rule}, and {location} has {dataset.split_rule}")
    if data.has_times and not (dataset.has_times and dataset.has_ratings):
        raise UserError(f"{data.title}'s table needs times and ratings, and {location} lacks one of them")
    if "valid" not in dataset.splits or (data.split_rule == "given" and "test" not in dataset.splits):
        raise UserError(f"{data.title}'s table needs the splits train, valid and test, and {location} lacks one")
    records.check_fingerprint(data.name, dataset.fingerprint)
    record = {"kind": "dataset", "data": data.name, "fingerprint": dataset.fingerprint}
    if not records.find(record):
        records.add(record | {name: dataset.manifest[name] for name in ("users", "items", "rows")})
    return dataset
