"""One of the papers' data sets, in a folder that `prepare` and `train` take."""

import re
import shutil
import sys
import zipfile
from collections import Counter
from pathlib import Path, PurePosixPath

import pooch

from distrib import files
from distrib.console import logger
from distrib.data.preparation.splits import LONGTAIL_GAMMAS
from distrib.data.samples.public_sets import PUBLIC_SETS, File
from distrib.errors import UserError, first_line

FORMAT = 1
TIMEOUT_SECONDS = 30


def fetch_set(name: str, out: files.Location, input: str | None, mirror: str | None, overwrite: bool) -> None:
    """`input` is the user's own copy, to check in place of fetching."""
    wanted = PUBLIC_SETS[name]
    if wanted.own_copy_only and input is None:
        names = ", ".join(file.name for file in wanted.files)
        raise UserError(f"{name} is licensed to each user; add input=FOLDER with your own {names}")
    if mirror and not mirror.startswith(("http://", "https://")):
        raise UserError(f"mirror={mirror} is not an http:// or https:// address")
    with files.drafted_folder(out, "download", overwrite, [input]) as folder:
        for file in wanted.files:
            if input:
                _copy_own(file, files.path_of(input), folder)
            else:
                _fetch(file, f"{mirror.rstrip('/')}/" if mirror else "https://", folder)
            if not file.sha256:
                _check_lines(folder / file.name, file)
            if file.unpack:
                _unpack(folder / file.name, file.unpack)
        _name_longtail_sets(folder)
        manifest = {"popshift": "download", "format": FORMAT, "name": name, "origin": wanted.origin}
        checksums = {path.name: pooch.file_hash(str(path)) for path in sorted(folder.iterdir())}
        files.write_json(folder / "manifest.json", manifest | {"terms": wanted.terms, "sha256": checksums})


def _fetch(file: File, prefix: str, folder: Path) -> None:
    url = prefix + file.address
    logger.info(f"Fetching {url}")
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=TIMEOUT_SECONDS)
    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(url, file.sha256, fname=file.name, path=folder, downloader=downloader)
    except OSError as error:
        raise UserError(f"cannot fetch {url}: {first_line(error)}") from error
    except ValueError as error:
        raise UserError(f"{url} does not have the expected SHA-256, {file.sha256}; nothing was kept") from error


def _check_lines(path: Path, file: File) -> None:
    """Without a checksum, this still catches an error page, a Git LFS pointer, damage and an empty file."""
    pattern, rows = re.compile(file.line), 0
    with open(path, "rb") as lines:
        for number, line in enumerate(lines, 1):
            if (text := line.rstrip(b"\r\n")) and not pattern.fullmatch(text):
                shown = text[:60].decode(errors="replace")
                raise UserError(f"{file.name} is not the published data: line {number} is {shown!r}; nothing was kept")
            rows += bool(text)
    if not rows:
        raise UserError(f"{file.name} is empty, and so is not the published data; nothing was kept")


def _copy_own(file: File, own: Path, folder: Path) -> None:
    found = [path for path in (own / file.name, own / PurePosixPath(file.address).name) if path.is_file()]
    if not found:
        raise UserError(f"{own} has no {file.name}")
    if file.sha256 and pooch.file_hash(str(found[0])) != file.sha256:
        raise UserError(f"{found[0]} is not the published file, whose SHA-256 is {file.sha256}")
    shutil.copyfile(found[0], folder / file.name)


def _unpack(archive: Path, names: tuple[str, ...]) -> None:
    with zipfile.ZipFile(archive) as members:
        for name in names:
            with members.open(f"{archive.stem}/{name}") as packed, open(archive.with_name(name), "wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
    archive.unlink()


def _name_longtail_sets(folder: Path) -> None:
    """InvCF numbers Tencent's test sets. The more a set's rows gather on a few items, the larger its γ."""

    def concentration(path: Path) -> float:
        counts = Counter(item for line in path.read_bytes().splitlines() for item in line.split()[1:])
        return sum(count * (count - 1) for count in counts.values()) / max(1, counts.total()) ** 2

    numbered = sorted(folder.glob("test_ood_*.txt"), key=concentration, reverse=True)
    for path, gamma in zip(numbered, LONGTAIL_GAMMAS, strict=False):
        path.rename(folder / f"test_gamma{gamma}.txt")
