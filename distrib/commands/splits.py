"""`popshift splits`."""

from dataclasses import dataclass

from distrib import files
from distrib.commands.printing import say
from distrib.data.dataset import Dataset
from distrib.data.preparation.split_files import write_splits
from distrib.options import option


@dataclass(kw_only=True)
class SplitFilesOptions:
    """Write each split of a dataset as a Parquet file with the log's own ids.

    The columns are user_id, item_id and liked, and timestamp, rating, weight, hit and seen if the log has them.

    Example:
      popshift splits data=dataset out=splits
    """

    data: str = option("A prepared dataset.")
    out: str = option("The folder to write train.parquet, valid.parquet and the test files to.")
    overwrite: bool = option("Replace splits that are already there.", False)


def splits(options: SplitFilesOptions) -> None:
    dataset, out = Dataset(files.location_of(options.data)), files.location_of(options.out)
    write_splits(dataset, out, options.overwrite)
    sizes = ", ".join(f"{name}.parquet ({count:,} rows)" for name, count in dataset.manifest["rows"].items())
    say(f"Wrote {out}: {sizes}")
