"""The one way to publish a file or a folder.

The new output is made whole under a hidden name beside `out`, and then renamed. Where `out` also holds the user's
files, or is on S3, only our own files are exchanged. A journal then says where the whole copy is, so that readers use
it and the next writer finishes the exchange if this one is killed.
"""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from distrib.errors import UserError
from distrib.files import atomic, cache, kinds, lease
from distrib.files.paths import Location, S3Path, entries, is_within, location_of, new_token, size_of
from distrib.shortage import naming_shortages

Inputs = Iterable[str | Location | None]
_READER_WAITS, _READER_WAIT_SECONDS = 20, 0.05


def current(folder: Location) -> Location:
    """Where the output at `folder` is whole: elsewhere only while it is being replaced, or if that was cut off."""
    journal = lease.beside(folder.resolve(), "journal")
    for waits_left in reversed(range(_READER_WAITS)):
        try:
            source = kinds.read_json(journal)["source"]
        except OSError:
            break
        if source and not waits_left and (journal.parent / source).exists():
            return journal.parent / source
        time.sleep(_READER_WAIT_SECONDS)
    return folder


class Output:
    """`kind` is what the command writes, and all that it may replace. `inputs` are never replaced."""

    def __init__(self, out: Location, kind: str, overwrite: bool, inputs: Inputs = ()) -> None:
        self.location, self.kind, self.overwrite = out.resolve(), kind, overwrite
        self._inputs = [each for each in inputs if each]
        self._journal = lease.beside(self.location, "journal")

    @contextmanager
    def drafted(self) -> Iterator[Path]:
        """Yields a local path to write, which becomes the output if the block ends well. Its folder is for scratch."""
        with self.held(), self.workspace() as workspace:
            self.check()
            yield (draft := workspace / "new")
            kinds.record_files(draft)
            self.publish(draft)

    def write(self, content: bytes) -> None:
        with self.drafted() as draft:
            draft.write_bytes(content)

    def check(self) -> None:
        """Refuses an `out` that may not be written. Publishing checks again, so this only saves time."""
        if self.is_taken() and not self.overwrite:
            raise UserError(f"{self.location} already holds {self._noun}; choose another out= or add overwrite=true")

    def is_taken(self) -> bool:
        """By an output of this kind. Anything else that is in the way is refused."""
        out = self.location
        self._check_place()
        if not out.exists() or self._journal.exists():
            return False
        names = self._entries() if out.is_dir() else None
        if names == []:
            return False
        # An empty file, such as mktemp makes, has nothing to lose.
        is_ours = kinds.holds(out, self.kind) or (self.kind in kinds.FILE_KINDS and size_of(out) == 0 and out.is_file())
        replaced = {out} if names is None else {out / name for name in kinds.own_files(out, names) if is_ours}
        for given in self._inputs:
            source = location_of(given).resolve()
            if is_within(source, out) and any(is_within(each, source) or _matches(each, source) for each in replaced):
                raise UserError(f"writing to {out} would replace the input {given}; choose another out=")
        if not is_ours:
            raise UserError(f"{out} holds something that is not {self._noun}; choose another out=")
        return True

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other writers away, and clears up after one that was killed."""
        self._check_place()
        is_nested = bool(lease.covering(self.location))
        with naming_shortages(self.location):
            self._journal.parent.mkdir(parents=True, exist_ok=True)
            with lease.leased(self.location):
                if not is_nested:
                    self._check_renaming()
                self._clear_up()
                try:
                    yield
                except OSError:
                    # The cause may be that a successor has cleared this job's files away.
                    with suppress(OSError):
                        atomic.confirm_lease(self._journal)
                    raise
                finally:
                    with suppress(OSError, UserError):
                        self._clear_up()

    def aside(self, suffix: str = "partial") -> Location:
        """A new hidden name beside the output. What is `partial` goes when the output is no longer held."""
        return lease.beside(self.location, f"{new_token()}.{suffix}")

    def found_aside(self, suffix: str) -> list[Location]:
        return lease.found_beside(self.location, suffix)

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """An empty local folder, on the output's disk if it has one."""
        if isinstance(folder := self.aside(), S3Path):
            with cache.scratch() as local:
                yield local
            return
        folder.mkdir()
        try:
            yield folder
        finally:
            # It is this job's own, so it goes even where a full disk keeps the lease from being renewed.
            shutil.rmtree(folder, ignore_errors=True)

    def set_aside(self, folder: Location, suffix: str = "partial") -> Location:
        """Moves it out of a workspace, or copies it from anywhere else."""
        aside = self.aside(suffix)
        if isinstance(folder, Path) and isinstance(aside, Path) and folder.parent in self.found_aside("partial"):
            atomic.flush_tree(folder)
            return folder.rename(aside)
        (atomic.copy_file if folder.is_file() else atomic.copy_files)(folder, aside)
        return aside

    def publish(self, source: Location) -> None:
        """Makes a whole file or folder the output, which must be held. A source that is aside is used up."""
        self.check()
        out = self.location
        if source.is_file():
            return self._publish_file(source)
        new, present = entries(source), self._entries()
        old = kinds.own_files(out, present)
        for name in set(present) - set(old):
            # A link to a folder is as much in the way as a file.
            name = name.rstrip("/") if _is_link(out / name) else name
            if any(_clash(name, each) for each in new):
                raise UserError(f"{out / name} is not popshift's, and is where the new output goes; move it away")
        if isinstance(out, S3Path) and not old and source.parent != self._journal.parent:
            # There is nothing to go on serving, so the files can go straight in.
            self._write_journal(None, new)
            atomic.copy_files(source, out, new)
            return atomic.remove(self._journal)
        if source.parent != self._journal.parent:
            source = self.set_aside(source)
        atomic.flush_tree(source)
        if isinstance(source, Path) and isinstance(out, Path) and not out.exists():
            atomic.confirm_lease(source)
            source.rename(out)
            return atomic.flush(out.parent)
        self._write_journal(source.name, old)
        self._follow_journal()

    @property
    def _noun(self) -> str:
        return "popshift's recommendations" if self.kind == "recommendations" else f"a popshift {self.kind}"

    def _entries(self) -> list[str]:
        hidden = lease.beside(self.location, "").name
        return [name for name in entries(self.location) if not name.startswith(hidden)]

    def _check_place(self) -> None:
        out = self.location
        if isinstance(out, S3Path):
            if out == out.bucket:
                raise UserError(f"out={out} is a whole bucket; name a folder inside it")
            if not out.parent.exists() and not out.bucket.exists():
                raise UserError(f"cannot write {out}: there is no bucket {out.bucket.key}")
        if lease.covering(out):
            return
        for inner in reversed([out, *out.parents][:-1]):
            # A folder that we may not read is not one that we could spoil.
            with suppress(OSError):
                if kinds.reserves(inner.parent, inner.name):
                    kind = kinds.kind_of(inner.parent)
                    raise UserError(f"{out} is among the {kind}'s own files in {inner.parent}; choose another out=")

    def _check_renaming(self) -> None:
        """A bucket that is mounted as a disk cannot, and would fail only once the work is done."""
        if isinstance(first := self.aside(), Path) and isinstance(second := self.aside(), Path):
            first.mkdir()
            for name in "ab":
                (first / name).touch()
            try:
                (first / "a").replace(first / "b")
                first.rename(second)
            except OSError as error:
                atomic.remove(first)
                raise UserError(
                    f"cannot write {self.location}: its file system cannot rename ({error.strerror}); "
                    "choose another disk, or give a bucket's s3:// address in place of its mount"
                ) from error

    def _clear_up(self) -> None:
        for trash in self.found_aside("trash"):
            atomic.remove(trash)
        self._follow_journal()
        for leftover in self.found_aside("partial"):
            atomic.remove(leftover)

    @contextmanager
    def _discarding(self) -> Iterator[Callable[[Location], None]]:
        """A way to take the output's files away that a writer who has lost the lease cannot use.

        On a disk they are moved into a folder, which a successor deletes before it does anything else.
        """
        (trash := self.aside("trash")).mkdir()
        atomic.confirm_lease(trash)

        def discard(location: Location) -> None:
            if not isinstance(location, Path):
                atomic.remove(location)
            elif os.path.lexists(location):
                location.rename(str(trash / new_token()))

        yield discard
        if isinstance(trash, Path):
            atomic.remove(trash)

    def _publish_file(self, source: Location) -> None:
        out = self.location
        atomic.flush(source)
        atomic.confirm_lease(self._journal)
        if out.is_dir():
            if theirs := set(self._entries()) - set(kinds.own_files(out)):
                raise UserError(f"{out} is a folder that also holds {min(theirs)}; choose another out=")
            if isinstance(out, S3Path):
                source = self.set_aside(source)
            with self._discarding() as discard:
                discard(out)
        if isinstance(source, Path) and isinstance(out, Path):
            source.replace(out)
            atomic.flush(out.parent)
        else:
            atomic.copy_file(source, out)

    def _write_journal(self, source: str | None, old: list[str]) -> None:
        atomic.write_bytes(self._journal, json.dumps({"source": source, "old": old}).encode(), self.aside())
        atomic.flush(self._journal.parent)

    def _follow_journal(self) -> None:
        """Safe to repeat from any point."""
        if not self._journal.exists():
            return
        with self._discarding() as discard:
            journal = kinds.read_json(self._journal)
            source = journal["source"] and self._journal.parent / journal["source"]
            if source:
                self._exchange(source, journal["old"], discard)
            else:
                atomic.remove_files(self.location, set(self._entries()) & set(journal["old"]), discard)
            discard(self._journal)
        if source:
            atomic.remove(source)

    def _exchange(self, source: Location, old: list[str], discard: Callable[[Location], None]) -> None:
        out, present = self.location, self._entries()
        if not (new := entries(source)):
            return
        named = {*old, *new}
        emptied = {f"{parent}/" for name in named for parent in Path(name).parents}
        ours = {name for name in present if name in named or (name in emptied and not _is_link(out / name))}
        if isinstance(source, Path) and isinstance(out, Path) and ours == set(present) and _can_move(out):
            discard(out)
            source.rename(out)
        else:
            if out.is_file():
                discard(out)
            atomic.remove_files(out, ours, discard)
            atomic.copy_files(source, out, new)
            for folder in {(out / name).parent for name in new if not name.endswith("/")}:
                atomic.flush(folder)
        atomic.flush(out.parent)


def _clash(theirs: str, ours: str) -> bool:
    """Whether both entries cannot be in one folder."""
    return f"{theirs}/".startswith(f"{ours}/") or (not theirs.endswith("/") and ours.startswith(f"{theirs}/"))


def _matches(file: Location, glob: Location) -> bool:
    return fnmatchcase(str(file), str(glob))


def _is_link(location: Location) -> bool:
    return isinstance(location, Path) and location.is_symlink()


def _can_move(folder: Path) -> bool:
    return not os.path.ismount(folder) and not is_within(Path.cwd(), folder)


@contextmanager
def drafted_folder(out: Location, kind: str, overwrite: bool, inputs: Inputs = ()) -> Iterator[Path]:
    """Like `Output.drafted`, but it yields an empty folder. Put a manifest.json in it with `kind` under `popshift`."""
    with Output(out, kind, overwrite, inputs).drafted() as draft:
        draft.mkdir()
        yield draft


def copy_output(source: Location, out: Location) -> None:
    """Replaces any output of the same kind."""
    output = Output(out, str(kinds.kind_of(source)), overwrite=True)
    with output.held():
        output.publish(source)


def remove_output(folder: Location, kind: str) -> None:
    """Its own files, if it is of that kind, and the folder if nothing else is in it."""
    if kinds.kind_of(folder) == kind:
        atomic.confirm_lease(folder)
        atomic.remove_files(folder, kinds.own_files(folder))
        if not entries(folder):
            atomic.remove(folder)
