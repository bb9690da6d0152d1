"""The options of `popshift update`."""

from dataclasses import dataclass, field

from distrib.options import option
from distrib.runs.options import CheckpointOptions


@dataclass(kw_only=True)
class UpdateOptions:
    """Continue a run on more log, with its new users and items, as a new run. The same command again resumes.

    Example:
      popshift update run=runs/monday input=events/day=2026-01-06 out=runs/tuesday
    """

    run: str = option("The run to continue. It is not changed.")
    input: str = option("More log, read as the run's own was: a file, a folder or a glob, local or s3://.")
    out: str = option("The new run's folder.")
    epochs: int | None = option(
        "Passes over the new rows; by default half as many as the run was trained for.",
        None,
        minimum=1,
    )
    replay: float = option("Rows of the whole log to train on beside each new row.", 1.0, minimum=0, maximum=100)
    parallel: str = option("How tables are placed on ranks.", "auto", choices=("auto", "sharded", "ddp"))
    device: str = option("Where to train.", "auto", choices=("auto", "cpu", "cuda"))
    overwrite: bool = option("Replace another run in `out`, once the new one is whole.", False)
    checkpoint: CheckpointOptions = field(default_factory=CheckpointOptions)
