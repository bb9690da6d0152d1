"""The methods, backbones and placements that the contract covers, and a model of any of them to look inside."""

import numpy as np
import pytest

from distrib import options
from distrib.commands.train_options import train_options
from distrib.data.history import History
from distrib.data.stream import open_stream
from distrib.jobs import settings
from distrib.models.backbones import BACKBONES
from distrib.models.method import Method
from distrib.models.model import Model
from distrib.models.registry import method_class, method_names
from distrib.runs.options import TrainOptions

TRAINED = [name for name in method_names() if method_class(name).loss is not Method.loss]
_FORMS = {"lightgcn": ["exact", "scalable"]}
BACKBONE_CASES = {
    f"{name}_{form}" if form else name: [f"backbone={name}", *([f"backbone.form={form}"] if form else [])]
    for name in BACKBONES
    for form in _FORMS.get(name, [None])
}
PLACEMENTS = ["ddp", pytest.param("sharded", marks=pytest.mark.sharded)]


def open_model(dataset, *arguments):
    """The options as `train` would derive them, the model, and one rank's stream of whole batches."""
    history = History(dataset, ["train"])
    chosen = train_options(options.split_arguments(arguments))
    chosen = TrainOptions.from_flat(chosen.flat() | settings.derive(chosen, history))
    model, layout = Model(chosen.method, chosen.backbone, history, chosen.seed), settings.layout_of(chosen)
    stream = open_stream(history, "shuffle", layout, np.arange(layout.num_groups), 0, model.method.reads_times)
    return chosen, model, stream


def rows_at(stream, step):
    return next(stream.steps(step, step + 1))
