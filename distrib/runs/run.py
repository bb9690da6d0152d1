"""A run's folder, which stands alone.

manifest.json    the options, what was derived from the data, and once finished, the models and their settings
dataset/         its own copy of the dataset
checkpoints/     to resume or extend it; serving does not need them
models/          the weights that were scored (`held_out`) and those that are served (`served`)
metrics.json, tensorboard/
"""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from distrib import files
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.errors import UserError
from distrib.files import Location
from distrib.models.model import Model
from distrib.parallel.dense import method_state
from distrib.parallel.world import World
from distrib.ranking.scorer import Scorer
from distrib.runs.manifest import Manifest, Role, StoredModel
from distrib.runs.options import TrainOptions
from distrib.runs.weights import StoredWeights


class Run:
    def __init__(self, path: Location) -> None:
        self.path = files.current(path)
        self.manifest = Manifest.read(self.path)

    @classmethod
    def finished(cls, path: Location) -> "Run":
        run = cls(path)
        if not run.manifest.models:
            raise UserError(f"{path} has not finished training; run its train command again to resume it")
        return run

    @cached_property
    def dataset(self) -> Dataset:
        dataset = Dataset(self.path / "dataset")
        if dataset.fingerprint != self.manifest.fingerprint:
            raise UserError(f"{dataset.path} is not the dataset that this run was trained on")
        return dataset

    @cached_property
    def options(self) -> TrainOptions:
        """With the derived values filled in."""
        return TrainOptions.from_flat(self.manifest.options | self.manifest.derived)

    @property
    def dial(self) -> float:
        """The built-in popularity dial, to which a user's `popularity` adds."""
        return self.manifest.dial

    @property
    def metrics(self) -> dict[str, Any]:
        return files.read_json(self.path / "metrics.json")

    def model(self, role: Role) -> Model:
        history = History(self.dataset, self.manifest.models[role].splits)
        return Model(self.options.method, self.options.backbone, history, self.options.seed)

    def weights_path(self, role: Role) -> Location:
        return self.path / "models" / self.manifest.models[role].name

    def weights(self, role: Role, world: World) -> StoredWeights:
        return StoredWeights(files.current(self.weights_path(role)), world)

    def scorer(self, role: Role, world: World) -> Scorer:
        return open_scorer(self.model(role), self.weights(role, world), world, self.manifest.half_life)

    def update_manifest(self, **changes: Any) -> None:
        self.manifest = dataclasses.replace(self.manifest, **changes)
        self.manifest.write(self.path)

    def finish(self, models: Mapping[Role, tuple[Location, History]], metrics: dict[str, Any], **settings: Any) -> None:
        """Keeps those checkpoints as the run's models. Until the manifest is replaced, any earlier ones still serve."""
        folder = self.path / "models"
        for checkpoint in {checkpoint for checkpoint, _ in models.values()}:
            files.copy_output(checkpoint, folder / checkpoint.name)
        files.write_json(self.path / "metrics.json", metrics)
        entries = {role: StoredModel(path.name, list(history.splits)) for role, (path, history) in models.items()}
        self.update_manifest(finished=True, models=entries, **settings)
        for stale in set(folder.iterdir()) - {folder / checkpoint.name for checkpoint, _ in models.values()}:
            files.remove_output(stale, "checkpoint")


def open_run(folder: Location, world: World) -> Run:
    """For all ranks: the manifest as the first one sees it, and the dataset on each node."""
    run = world.on_first(lambda: Run(folder))
    world.on_all(lambda: run.dataset.fingerprint, patient=True)
    return run


def write_new_manifest(folder: Location, options: TrainOptions, dataset: Dataset, **entries: Any) -> None:
    Manifest(fingerprint=dataset.fingerprint, options=options.flat(), **entries).write(folder)


def open_scorer(model: Model, stored: StoredWeights, world: World, half_life: float | None) -> Scorer:
    stored.check_shapes({spec.name: [spec.num_rows, spec.dim] for spec in model.specs})
    stored.load_dense(method_state(model.method.to(world.device)))
    return Scorer(model, stored, world, half_life)
