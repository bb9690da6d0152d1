"""What `prepare` prints when it ends."""

from typing import Any

from distrib import console
from distrib.data.dataset import Dataset
from distrib.data.logs.times import spell_time

SET_ASIDE = {
    "stray_time": "dated far from all others",
    "flood": "in a flood from one user",
    "surplus": "older ones of the busiest users",
}


def summarize(dataset: Dataset) -> str:
    manifest = dataset.manifest
    kept = sum(manifest["rows"].values())
    reasons = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in manifest["dropped"].items())
    lines = [f"Read {manifest['rows_read']:,} rows and kept {kept:,}" + (f"; dropped: {reasons}" if reasons else "")]
    if manifest["files_skipped"]:
        lines.append(f"Skipped {manifest['files_skipped']:,} files in partitions outside since= and until=")
    if manifest["min_rating"] is not None:
        lines.append(f"Ratings of {manifest['min_rating']:g} and above are liked (min_rating=); the others only seen")
    if aside := manifest["set_aside"]:
        kinds = ", ".join(f"{count:,} {SET_ASIDE[reason]}" for reason, count in aside.items())
        lines.append(f"So that no one user decides the model, some rows are seen but not learned from: {kinds}")
    if (power := (manifest["weights"] or {}).get("power", 1)) < 1:
        lines.append(f"The weights are far apart, so they are learned at their power of {power:.2g}")
    header = ["split", "rows", "liked", "users", "items", "cold users", "cold items", "repeated", "shift (KL)"]
    header += ["from (UTC)", "to"] if dataset.has_times else []
    lines.append(console.table(header, [_row(manifest, name) for name in dataset.splits]))
    lines.append(
        f"The dataset has {dataset.num_users:,} users, {dataset.num_items:,} items, "
        f"split={dataset.split_rule}, fingerprint {dataset.fingerprint[:12]}"
    )
    return "\n".join(lines)


def _row(manifest: dict[str, Any], name: str) -> list[str]:
    counts = manifest["splits"][name]
    cells = [name, f"{manifest['rows'][name]:,}", *(f"{counts[key]:,}" for key in ("liked_rows", "users", "items"))]
    if name == "train":
        cells += ["-"] * 4
    else:
        cells += [f"{counts['cold_users']:,}", f"{counts['cold_items']:,}", f"{manifest['repeated_pairs'][name]:,}"]
        cells.append(f"{manifest['kl_from_train'][name]:.3f}")
    return cells + ([*map(spell_time, manifest["time_spans"].get(name, []))] or ["-"] * 2 * manifest["has_times"])
