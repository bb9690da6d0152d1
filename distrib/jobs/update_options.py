"""The options of `popshift update`."""

from dataclasses import dataclass, field

from distrib.data.prepare_options import LARGEST_VALUE
from distrib.errors import UserError
from distrib.options import option
from distrib.runs.options import CheckpointOptions

# Rows of the whole history beside each new one, in every stage of the walk.
REPLAY = 1.0


@dataclass(kw_only=True)
class UpdateOptions:
    """Score a run on more log, then continue it on those rows, as a new run. The same command again resumes.

    Example:
      popshift update run=runs/monday input=events/day=2026-01-06 out=runs/tuesday min_lift=0.05
    """

    run: str = option("The run to continue. It is not changed.")
    input: str | None = option("More log, read as the run's own was: a file, a folder or a glob, local or s3://.", None)
    out: str = option("The new run's folder.")
    catalog: str | None = option("A catalogue with items to add, or to describe anew.", None)
    forget_users: str | None = option("A file of user ids, whose rows, ids and vectors the new run leaves out.", None)
    weights: dict[str, float] | None = option(
        "Weights for events that the run has not met, such as {share:2}, or new ones for the rows from now on.",
        None,
        minimum=0,
        maximum=LARGEST_VALUE,
    )
    accept: bool = option("Learn the rows however unlike the recent nights they are, with those just held.", False)
    min_lift: float | None = option(
        "Write the run, and then exit with status 3 if the last nights' lift over the best baseline is clearly "
        "below this. It is a fraction: 0.05 is 5% above.",
        None,
        minimum=-1,
    )
    epochs: int | None = option(
        "Passes over the new rows; by default half as many as the run was trained for.",
        None,
        minimum=1,
    )
    replay: float = option("Rows of the whole log to train on beside each new row.", REPLAY, minimum=0, maximum=100)
    parallel: str = option("How tables are placed on ranks.", "auto", choices=("auto", "sharded", "ddp"))
    device: str = option("Where to train.", "auto", choices=("auto", "cpu", "cuda"))
    kernels: str = option("tensor runs, on any device, the code that a GPU runs.", "auto", choices=("auto", "tensor"))
    overwrite: bool = option("Replace another update in `out`, once the new one is whole.", False)
    checkpoint: CheckpointOptions = field(default_factory=CheckpointOptions)

    def __post_init__(self) -> None:
        if not (self.input or self.catalog or self.forget_users or self.weights or self.accept):
            raise UserError("nothing to update with; give input=, catalog=, forget_users=, weights= or accept=true")
