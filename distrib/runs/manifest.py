"""A run's manifest.json, and its one reader."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, Literal

from distrib import files
from distrib.errors import UserError
from distrib.runs.migrate import migrated, migrated_model

FORMAT = 3
# The fit on the train split; the walk's model at the start of the last split, if it is another; and the walk's end.
Role = Literal["held_out", "before", "served"]


@dataclass(frozen=True)
class StoredModel:
    name: str  # of its folder
    splits: list[str]  # that it has learnt
    # Of a blend: its fitted weights, and the folders of its counted tables. Without those they are counted again.
    weights: dict[str, Any] | None = None
    counts: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "StoredModel":
        return cls(**migrated_model(stored))


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int = FORMAT
    finished: bool = False
    fingerprint: str  # the dataset's
    options: dict[str, Any]  # as they were given, by dotted key
    derived: dict[str, Any]  # the values of those that were left open
    source: str | None = None  # the signature of the data that `train` was given
    method_code: str | None = None  # the digest of a custom method's code
    # Once it has finished:
    models: dict[Role, StoredModel] = field(default_factory=dict)
    half_life: float | None = None  # of the served model's recent counts
    scored_half_life: float | None = None  # of the other models'
    dial: float = 0.0
    first_epochs: float | None = None  # that the fit chose
    baselines: dict[str, float | None] = field(default_factory=dict)  # their half-lives on the last split
    next_baselines: dict[str, float | None] = field(default_factory=dict)  # and on the rows after it
    averaging: dict[str, Any] | None = None  # that its stored vectors still need; see migrate.py
    # Of an update:
    updated_from: dict[str, Any] | None = None
    updates: int = 0

    @classmethod
    def read(cls, folder: files.Location) -> "Manifest":
        stored = files.read_manifest(folder, "run", FORMAT)
        del stored["popshift"]
        stored.setdefault("scored_half_life", stored.get("half_life"))
        try:
            stored = migrated(stored)
            models = {role: StoredModel.read(model) for role, model in stored.pop("models", {}).items()}
            return cls(**stored, models=models)
        except (TypeError, AttributeError, KeyError) as error:
            raise UserError(f"{folder / 'manifest.json'} is damaged: {error}") from error

    def as_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def write(self, folder: files.Location) -> None:
        files.write_json(folder / "manifest.json", {"popshift": "run", **dataclasses.asdict(self)})
