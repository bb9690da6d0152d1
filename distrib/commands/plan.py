"""`popshift plan`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from distrib import console, options
from distrib.commands.printing import say
from distrib.commands.train_options import train_options
from distrib.parallel.placement import has_torchrec
from distrib.training import settings
from distrib.training.footprint import Workload, size_text
from distrib.training.plan import Plan, PlanOptions, Shape, plan_for, workload_of


def parse(given: Mapping[str, Any]) -> PlanOptions:
    own = {field.name for field in dataclasses.fields(Shape)}
    return PlanOptions(
        options.build(Shape, {key: value for key, value in given.items() if key in own}),
        train_options({key: value for key, value in given.items() if key not in own}),
    )


def help_text(given: Mapping[str, Any]) -> str:
    return options.help_text(Shape)


def plan(options: PlanOptions) -> Plan:
    workload = workload_of(options)
    made = plan_for(workload, options.shape.nodes * options.local_ranks)
    say("\n".join([*_describe(made, workload, options), *_verdict(made, workload, options)]))
    return made


def _describe(made: Plan, workload: Workload, options: PlanOptions) -> list[str]:
    train, layout, parts = workload.options, settings.layout_of(workload.options), made.footprint
    device = "GPU" if options.device == "cuda" else "host"
    on_gpu, on_host = parts.peaks(options.device)
    rows = [
        ("Tables and optimizer", device, parts.tables),
        ("A step", device, parts.step),
        ("Ranking", device, parts.ranking),
        ("Counts and indexes", "host", parts.indexes),
        ("A checkpoint's copy", "host", parts.copy),
        *([("Peak", "GPU", on_gpu)] if options.device == "cuda" else []),
        ("Peak", "host", on_host),
    ]
    idle = made.num_ranks - layout.num_groups
    feeding = f"; train.batch_size={layout.batch_size} would leave {idle:,} without rows" if idle > 0 else ""
    missing = train.parallel != "ddp" and made.num_ranks > 1 and not has_torchrec()
    checkpoint = parts.copy * made.num_ranks
    return [
        f"{train.method.name} on {train.backbone.name}: {workload.nodes['user']:,} users, "
        f"{workload.nodes['item']:,} items, {workload.num_rows:,} rows.",
        f"Placement: parallel={made.placement}, {made.num_ranks:,} rank{'s' * (made.num_ranks > 1)} on "
        f"{options.device}.{' TorchRec is not installed here; parallel=sharded needs it.' * missing}",
        f"Batch: train.batch_size={made.batch_size} gives each rank {made.batch_size // made.num_ranks:,} rows a "
        f"step{feeding}.",
        "",
        console.table(["Each rank", "Where", "Memory"], [[name, where, size_text(size)] for name, where, size in rows]),
        "",
        "The peak leaves out the idle process and mapped files.",
        f"Disk: {size_text(checkpoint)} a checkpoint, and up to "
        f"{size_text(checkpoint * (train.checkpoint.keep + 2) * (1 + train.refit))} for all that are kept.",
    ]


def _verdict(made: Plan, workload: Workload, options: PlanOptions) -> list[str]:
    if options.shape.memory_gb is None:
        return []
    room = options.shape.memory_gb * 1e9 / (1 if options.device == "cuda" else options.local_ranks)

    def fits(candidate: Plan) -> bool:
        # A rank without room for the copy writes its checkpoints in place.
        on_gpu, on_host = candidate.footprint._replace(copy=0).peaks(options.device)
        return (on_gpu if options.device == "cuda" else on_host) <= room

    if fits(made):
        return [f"It fits in the {size_text(room)} that a rank has."]
    more = range(options.shape.nodes + 1, 1025)
    enough = next((count for count in more if fits(plan_for(workload, count * options.local_ranks))), None)
    advice = f"nodes={enough} would" if enough else "more nodes would not help, so lower method.dim"
    return [f"It does not fit in the {size_text(room)} that a rank has; {advice}."]
