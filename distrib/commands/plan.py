"""`popshift plan`."""

import math
from collections.abc import Mapping
from typing import Any

from distrib import console, options
from distrib.commands.printing import say
from distrib.commands.train_options import train_options
from distrib.jobs import settings
from distrib.jobs.footprint import COUNTED_BYTES, Workload, size_text
from distrib.jobs.plan import Plan, PlanOptions, Shape, fewest_nodes, plan_for, workload_of
from distrib.parallel.placement import try_torchrec
from distrib.training import preemption

# Bytes a second from one node to shared storage. Only a guess: a job measures its own saves.
_WRITE_RATE = 500e6


def parse(given: Mapping[str, Any]) -> PlanOptions:
    shape, rest = options.build_own(Shape, given)
    return PlanOptions(shape, train_options(rest))


def help_text(given: Mapping[str, Any]) -> str:
    return options.help_text(Shape)


def plan(options: PlanOptions) -> Plan:
    with workload_of(options) as workload:
        made = plan_for(workload, options.hardware(options.shape.nodes))
        described = _summary(made, workload), _tables(made, workload), _memory(made, workload)
        say("\n\n".join(filter(None, [*described, _verdict(made, workload, options)])))
    return made


def _summary(made: Plan, workload: Workload) -> str:
    train, layout, num_ranks = workload.options, settings.layout_of(workload.options), made.hardware.num_ranks
    idle = num_ranks - layout.num_groups
    feeding = f"; train.batch_size={layout.batch_size} would leave {idle:,} without rows" if idle > 0 else ""
    reason = f": {made.reason}" if made.reason and num_ranks > 1 else ""
    missing = ""
    if made.placement == "sharded" and (problem := try_torchrec(None)):
        missing = (
            f"\n{problem}, so the tables below are split evenly. With the `cpu` extra (docs/install.md) TorchRec's "
            "planner places them, in host memory if need be."
        )
    return (
        f"{train.method.name} on {train.backbone.name}: {workload.nodes['user']:,} users, "
        f"{workload.nodes['item']:,} items, {workload.num_rows:,} rows.\n"
        f"Placement: parallel={made.placement}, {num_ranks:,} rank{'s' * (num_ranks > 1)} on "
        f"{made.hardware.device}{reason}.{missing}\n"
        f"Batch: train.batch_size={made.batch_size} gives each rank {made.batch_size // num_ranks:,} rows a "
        f"step{feeding}."
    )


def _tables(made: Plan, workload: Workload) -> str:
    rows = []
    for spec in workload.specs:
        sharding = made.shardings[spec.name]
        held = sharding.held_rows(spec, made.hardware.num_ranks, sharding.rank) * (sharding.width(spec) + 1) * 4
        ranks = f"rank {sharding.rank}" if sharding.kind == "table_wise" else "all"
        where = "GPU" if made.hardware.device == "cuda" and not sharding.in_host_memory else "host"
        rows.append([spec.name, f"{spec.num_rows:,} × {spec.dim}", sharding.kind, ranks, where, size_text(held)])
    return console.table(["Table", "Shape", "Sharding", "Ranks", "Where", "On a rank"], rows) if rows else ""


def _memory(made: Plan, workload: Workload) -> str:
    train, parts, on_gpus = workload.options, made.footprint, made.hardware.device == "cuda"
    device = "GPU" if on_gpus else "host"
    on_gpu, on_host = parts.peaks(made.hardware.device)
    rows = [
        ("Tables and optimizer", device, parts.tables),
        ("A step", device, parts.step),
        ("Ranking", device, parts.ranking),
        *[("Indexes and counted tables", device, parts.gpu_indexes)] * bool(parts.gpu_indexes),
        *[("Tables too large for the GPU", "host", parts.host_tables)] * bool(parts.host_tables),
        ("Counts and indexes", "host", parts.indexes),
        ("Rows being read", "host", parts.loading),
        ("Saving a checkpoint", "host", parts.saving),
        *[("Peak", "GPU", on_gpu)] * on_gpus,
        ("Peak", "host", on_host),
    ]
    checkpoint = sum(spec.num_rows * (spec.dim + 1) * 4 for spec in workload.specs)
    counted = COUNTED_BYTES * sum(workload.needs(1).counted_entries)
    counts = f" The counted tables take up to {size_text(counted)} more." * bool(counted)
    seconds = checkpoint / (made.hardware.num_ranks / made.hardware.local_ranks) / _WRITE_RATE
    return (
        console.table(["Each rank", "Where", "Memory"], [[name, where, size_text(size)] for name, where, size in rows])
        + "\n\nThe peak leaves out the idle process and mapped files.\n"
        f"Disk: {size_text(checkpoint)} a checkpoint, and up to "
        f"{size_text(checkpoint * (train.checkpoint.keep + 2) * (1 + train.refit))} for all that are kept.{counts}\n"
        f"At {size_text(_WRITE_RATE)}/s from each node a save takes {seconds:,.0f} s, and stopping needs a warning of "
        f"{preemption.warning_for(seconds):,} s."
    )


def _verdict(made: Plan, workload: Workload, options: PlanOptions) -> str:
    hardware, parts = made.hardware, made.footprint
    on_gpu, on_host = parts.peaks(hardware.device)
    knows_host = math.isfinite(hardware.host_bytes)
    if hardware.device == "cpu" and not knows_host:
        return ""
    room = f"the {size_text(hardware.gpu_bytes or hardware.host_bytes)} that a rank has"
    if hardware.device == "cuda" and options.shape.memory_gb is None:
        room = f"a GPU of {size_text(hardware.gpu_bytes)} (memory_gb= names another size)"
    node = f"{size_text(on_host * hardware.local_ranks)} of host memory"
    if parts.fits(hardware):
        verdict = f"It fits in {room}"
        if hardware.device == "cuda":
            verdict += f", and takes {node} on each node" if knows_host else f" if each node has {node}"
        if parts.host_tables and (enough := fewest_nodes(workload, options)):
            verdict += f"; nodes={enough} would keep every table on the GPUs, which is faster"
        return f"{verdict}."
    if hardware.device == "cuda" and on_gpu <= hardware.gpu_bytes:
        room = f"a node's {size_text(hardware.host_bytes * hardware.local_ranks)}, as it needs {node}"
    enough = fewest_nodes(workload, options)
    advice = f"nodes={enough} would" if enough else "more nodes would not help, so lower method.dim or add memory"
    return f"It does not fit in {room}; {advice}."
