"""The settings that follow from the data, so that defaults work on a new log."""

import math
from typing import Any

from distrib.data.history import History
from distrib.data.stream import Layout
from distrib.errors import UserError
from distrib.evaluation.selection import Validation
from distrib.models.backbones import BACKBONES
from distrib.models.registry import method_class
from distrib.runs.options import LoopOptions, TrainOptions

_SMALLEST_BATCH, _LARGEST_BATCH = 1024, 65536
_STEPS_AN_EPOCH = 400


def derive(options: TrainOptions, history: History) -> dict[str, Any]:
    """By dotted key, a value for each option that was left open. None depends on the number of ranks."""
    method = method_class(options.method.name)
    check_times(options, history.dataset.has_times)
    backbone = BACKBONES[options.backbone.name]
    of_method = method.derive(options.method, history)
    if options.train.default_epochs != LoopOptions().default_epochs:
        of_method.pop("train.default_epochs", None)
    return (
        {"train.batch_size": options.train.batch_size or default_batch_size(history.num_rows)}
        | {key if "." in key else f"method.{key}": value for key, value in of_method.items()}
        | {f"backbone.{key}": value for key, value in backbone.derive(options.backbone, history).items()}
    )


def check_times(options: TrainOptions, has_times: bool) -> None:
    for needs_times, name in (
        (method_class(options.method.name).needs_times, f"method={options.method.name}"),
        (options.train.order == "time", "train.order=time"),
    ):
        if needs_times and not has_times:
            raise UserError(f"{name} needs times, and this log has none; name their column with columns.time=")


def default_batch_size(num_rows: int) -> int:
    power_of_two = 2 ** round(math.log2(max(num_rows / _STEPS_AN_EPOCH, 1)))
    return min(max(power_of_two, _SMALLEST_BATCH), _LARGEST_BATCH)


def layout_of(options: TrainOptions) -> Layout:
    assert options.train.batch_size is not None
    return Layout(options.train.batch_size, min(options.train.group_size, options.train.batch_size))


def validation_for(history: History, options: TrainOptions) -> Validation | None:
    """None where there are too few validation users to choose anything by."""
    if "valid" not in history.dataset.splits:
        return None
    validation = Validation(history, options.select)
    return validation if validation.is_informative else None


def step_limit(options: TrainOptions, epochs: float, steps_per_epoch: int) -> int:
    steps = math.ceil(epochs * steps_per_epoch)
    return min(steps, options.train.max_steps or steps)


def epoch_limit(options: TrainOptions, validated: bool) -> int:
    train = options.train
    # That many epochs hold at least that many steps, so no default length cuts train.max_steps short.
    return (
        train.epochs or train.max_steps or (train.max_epochs if validated and train.patience else train.default_epochs)
    )
