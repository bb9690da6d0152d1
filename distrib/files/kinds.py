"""Which command wrote something, and which of the files in its folder are that command's own."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from distrib.errors import UserError
from distrib.files import checksums
from distrib.files.atomic import TEMPORARY, copy_files, side_by_side, write_json
from distrib.files.paths import Location, children, entries, filesystem_of

MANIFEST = "manifest.json"
_WEIGHTS = r"(manifest\.json|rank-\d{5}[-0-9a-f]*\.safetensors)"
_PART = r"top-\d{5}-\d{5}\.parquet"
# These grow after they are first written, so their files are known by pattern. Other manifests list theirs.
_GROWING = {
    "checkpoint": [_WEIGHTS],
    "run": [
        r"metrics\.json",
        *(rf"{top}/(\w+-\d{{9,}}/{_WEIGHTS}|{TEMPORARY}/.*)?" for top in ("checkpoints", "models")),
        rf"counts/([0-9a-f]{{16}}/(manifest\.json|[\w.]+\.npy)?|{TEMPORARY}(/.*)?)?",
        r"tensorboard/(\w+/events\.out\.tfevents\.[^/]+)?",
        r"profile/\w+-rank-\d{5}\.json",
    ],
    "study": [r"trials\.json", r"best\.json", "running/.*"],
    "backtest": [r"(metrics|examples)\.json", r"report\.html", r"scores\.(csv|parquet)", "walks/.*"],
}
_LIST_HEADERS = (
    "user_id,item_id,rank,score,fallback",
    "user_id,item_id,rank,score,fallback,reason,because_of",
    "item_id,related_id,rank,score",
    "item_id,user_id,rank,score",
)


def read_json(path: Location) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def _manifest(folder: Location) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) and isinstance(manifest.get("popshift"), str) else {}


def kind_of(folder: Location) -> str | None:
    """What one of our folders holds, such as `dataset` or `run`; None for anything else."""
    return _manifest(folder).get("popshift")


def read_manifest(folder: Location, kind: str, newest_format: int, with_files: bool = False) -> dict[str, Any]:
    manifest = _manifest(folder)
    if manifest.get("popshift") != kind or not isinstance(manifest.get("format"), int):
        if not folder.exists():
            raise UserError(f"{folder} does not exist")
        raise UserError(f"{folder} is not a popshift {kind}: its manifest.json is missing, damaged or of another kind")
    if manifest["format"] > newest_format:
        raise UserError(f"{folder} has {kind} format {manifest['format']}; upgrade popshift to open it")
    return {key: value for key, value in manifest.items() if with_files or key not in ("written", "checksums")}


def record_files(folder: Path) -> None:
    """Lists a new output's files in its manifest, to tell them from a user's, and their checksums for `Snapshot`."""
    manifest = _manifest(folder)
    if manifest.get("popshift") in _GROWING:
        record_files(folder / "dataset")
    elif manifest and manifest.get("written") != (names := entries(folder)):
        sums = manifest.get("checksums", {})
        new = [name for name in names if name not in (MANIFEST, *sums) and not name.endswith("/")]
        sums |= zip(new, side_by_side(lambda name: checksums.of_file(folder / name), new), strict=True)
        write_json(folder / MANIFEST, manifest | {"written": names, "checksums": sums})


def own_files(folder: Location, names: list[str] | None = None) -> list[str]:
    """Those of the folder's entries that its command wrote."""
    pattern = re.compile("|".join(_layout(folder)))
    return [name for name in (entries(folder) if names is None else names) if pattern.fullmatch(name)]


def copy_own_files(folder: Path, target: Location) -> None:
    """Unlike replacing, this goes through links to the output's own folders."""
    names = [each.name for each in folder.iterdir() if reserves(folder, each.name)]
    names += [f"{name}/{inner}" for name in names for inner in entries(folder / name)]
    copy_files(folder, target, own_files(folder, names))


def reserves(folder: Location, name: str) -> bool:
    """Whether the output in `folder` has, or may come to have, a file or folder of that name."""
    return bool(kind_of(folder)) and any(re.fullmatch(each.partition("/")[0], name) for each in _layout(folder))


def _layout(folder: Location) -> list[str]:
    manifest = _manifest(folder)
    if not manifest:
        return [_PART, "_SUCCESS"]
    kind, always = manifest["popshift"], [re.escape(MANIFEST), TEMPORARY]
    if kind in _GROWING:
        dataset = _listed(_manifest(folder / "dataset") or {"popshift": "dataset"})
        return [*always, *_GROWING[kind], *(f"dataset/{each}" for each in ["", *always, *dataset])]
    return [*always, *_listed(manifest)]


def _listed(manifest: dict[str, Any]) -> list[str]:
    if "written" in manifest:
        return [*map(re.escape, manifest["written"])]
    # Version 0.1 listed nothing.
    split = "(" + "|".join(map(re.escape, manifest.get("rows", ["train", "valid", "test"]))) + ")"
    arrays = "(user_offsets|items|liked|ratings|user_counts|item_offsets|times)"
    return {
        "dataset": [r"(users|items|rows)\.parquet", rf"shuffled/{split}\.parquet", rf"index/{split}/{arrays}\.npy"],
        "export": [r"(users|items)\.parquet"],
        "set of splits": [rf"{split}\.parquet"],
        "download": [*map(re.escape, manifest.get("sha256", []))],
    }.get(manifest["popshift"], [])


def holds(location: Location, kind: str) -> bool:
    """A single file has no manifest, so it is known by its content."""
    if location.is_dir():
        if kind != "recommendations":
            return kind_of(location) == kind
        parts = [each for each in children(location) if re.fullmatch(_PART, each.name)]
        return not kind_of(location) and bool(parts) and holds(parts[0], kind)
    try:
        return kind in FILE_KINDS and location.is_file() and FILE_KINDS[kind](location)
    except (ValueError, pa.ArrowException):
        return False


def _head(file: Location, size: int = 1 << 16) -> bytes:
    with file.open("rb") as opened:
        return opened.read(size)


def _footer(file: Location) -> Any:
    import pyarrow.parquet as pq

    filesystem, path = filesystem_of(file)
    return pq.read_metadata(path, filesystem=filesystem)


def _is_recommendations(file: Location) -> bool:
    head = _head(file)
    if not head.startswith(b"PAR1"):
        return head.startswith(tuple(f"{header}\n".encode() for header in _LIST_HEADERS))
    return ",".join(_footer(file).schema.names) in _LIST_HEADERS


def _is_evaluation(file: Location) -> bool:
    """A run's and a backtest's metrics.json have these scores too, and more."""
    scores = json.loads(_head(file, 1 << 26))
    if not isinstance(scores, dict) or {"train", "overall"} & {*scores}:
        return False
    baseline = scores.get("popular", scores.get("before"))
    return isinstance(baseline, dict) and any(isinstance(each, dict) and "users" in each for each in baseline.values())


def _is_report(file: Location) -> bool:
    page = r"\s*<!doctype html>.*? · popshift</title>"
    plot = r'<svg xmlns="[^>]* color="#1c2330"[^>]*><title>Measured on '
    scores = r'"candidate","(split","seeds|night","start)","users","ndcg@'
    return bool(re.match(f"{page}|{plot}|{scores}", _head(file).decode(errors="replace"), re.DOTALL))


def _is_synthetic_log(file: Location) -> bool:
    footer = _footer(file)
    schemas = [["user_id", "item_id", third, "timestamp"] for third in ("rating", "event")]
    if not footer.num_row_groups or footer.schema.names not in schemas:
        return False
    columns = [footer.row_group(0).column(place) for place in range(4)]
    form = [(column.compression, column.has_dictionary_page) for column in columns]
    # Its first row group is the first week of 2022.
    return form == [("ZSTD", place == 2) for place in range(4)] and (
        columns[3].is_stats_set and columns[3].statistics.min in range(1_640_995_200, 1_640_995_200 + 86_400)
    )


FILE_KINDS: dict[str, Callable[[Location], bool]] = {
    "recommendations": _is_recommendations,
    "evaluation": _is_evaluation,
    "report": _is_report,
    "synthetic log": _is_synthetic_log,
}
