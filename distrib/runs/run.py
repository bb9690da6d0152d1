"""A run's folder, which stands alone.

manifest.json    see manifest.py
dataset/         its own copy of the dataset
checkpoints/     to resume or extend it; serving does not need them
models/          the weights that were scored and those that are served
counts/          the counted tables of the default method
metrics.json, tensorboard/
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

from distrib import files
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.errors import UserError
from distrib.evaluation.baselines import POPULAR, Baselines, HalfLives
from distrib.evaluation.truth import learnt_before
from distrib.files import Location
from distrib.models.model import Model
from distrib.models.signals.blend import Fitted
from distrib.models.signals.counts import Counts, Layer
from distrib.models.table import shapes_of
from distrib.parallel.dense import method_state
from distrib.parallel.world import World
from distrib.ranking.scorer import Scorer
from distrib.resources import free_host_bytes
from distrib.runs import counts
from distrib.runs.manifest import FORMAT, Manifest, Role, StoredModel
from distrib.runs.migrate import AveragedWeights, blend_of_format_2
from distrib.runs.options import TrainOptions
from distrib.runs.weights import StoredWeights

Result = TypeVar("Result")

_MOST_BYTES_COPIED = 1 << 30


@dataclass(frozen=True)
class Trained:
    """A model's weights, and the splits that they have learnt."""

    checkpoint: Location
    splits: tuple[str, ...]
    weights: Fitted | None = None  # of a blend
    counts: Counts | None = None  # a blend's counted tables; they may be of fewer splits
    stored_counts: tuple[Location, ...] = ()  # where they are, until they are read
    read: Callable[[Location, World], StoredWeights] = StoredWeights  # another where they need a migration

    @classmethod
    def found_in(cls, folder: Location, stored: StoredModel) -> "Trained":
        layers = tuple(folder.parent / "counts" / name for name in stored.counts)
        return cls(folder / stored.name, tuple(stored.splits), stored.weights, stored_counts=layers)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.counts.layers if self.counts else ()

    @property
    def stored(self) -> StoredModel:
        return StoredModel(self.checkpoint.name, list(self.splits), self.weights, [each.name for each in self.layers])


@dataclass(frozen=True)
class Chosen:
    """What the fit chose on the validation split, and the half-lives as the walk has moved them since."""

    epochs: float
    dial: float
    half_life: float | None  # of the model's recent counts
    baselines: HalfLives

    def followed_by(self, baselines: Baselines) -> "Chosen":
        """The model's half-life goes with `popular`'s, unless a dial was chosen for it."""
        half_life = self.half_life if self.dial else baselines.half_lives[POPULAR]
        return Chosen(self.epochs, self.dial, half_life, baselines.half_lives)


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
    def chosen(self) -> Chosen:
        manifest = self.manifest
        epochs = self.metrics["train"]["chosen_epoch"] if manifest.first_epochs is None else manifest.first_epochs
        return Chosen(epochs, self.dial, manifest.half_life, manifest.next_baselines or self.baselines.half_lives)

    @property
    def baselines(self) -> Baselines:
        """As they stood when the last split was scored. Format 1 recorded only `popular`'s half-life."""
        if self.manifest.baselines:
            return Baselines(self.manifest.baselines)
        return Baselines(
            Baselines.default(History(self.dataset, ["train"])).half_lives | {POPULAR: self.manifest.half_life}
        )

    @property
    def metrics(self) -> dict[str, Any]:
        metrics = files.read_json(self.path / "metrics.json")
        if self.manifest.format == 1 and "test" in metrics and self.is_stale("test"):
            for scores in (metrics, metrics["popular"], *metrics.get("modes", {}).values()):
                scores["test"]["stale"] = True
        return metrics

    def role_for(self, split: str) -> Role:
        """The model that is scored on a held-out split: the latest that has not learnt it."""
        before = self.manifest.models.get("before")
        return "before" if before and split not in before.splits else "held_out"

    def is_stale(self, split: str) -> bool:
        """Whether that model lacks rows from before the split, as format 1's did before a test by time."""
        return tuple(self.manifest.models[self.role_for(split)].splits) != learnt_before(self.dataset, split)

    def trained(self, role: Role) -> Trained:
        trained = Trained.found_in(self.path / "models", self.manifest.models[role])
        if averaging := self.manifest.averaging:
            history = History(self.dataset, trained.splits)
            return dataclasses.replace(trained, read=partial(AveragedWeights, history=history, **averaging))
        return trained

    def model(self, role: Role) -> Model:
        return model_of(self.options, History(self.dataset, self.manifest.models[role].splits))

    def weights_path(self, role: Role) -> Location:
        return self.trained(role).checkpoint

    def scorer(self, role: Role, world: World) -> Scorer:
        half_life = self.manifest.half_life if role == "served" else self.manifest.scored_half_life
        scorer = open_scorer(self.model(role), self.trained(role), world, half_life)
        # Another run's weights can have the same name and shapes.
        if world.on_first(lambda: Manifest.read(self.path).as_json() != self.manifest.as_json()):
            raise UserError(f"{self.path} was replaced while it was being read; run the command again")
        return scorer

    def update_manifest(self, **changes: Any) -> None:
        self.manifest = dataclasses.replace(self.manifest, **changes)
        self.manifest.write(self.path)

    def finish(self, models: Mapping[Role, Trained], scored: Chosen, chosen: Chosen, metrics: dict[str, Any]) -> None:
        """Keeps those checkpoints as the run's models. Until the manifest is replaced, any earlier ones still serve.

        `scored` is what held when the last split was scored, and `chosen` what holds for the served model.
        """
        folder, checkpoints = self.path / "models", {model.checkpoint for model in models.values()}
        for checkpoint in checkpoints:
            files.copy_output(checkpoint, folder / checkpoint.name)
        layers = {layer.name: layer for model in models.values() for layer in model.layers}
        for layer in layers.values():
            counts.write_layer(layer, self.path / "counts")
        files.write_json(self.path / "metrics.json", metrics)
        self.update_manifest(
            format=FORMAT,
            finished=True,
            averaging=None,
            models={role: model.stored for role, model in models.items()},
            half_life=chosen.half_life,
            dial=chosen.dial,
            first_epochs=chosen.epochs,
            scored_half_life=scored.half_life,
            baselines=scored.baselines,
            next_baselines=chosen.baselines,
        )
        for stale in set(files.children(folder)) - {folder / checkpoint.name for checkpoint in checkpoints}:
            files.remove_output(stale, "checkpoint")
        for stale in set(files.children(self.path / "counts")) - {self.path / "counts" / name for name in layers}:
            files.remove_output(stale, counts.KIND)


def loaded(folder: Location, use: Callable[[Run], Result]) -> Result:
    """What `use` opens of the finished run stays whole for as long as it lives, whatever happens to the folder.

    A large run is copied to the node's disk and not to memory, so that a server's workers share one copy.
    """

    def load() -> Result:
        run = Run.finished(folder)
        served = run.trained("served")
        size = sum(map(files.bytes_below, (run.path / "dataset", served.checkpoint, *served.stored_counts)))
        with files.private_copies(run, in_memory=size <= min(_MOST_BYTES_COPIED, free_host_bytes(1) // 4)):
            return use(run)

    return files.steadily(folder, load)


def open_run(folder: Location, world: World) -> Run:
    """For all ranks: the manifest as the first one sees it, and the dataset on each node."""
    run = world.on_first(lambda: Run(folder))
    world.on_all(lambda: run.dataset.fingerprint, patient=True)
    return run


def write_new_manifest(folder: Location, options: TrainOptions, dataset: Dataset, **entries: Any) -> None:
    Manifest(fingerprint=dataset.fingerprint, options=options.flat(), **entries).write(folder)


def model_of(options: TrainOptions, history: History) -> Model:
    return Model(options.method, options.backbone, history, options.seed)


def open_scorer(model: Model, trained: Trained, world: World, half_life: float | None) -> Scorer:
    stored = trained.read(files.current(trained.checkpoint), world)
    stored.check_shapes(shapes_of(model.specs))
    stored.load_dense(method_state(model.method.to(world.device)))
    if (blend := model.method.blend) is not None:
        weights, counted = blend_of_format_2(stored, model.history)
        layers: list[Layer] = []
        if trained.stored_counts:
            world.on_all(lambda: layers.extend(map(counts.read_layer, trained.stored_counts)), patient=True)
        if weights := trained.weights or weights:
            blend.load(weights)
        blend.counts = (
            blend.counts or trained.counts or (Counts(trained.splits, tuple(layers)) if layers else counted())
        )
    return Scorer(model, stored, world, half_life)
