"""One output, on a disk and on S3: what is replaced, what is kept, and what a kill at any moment leaves."""

import errno
import itertools
import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from distrib import files
from distrib.errors import UserError
from distrib.files import lease, paths
from distrib.files.paths import entries

pytest_plugins = ["s3_server"]

OLD, NEW = {"a": b"old", "deep/b": b"old", "gone/c": b"old"}, {"a": b"new", "deep/b": b"new", "d": b"new"}
THEIRS = {"notes.txt": b"mine", "deep/index.faiss": b"mine", "nested/manifest.json": b'{"popshift": "run"}'}


@pytest.fixture(params=["disk", "s3"])
def home(request, tmp_path, monkeypatch):
    monkeypatch.setenv("POPSHIFT_CACHE", str(tmp_path / "cache"))
    return files.location_of(request.getfixturevalue("s3_bucket") if request.param == "s3" else tmp_path / "home")


def put(folder, contents):
    for name, content in contents.items():
        files.write_bytes(folder / name, content)


def publish(out, contents, overwrite=True, kind="export", inputs=()):
    with files.drafted_folder(out, kind, overwrite, inputs) as folder:
        put(folder, contents)
        files.write_json(folder / "manifest.json", {"popshift": kind, "format": 1})


def held(folder, names=None):
    names = entries(folder) if names is None else names
    return {name: (folder / name).read_bytes() for name in names if name != "manifest.json"}


def test_only_the_commands_own_files_are_replaced(home):
    publish(home / "out", OLD, overwrite=False)
    put(home / "out", THEIRS)
    with pytest.raises(UserError, match="add overwrite=true"):
        publish(home / "out", NEW, overwrite=False)
    for out, arguments, message in [
        ("out", {"kind": "dataset"}, "not a popshift dataset"),
        ("out", {"inputs": [str(home / "out/deep/b")]}, "would replace the input"),
        ("out", {"inputs": [home / "out"]}, "would replace the input"),
        ("out", {"inputs": [home / "out/deep/*"]}, "would replace the input"),
        ("out/deep", {}, "the export's own files"),
        ("out/notes.txt", {}, "not a popshift export"),
    ]:
        with pytest.raises(UserError, match=message):
            publish(home / out, NEW, **arguments)
    with pytest.raises(UserError, match="notes.txt is not popshift's"):
        publish(home / "out", NEW | {"notes.txt": b"new"})
    assert held(home / "out") == OLD | THEIRS
    publish(home / "out", NEW, inputs=[home / "out/notes.txt"])
    assert held(home / "out") == NEW | THEIRS
    assert all(name.startswith("out/") for name in entries(home))


def test_links_are_followed_to_an_output_and_never_out_of_one(tmp_path):
    publish(tmp_path / "real", OLD)
    (tmp_path / "link").symlink_to("real")
    put(tmp_path / "elsewhere", {"b": b"mine"})
    (tmp_path / "real" / "theirs").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "real" / "empty").mkdir()
    (tmp_path / "input").symlink_to(tmp_path / "real" / "a")
    with pytest.raises(UserError, match="would replace the input"):
        publish(tmp_path / "link", NEW, inputs=[tmp_path / "input"])
    publish(tmp_path / "link", NEW)
    assert (tmp_path / "link").is_symlink() and held(tmp_path / "real", NEW) == NEW
    assert set(entries(tmp_path / "real")) == {*NEW, "manifest.json", "theirs/", "empty/"}
    shutil.rmtree(tmp_path / "real" / "deep")
    (tmp_path / "real" / "deep").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="deep is not popshift's"):
        publish(tmp_path / "link", OLD)
    assert held(tmp_path / "elsewhere") == {"b": b"mine"}


class Killed(BaseException):
    pass


def die_at(moment, patch, forever):
    """At that change to the storage. After a kill, unlike Ctrl-C, no later change happens either."""
    calls = itertools.count(1)

    def guarded(original):
        def change(*arguments, **keywords):
            is_free = ".lease" in str(arguments[0]) or ".lock" in str(arguments[0]) or arguments[1:] == ("rb",)
            if not is_free and ((call := next(calls)) == moment or (forever and call > moment)):
                raise Killed
            return original(*arguments, **keywords)

        return change

    for name in ("rename", "replace", "link", "unlink", "rmdir"):
        patch.setattr(os, name, guarded(getattr(os, name)))
    for owner, name in [(paths.S3Path, "open"), (paths.S3Path, "unlink"), (files.atomic, "copy_file")]:
        patch.setattr(owner, name, guarded(getattr(owner, name)))


@pytest.mark.parametrize(
    ("home", "old", "theirs", "forever"),
    [
        *(pytest.param(home, {}, {}, True, id=f"{home}, the first") for home in ("disk", "s3")),
        *(pytest.param(home, OLD, THEIRS, True, id=f"{home}, beside a user's files") for home in ("disk", "s3")),
        pytest.param("disk", OLD, {}, True, id="replacing"),
        pytest.param("disk", OLD, THEIRS, False, id="Ctrl-C"),
    ],
    indirect=["home"],
)
def test_whenever_it_stops_one_whole_output_serves(home, monkeypatch, old, theirs, forever):
    monkeypatch.setattr(files.output, "_READER_WAITS", 1)
    monkeypatch.setattr(files.output, "_READER_WAIT_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    served = []
    for moment in itertools.count(1, 1 if isinstance(home, Path) else 7):
        out = home / str(moment) / "out"
        if old:
            publish(out, old)
        put(out, theirs)
        try:
            with monkeypatch.context() as patch:
                die_at(moment, patch, forever)
                publish(out, NEW)
            break
        except Killed:
            whole = files.current(out)
        served.append(held(whole, files.own_files(whole)) if files.kind_of(whole) else {})
        assert served[-1] in (old, NEW) and held(out, theirs) == theirs
        if not forever:
            assert held(out) == served[-1] | theirs
        publish(out, OLD, overwrite=bool(served[-1]))
        assert held(out) == OLD | theirs and all(name.startswith("out/") for name in entries(out.parent))
    assert served[0] == old and (NEW in served or not old)


@pytest.fixture
def on_other_nodes(monkeypatch):
    """No writer can be seen to be alive or dead, except by its renewals."""
    monkeypatch.setattr(lease, "_is_alive_here", lambda token: None)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)


def test_of_writers_that_start_together_one_writes_at_a_time(home, on_other_nodes):
    inside, outcomes, start = [], [], threading.Barrier(4)

    def write():
        start.wait()
        try:
            with files.Output(home / "out", "export", True).held():
                inside.append(None)
                time.sleep(1.5)
                outcomes.append(len(inside))
                inside.pop()
        except UserError as error:
            outcomes.append("refused" if "another job is writing" in str(error) else error)

    threads = [threading.Thread(target=write) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(outcomes) == {1, "refused"} and not entries(home)


def test_a_live_writer_is_not_taken_for_dead_where_flock_does_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "is_locked", lambda path: False)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    with files.Output(tmp_path / "out", "export", True).held(), pytest.raises(UserError, match="job is writing"):
        publish(tmp_path / "out", NEW)


def test_an_empty_file_may_be_replaced(tmp_path):
    (tmp_path / "top.csv").touch()
    files.Output(tmp_path / "top.csv", "recommendations", True).write(b"new")
    assert held(tmp_path) == {"top.csv": b"new"}


def test_a_silent_writer_is_taken_over_and_then_publishes_nothing(home, on_other_nodes, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)
    asleep = files.Output(home / "out", "export", True)
    with pytest.raises(UserError, match="another job has taken over"), asleep.held():
        with monkeypatch.context() as other_process:
            other_process.setattr(lease, "_held", [])
            publish(home / "out", NEW)
        put(home / "out", OLD)
    assert held(home / "out") == NEW


def test_a_mount_that_cannot_rename_is_refused_before_any_work(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "rename", unsupported)
    with pytest.raises(UserError, match="cannot rename"), files.drafted_folder(tmp_path / "out", "export", False):
        pytest.fail("the work began")
    assert not entries(tmp_path)


@pytest.mark.parametrize("address", ["gs://bucket/x", "s3a://bucket/x", "file:///tmp/x", "s3://", "s3://b/../x"])
def test_other_schemes_are_refused(address):
    with pytest.raises(UserError, match="cannot use"):
        files.location_of(address)


def test_an_address_survives_pathlib():
    assert files.location_of(Path("s3://bucket/a b/")) == files.S3Path("bucket/a b")


def test_the_buckets_region_is_used_and_not_the_jobs(monkeypatch):
    made = []
    monkeypatch.setattr(paths.fs, "resolve_s3_region", {"far": "ap-south-1"}.get)
    monkeypatch.setattr(paths.fs, "S3FileSystem", lambda **settings: made.append(settings["region"]))
    for endpoint in ({}, {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}):
        paths._s3.__wrapped__("far", frozenset({"AWS_REGION": "eu-west-1", **endpoint}.items()), os.getpid())
    assert made == ["ap-south-1", "eu-west-1"]


def test_the_cache_fetches_once_and_drops_a_copy_with_its_last_user(s3_bucket, tmp_path, monkeypatch):
    class User:
        pass

    monkeypatch.setenv("POPSHIFT_CACHE", str(tmp_path))
    home, users = files.location_of(s3_bucket), {name: User() for name in "abc"}
    for name in "ab":
        publish(home / name, {name: b"1"})
    put(home / "a", THEIRS)
    a, b = (files.local_folder(home / name, "export", users[name]) for name in "ab")
    assert held(a) == {"a": b"1"}
    files.remove(home / "a" / "a")
    assert files.local_folder(home / "a", "export", users["c"]) == a
    (killed := a.parent.with_name("of-a-killed-job")).mkdir()
    (killed / "its.user").touch()
    with files.cache.keeping_copies():
        del users["a"], users["b"]
        assert b.exists()
    assert held(a) == {"a": b"1"} and not b.exists() and not killed.exists()
    users.clear()
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} <= {"index.lock"}


@pytest.mark.parametrize(
    ("home", "theirs"), [("disk", {}), ("disk", THEIRS), ("s3", {})], indirect=["home"], ids=["whole", "shared", "s3"]
)
def test_wherever_a_writer_stalls_it_spoils_nothing_of_its_successors(home, on_other_nodes, monkeypatch, theirs):
    """On a disk it stalls in the very call that changes something. S3 cannot fence that off, so there just after."""
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.01)
    monkeypatch.setattr(lease.random, "uniform", lambda low, high: 0.01)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(files.atomic, "_THREADS", 1)
    on_disk, latest = isinstance(home, Path), dict.fromkeys(NEW, b"latest")

    def stalling(original):
        def change(*arguments, **keywords):
            is_due = ".lease" not in str(arguments[0]) and ".lock" not in str(arguments[0]) and next(calls) == moment
            result = None if on_disk else original(*arguments, **keywords)
            if is_due:
                with monkeypatch.context() as other_process:
                    other_process.setattr(lease, "_held", [])
                    publish(out, latest)
                stalls.append(moment)
            return original(*arguments, **keywords) if on_disk else result

        return change

    stalls = []
    changes = (
        [(os, name) for name in ("rename", "replace", "link", "unlink")] if on_disk else [(paths.S3Path, "unlink")]
    )
    for moment in itertools.count(1, 1 if on_disk else 2):
        out, calls = home / str(moment) / "out", itertools.count(1)
        publish(out, OLD)
        put(out, theirs)
        with monkeypatch.context() as patch, suppress(UserError, FileNotFoundError):
            for owner, name in changes:
                patch.setattr(owner, name, stalling(getattr(owner, name)))
            publish(out, NEW)
        if moment not in stalls:
            break
        assert held(out) == latest | theirs and files.kind_of(out) == "export", moment
    assert len(stalls) > 2


def test_a_listing_that_spans_a_renewal_still_shows_the_writer(home, on_other_nodes, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)
    children, spans = lease.children, [True, True]

    def listing(folder):
        """It has only the names that were there throughout."""
        before = children(folder)
        first.renew()
        return {*before} & {*children(folder)} if spans and spans.pop() else children(folder)

    with files.Output(home / "out", "export", True).held(), monkeypatch.context() as other_process:
        (first,) = lease._held
        other_process.setattr(lease, "_held", [])
        other_process.setattr(lease, "children", listing)
        with pytest.raises(UserError, match="another job is writing"):
            publish(home / "out", NEW)


def test_a_lease_on_s3_outlasts_a_request_with_all_its_retries():
    """The waits double from 25 ms, and Arrow gives a silent server 3 s each time."""
    longest = 0.025 * 2**paths.S3_ATTEMPTS + 3 * (paths.S3_ATTEMPTS + 1)
    assert lease.Lease(files.S3Path("bucket/out")).expiry > 2 * lease.RENEW_SECONDS + longest
