"""Options shared by the commands that rank with a run."""

from dataclasses import dataclass

from distrib.options import option


@dataclass(kw_only=True)
class DeviceOptions:
    device: str = option("Where to score.", "auto", choices=("auto", "cpu", "cuda"))
    kernels: str = option("With tensor, any device runs the code that a GPU runs.", "auto", choices=("auto", "tensor"))


@dataclass(kw_only=True)
class RankingOptions(DeviceOptions):
    popularity: float = option(
        "The dial: above 0 favours recently popular items, below 0 niche ones.", 0.0, minimum=-4, maximum=4
    )


@dataclass(kw_only=True)
class ListOptions(DeviceOptions):
    run: str = option("The run's folder.")
    out: str = option(
        "A .csv or .parquet file, or a folder of Parquet parts; local or s3://. "
        "On several ranks or on S3, a .parquet name is a folder of parts too."
    )
    spreadsheet: bool | None = option(
        "In a CSV, ids that a spreadsheet could run as formulas get a ' before them. "
        "true does so for every id that starts with a sign; false for none.",
        None,
    )
    overwrite: bool = option("Replace `out` if it exists.", False)
