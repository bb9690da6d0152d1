"""Hydra presets from the tuned records."""

from typing import Any

from omegaconf import OmegaConf

from benchmarks.tables.catalogue import TABLES
from benchmarks.tables.options import PresetOptions
from benchmarks.tables.progress import Progress
from benchmarks.tables.records import Records
from distrib import files
from distrib.commands.printing import say
from distrib.errors import UserError

# Tencent's table is on a part of the paper's log, so its name stays with the paper's settings.
_TABLES = ("yahoo", "coat", "ciao")
_START = "# @package _global_\n# Written by `python -m benchmarks.tables presets`"


def write_presets(options: PresetOptions, shared: dict[str, Any]) -> None:
    records = Records(options.results_file)
    rows = [
        Progress(records, section.data, row, shared, options.trials)
        for name in _TABLES
        for section in TABLES[name]
        for row in section.rows()
        if row.backbone in options.backbones and row.method in (options.methods or [row.method])
    ]
    tuned = [(progress, values) for progress in rows if (values := progress.values())]
    if not tuned:
        raise UserError(f"{records.path} has no method with {options.trials} trials under these options")
    for progress, values in tuned:
        row = progress.row
        path = files.path_of(options.to) / f"{progress.data.name}_{row.method}_{row.backbone}.yaml"
        if path.exists() and not path.read_text(encoding="utf-8").startswith(_START):
            say(f"Kept {path}, which this command did not write.")
        elif path.exists() and not options.overwrite:
            say(f"Kept {path}; overwrite=true replaces it.")
        else:
            files.write_bytes(path, _preset(progress, values).encode())
            say(f"Wrote {path}")


def _preset(progress: Progress, values: dict[str, Any]) -> str:
    config = OmegaConf.create({"backbone": {"name": progress.row.backbone}})
    for key, value in (progress.budget | values).items():
        OmegaConf.update(config, key, value)
    return (
        f"{_START}: the best of {progress.trials} trials on the validation split.\n"
        f"defaults:\n  - override /method: {progress.row.method}\n{OmegaConf.to_yaml(config)}"
    )
