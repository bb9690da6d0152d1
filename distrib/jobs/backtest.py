"""`popshift backtest`: several methods and seeds, each on its own walk through a log's last periods."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from distrib import files
from distrib.console import logger
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.errors import UserError
from distrib.evaluation.baselines import Baselines
from distrib.evaluation.external import ExternalLists, served_users
from distrib.evaluation.external_file import read_entries
from distrib.evaluation.metrics import K
from distrib.evaluation.scoring import ListSource, score_split, score_users
from distrib.evaluation.truth import Truth
from distrib.evaluation.value import item_values
from distrib.evaluation.visit_scores import score_visits
from distrib.jobs import backtest_lists, backtest_results, footprint
from distrib.jobs.backtest_job import BacktestJob, BacktestManifest
from distrib.jobs.backtest_options import Backtest
from distrib.jobs.backtest_results import PeriodRecord
from distrib.jobs.walk import Walk
from distrib.parallel.world import World, join
from distrib.runs.claim import claimed
from distrib.runs.manifest import StoredModel
from distrib.runs.options import TrainOptions
from distrib.runs.run import Chosen, Trained
from distrib.training import checkpoints, preemption

_EXAMPLE_USERS = 5


class _Period(NamedTuple):
    truth: Truth
    unserved: Truth | None  # the users for whom the system of `against=` has no list
    limit: int

    @property
    def example_users(self) -> np.ndarray:
        return self.truth.users(_EXAMPLE_USERS, below=History(self.truth.dataset, self.truth.learnt).num_users)

    def record(self, ranker: ListSource) -> PeriodRecord:
        scored, users = score_users(ranker, self.truth, [K], self.limit), self.example_users
        if self.unserved:
            scored.metrics["unserved"] = score_split(ranker, self.unserved, [K], self.limit)
        shares = ranker.world.gather(ranker.top(users, K, self.truth.masked).items.tolist()) if len(users) else []
        lists = [[item for item in items if item >= 0] for share in shares for items in share]
        return {"metrics": scored.metrics, "ndcg": scored.ndcg.tolist(), "lists": lists}


def backtest(plan: Backtest, write_page: Callable[[files.Location], None]) -> files.Location:
    """`write_page` sees the folder once its scores are in it, on the first rank."""
    first = plan.trainings[0]
    with join(first.device, first.train.timeout, first.kernels) as world, preemption.stopping_at_once():
        with claimed(BacktestJob(plan, footprint.fit_check(first.parallel, world)), world) as claim:
            if claim.is_finished:
                logger.info(f"{claim.out} already holds this backtest.")
            else:
                _score_all(claim.folder, plan, world)
                world.on_first(lambda: _finish(claim.folder, write_page), patient=True)
        return claim.out


def _score_all(folder: files.Location, plan: Backtest, world: World) -> None:
    opened: list[Dataset] = []
    # From S3, each node fetches its own copy.
    world.on_all(lambda: opened.append(Dataset(folder / "dataset")), patient=True)
    dataset, limit = opened[0], plan.trainings[0].train.scored_users
    derived, history = world.on_first(lambda: BacktestManifest.read(folder).derived), History(dataset, ["train"])
    values, against = item_values(dataset, plan.options.value), plan.options.against
    periods = [_Period(Truth(dataset, split, values), None, limit) for split in dataset.splits[2:]]
    baselines = [Baselines.validated(history, world)]
    for period in periods[:-1]:
        baselines.append(baselines[-1].after(period.truth, world))
    lists = world.on_first(lambda: backtest_lists.system_files(plan, dataset))
    if against in lists:
        serves = world.on_first(lambda: [served_users(file, dataset) for file in lists[against]], patient=True)
        periods = [
            _Period(period.truth.among(kept), period.truth.among(~kept), limit)
            for period, kept in zip(periods, serves, strict=True)
        ]
    if not any(len(period.truth.users()) for period in periods):
        raise UserError("no user is left to score in these periods")
    systems = world.on_first(
        lambda: {name: list(map(_score_file, files, periods)) for name, files in lists.items()}, patient=True
    )
    methods: dict[str, list[list[PeriodRecord]]] = {}
    for training, seed in itertools.product(plan.trainings, plan.seeds):
        name = training.method.name
        options = TrainOptions.from_flat(training.flat() | derived[name] | {"seed": seed})
        records = _walk(folder / "walks" / f"{name}-{seed}", options, history, baselines, periods, world)
        methods.setdefault(name, []).append(records)
    rivals = _score_baselines(baselines, periods, world)
    users, examples = [each.truth.users(limit) for each in periods], [each.example_users.tolist() for each in periods]
    world.on_first(
        lambda: backtest_results.write(folder, dataset, plan, methods, systems, rivals, users, examples), patient=True
    )


def _finish(folder: files.Location, write_page: Callable[[files.Location], None]) -> None:
    write_page(folder)
    dataclasses.replace(BacktestManifest.read(folder), finished=True).write(folder)
    files.remove(folder / "walks")


def _walk(
    folder: files.Location,
    options: TrainOptions,
    history: History,
    baselines: Sequence[Baselines],
    periods: Sequence[_Period],
    world: World,
) -> list[PeriodRecord]:
    """Each period's record is kept with the model that it scored, so the walk can go on from the last one."""
    walk, paths = Walk(folder, options, world), [folder / f"{each.truth.split}.json" for each in periods]
    records = world.on_first(lambda: [files.read_json(path) for path in paths if path.exists()])
    if len(records) == len(periods):
        return records
    if records:
        trained = Trained.found_in(folder / "checkpoints", StoredModel.read(records[-1]["model"]))
        walk.start_at(history.dataset, trained, Chosen(**records[-1]["chosen"]))
        logger.info(f"Resuming {options.method.name} with seed {options.seed} after period {len(records)}.")
    else:
        walk.fit(history, baselines[0])
    for period, path in zip(periods[len(records) :], paths[len(records) :], strict=True):
        latest = period.truth.learnt[-1]
        if records:
            walk.adjust(latest, baselines[len(records)])
        walk.learn([latest], latest)
        ranker, rivals = walk.ranker(), walk.baselines.rankers(walk.model.history, world)
        record = period.record(ranker) | {"visits": score_visits(ranker.scorer, ranker, rivals, period.truth, [K])}
        record |= {
            "model": dataclasses.asdict(walk.kept(with_counts=False).stored),
            "chosen": dataclasses.asdict(walk.chosen),
        }
        records.append(record)
        world.on_first(partial(_keep, record, path, walk.trained))
    world.on_first(lambda: checkpoints.prune(folder / "checkpoints"))
    return records


def _keep(record: PeriodRecord, path: files.Location, trained: Trained) -> None:
    files.write_json(path, record)
    checkpoints.prune(trained.checkpoint.parent, keep=[trained.checkpoint])


def _score_baselines(
    baselines: Sequence[Baselines], periods: Sequence[_Period], world: World
) -> dict[str, list[PeriodRecord]]:
    records: dict[str, list[PeriodRecord]] = {name: [] for name in baselines[0].half_lives}
    for period, own in zip(periods, baselines, strict=True):
        for name, ranker in own.rankers(History(period.truth.dataset, period.truth.learnt), world).items():
            records[name].append(period.record(ranker) | {"half_life": own.half_lives[name]})
    return records


def _score_file(file: Sequence[str], period: _Period) -> PeriodRecord:
    truth = period.truth
    lists = ExternalLists(read_entries(file, truth.dataset), truth)
    faults = lists.entries.counts | lists.shortfalls(truth, truth.users(period.limit), K)
    return period.record(lists) | {"faults": faults}
