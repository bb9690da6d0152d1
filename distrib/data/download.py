"""`popshift download`: one of the papers' data sets, in a folder that `prepare` and `train` take."""

import shlex
import shutil
import sys
import zipfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pooch

from distrib import console, files
from distrib.data.database import first_line
from distrib.data.public_sets import PUBLIC_SETS, File
from distrib.data.splits import LONGTAIL_GAMMAS
from distrib.errors import UserError
from distrib.options import option

FORMAT = 1
TIMEOUT_SECONDS = 30


@dataclass(kw_only=True)
class DownloadOptions:
    """Fetch one of the papers' data sets, and show its origin and terms. With no name, list them.

    Example:
      popshift download name=coat out=data/coat
    """

    name: str | None = option("The data set.", None, choices=[*PUBLIC_SETS])
    out: str | None = option("The folder to write it to. The default is data/NAME.", None)
    input: str | None = option("A folder with your own copy, to check in place of fetching. Yahoo!R3 needs it.", None)
    mirror: str | None = option("An address that serves each file at MIRROR/HOST/PATH.", None)
    overwrite: bool = option("Replace a download that is already there.", False)


def download(options: DownloadOptions) -> None:
    for name in [options.name] if options.name else PUBLIC_SETS:
        console.say(f"{name}: {PUBLIC_SETS[name].origin}\n  {PUBLIC_SETS[name].terms}")
    if options.name is None:
        return
    wanted = PUBLIC_SETS[options.name]
    if wanted.own_copy_only and options.input is None:
        names = ", ".join(file.name for file in wanted.files)
        raise UserError(f"{options.name} is licensed to each user; add input=FOLDER with your own {names}")
    if options.mirror and not options.mirror.startswith(("http://", "https://")):
        raise UserError(f"mirror={options.mirror} is not an http:// or https:// address")
    out = files.path_of(options.out or f"data/{options.name}")
    with files.staged_folder(out, "download", options.overwrite) as folder:
        for file in wanted.files:
            if options.input:
                _copy_own(file, files.path_of(options.input), folder)
            else:
                _fetch(file, f"{options.mirror.rstrip('/')}/" if options.mirror else "https://", folder)
            if file.unpack:
                _unpack(folder / file.name, file.unpack)
        _name_longtail_sets(folder)
        manifest = {"popshift": "download", "format": FORMAT, "name": options.name, "origin": wanted.origin}
        checksums = {path.name: pooch.file_hash(str(path)) for path in sorted(folder.iterdir())}
        files.write_json(folder / "manifest.json", manifest | {"terms": wanted.terms, "sha256": checksums})
    console.say(f"Wrote {out}. Next: popshift train data={shlex.quote(str(out))}")


def _fetch(file: File, prefix: str, folder: Path) -> None:
    url = prefix + file.address
    console.say(f"Fetching {url}")
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=TIMEOUT_SECONDS)
    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(url, file.sha256, fname=file.name, path=folder, downloader=downloader)
    except OSError as error:
        raise UserError(f"cannot fetch {url}: {first_line(error)}") from error
    except ValueError as error:
        raise UserError(f"{url} does not have the expected SHA-256, {file.sha256}; nothing was kept") from error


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
