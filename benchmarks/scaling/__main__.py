"""The scaling test: trains at each number of ranks, placement and data size, and writes tables and plots. Linux only.

In `steps`, every rank takes the same number of rows a step, so the batch grows with the ranks. `job` is one whole
`train`, the same on any number of ranks, with each rank's CPU time by phase. Other options, such as method=tide or
method.dim=128, are `popshift train`'s.

Examples:
  python -m benchmarks.scaling out=scaling ranks=[1,2,4] scales=[1,10]
  sbatch --nodes=8 --gpus-per-node=8 --exclusive --wrap "python -m benchmarks.scaling out=scaling scales=[10]"
"""

import dataclasses
import itertools
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import records
from benchmarks.scaling import job
from benchmarks.scaling import output as scaling_output
from benchmarks.scaling.launch import Cluster, allocated_nodes
from distrib import files, options, resources
from distrib.commands.train_options import train_options
from distrib.data.dataset import Dataset
from distrib.data.preparation.prepare import PrepareOptions, prepare
from distrib.data.synth import SIZES, SynthOptions, synth
from distrib.errors import UserError
from distrib.models.method import Method
from distrib.models.registry import method_class
from distrib.options import option
from distrib.parallel.placement import has_torchrec
from distrib.parallel.world import choose_device
from distrib.runs.options import TrainOptions

# Options of `train` that the sweep sets, and what sets them.
_TAKEN = {"train.batch_size": "rows_per_rank", "train.max_steps": "steps", "train.epochs": "steps"}


@dataclass(kw_only=True)
class ScalingOptions:
    out: str = option("The folder for the tables and plots. Every node must see its parent, which holds scratch files.")
    measure: list[str] = option("The steps alone, the whole job, or both.", ["steps", "job"], choices=("steps", "job"))
    ranks: list[int] | None = option("By default, powers of two up to what the nodes hold.", None, minimum=1)
    parallel: list[str] | None = option(
        "Placements; by default all that are installed.", None, choices=("sharded", "ddp", "auto")
    )
    scales: list[int] = option("Sizes of the synthetic log, as multiples of `size`.", [1], minimum=1, maximum=1000)
    size: str = option("The synthetic log at scale 1.", "tencent", choices=[*SIZES])
    data: list[str] | None = option("Prepared datasets to use instead.", None)
    rows_per_rank: int = option("Rows that each rank takes in a step.", 4096, minimum=1)
    steps: int = option("Timed steps at each point.", 300, minimum=1)
    ranks_per_node: int | None = option("By default, a node's GPUs or else its cores.", None, minimum=1)
    threads: int | None = option("Cores for a rank; by default, its share on the fullest node.", None, minimum=1)
    record: str | None = option("Also keep the figures as benchmarks/results/NAME.json.", None)
    overwrite: bool = option("Replace the results in `out`.", False)


def sweep(given: ScalingOptions, train: list[str]) -> None:
    """`train` is options of `popshift train`."""
    training = _checked(given, train)
    on_gpus, cores = choose_device(training.device).type == "cuda", resources.cores_per_rank(1)
    slots = torch.cuda.device_count() if on_gpus else cores
    cluster = Cluster(allocated_nodes(), given.ranks_per_node or slots, on_gpus)
    most = len(cluster.nodes) * cluster.ranks_per_node
    counts = sorted({*(given.ranks or (1 << power for power in range(most.bit_length())))})
    fullest = max(cluster.spread(count)[1] for count in counts)
    threads = given.threads or max(1, cores // fullest)
    placements = given.parallel or ["sharded"] * has_torchrec() + ["ddp"]
    out, points, jobs, failed = files.path_of(given.out), [], [], []
    with files.drafted_folder(out, "scaling test", given.overwrite) as folder:
        datasets = _datasets(given, folder.parent)
        for name, placement, ranks in itertools.product(datasets, dict.fromkeys(placements), counts):
            label = f"{name}, {placement}, {ranks} rank{'s' * (ranks > 1)}"
            print(f"Measuring {label}", flush=True)
            point, where = {"data": name, "parallel": placement, "ranks": ranks}, (cluster, ranks, threads)
            arguments, scratch = [*train, f"data={datasets[name]}", f"parallel={placement}"], folder.parent / "point"
            if "steps" in given.measure:
                asked = {"train": [*arguments, f"train.batch_size={ranks * given.rows_per_rank}"], "steps": given.steps}
                if not (measured := _measure(*where, asked, scratch)):
                    failed.append(label)
                    continue
                points.append(point | measured)
            if "job" in given.measure:
                if not (by_rank := job.measure(*where, arguments, scratch)):
                    failed.append(label)
                    continue
                jobs.append([point | each for each in by_rank])
        if not (points or jobs):
            raise UserError("every point failed; the errors are above")
        if points:
            caption = (
                f"{training.method.name} on {training.backbone.name}, {given.rows_per_rank:,} rows a rank, "
                f"{given.steps:,} steps. A rank is on {points[0]['device']} with {threads} thread{'s' * (threads > 1)}."
            )
            if fullest * threads > cores:
                caption += f" Up to {fullest} ranks share {cores} cores, so their times do not show scaling."
            if failed:
                caption += f" Failed: {'; '.join(failed)}."
            print(scaling_output.write(folder, scaling_output.rows_of(points), caption))
        if jobs:
            print(job.write(folder, jobs))
        if given.record:
            records.save(given.record, {"steps": scaling_output.rows_of(points), "job": job.summary(jobs)})
        manifest = {"popshift": "scaling test", "format": 1, "options": dataclasses.asdict(given), "train": train}
        files.write_json(folder / "manifest.json", manifest)
    if failed:
        raise UserError(f"{'; '.join(failed)} failed, with the errors above; the other points are in {out}")
    print(f"The tables and plots are in {out}")


def _checked(given: ScalingOptions, train: list[str]) -> TrainOptions:
    typed = options.split_arguments(train)
    for key in _TAKEN.keys() & typed.keys() if "steps" in given.measure else ():
        raise UserError(f"the sweep sets {key}; use {_TAKEN[key]}=, or measure=[job]")
    if "steps" in given.measure and "auto" in (given.parallel or ()):
        raise UserError("the steps are measured under a named placement; parallel=auto needs measure=[job]")
    training = train_options(typed)
    if method_class(training.method.name).tables is Method.tables:
        raise UserError(f"method={training.method.name} has nothing to train")
    if given.rows_per_rank % training.train.group_size:
        raise UserError(f"rows_per_rank= must be a multiple of train.group_size, {training.train.group_size}")
    if not (given.data or given.scales):
        raise UserError("scales= is empty")
    return training


def _datasets(given: ScalingOptions, scratch: Path) -> dict[str, Path]:
    """By a label, which is made here so that a path's characters never reach a table."""
    if given.data:
        opened = [Dataset(files.path_of(path)) for path in given.data]
        return {f"{place}: {each.manifest['rows']['train']:,} rows": each.path for place, each in enumerate(opened, 1)}
    datasets = {}
    for scale in sorted({*given.scales}):
        log = scratch / f"log-{scale}.parquet"
        synth(SynthOptions(out=str(log), size=given.size, scale=scale))
        dataset = prepare(PrepareOptions(input=str(log), out=str(scratch / f"dataset-{scale}")))
        datasets[f"{given.size} × {scale}"] = dataset.path
    return datasets


def _measure(cluster: Cluster, ranks: int, threads: int, asked: dict[str, Any], folder: Path) -> dict[str, Any] | None:
    """In new processes, so that no point inherits another's memory."""
    files.write_json(folder / "job.json", asked)
    failed = cluster.run(ranks, threads, "benchmarks.scaling.rank", str(folder))
    measured = None if failed else files.read_json(folder / "measured.json")
    shutil.rmtree(folder)
    return measured


def main(arguments: list[str]) -> None:
    if not arguments or {"-h", "--help"} & {*arguments}:
        print(f"{__doc__}\nOptions:\n{options.describe(ScalingOptions)}")
        return
    keys = {field.name for field in dataclasses.fields(ScalingOptions)}
    typed = options.split_arguments(arguments)
    own = options.build(ScalingOptions, {key: value for key, value in typed.items() if key in keys})
    sweep(own, [f"{key}={value}" for key, value in typed.items() if key not in keys])


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (UserError, OSError) as error:
        sys.exit(f"scaling: {error}")
