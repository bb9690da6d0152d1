import hashlib
import io
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from log_files import csv_text, prepared, sample_rows, write

from distrib.commands.download import DownloadOptions, download
from distrib.data.samples.public_sets import PUBLIC_SETS, File, PublicSet
from distrib.errors import UserError


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Serves these contents at a set's addresses on loopback, and downloads the set from there."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served"))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def run(name, contents, **options):
        for file, content in zip(PUBLIC_SETS[name].files, contents, strict=False):
            write(tmp_path / "served" / file.address, content)
        mirror = f"http://127.0.0.1:{server.server_port}"
        download(DownloadOptions(name=name, out=str(tmp_path / "out"), mirror=mirror, **options))
        return tmp_path / "out"

    yield run
    server.shutdown()
    server.server_close()


def test_tencent_arrives_as_a_given_split_with_its_three_test_sets(fetch, tmp_path, capsys):
    flat, steep, middle = "1 1 2\n2 3 4\n", "1 1\n2 1\n3 1 2\n", "1 1 2\n2 1 3\n"
    out = fetch("tencent", ["1 1 2\n2 3\n", "1 3\n", flat, steep, middle])
    assert PUBLIC_SETS["tencent"].terms in capsys.readouterr().out
    assert [(out / f"test_gamma{gamma}.txt").read_text() for gamma in (200, 10, 2)] == [steep, middle, flat]
    assert prepared(out, tmp_path / "dataset").splits[2:] == ("test_gamma200", "test_gamma10", "test_gamma2")


def test_an_archive_is_checked_and_only_its_log_and_terms_are_kept(fetch, tmp_path, monkeypatch):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("ml-1m/ratings.dat", csv_text(sample_rows(), None).replace(",", "::"))
        archive.writestr("ml-1m/README", "Terms of use")
        archive.writestr("ml-1m/movies.dat", "1::Some film::Drama")
    real = PUBLIC_SETS["ml-1m"].files[0]
    file = File(real.name, real.address, hashlib.sha256(packed.getvalue()).hexdigest(), real.unpack)
    monkeypatch.setitem(PUBLIC_SETS, "ml-1m", PublicSet("origin", "terms", (file,)))
    out = fetch("ml-1m", [packed.getvalue()])
    assert sorted(path.name for path in out.iterdir()) == ["README", "manifest.json", "ratings.dat"]
    assert prepared(out, tmp_path / "dataset").manifest["rows_read"] == 120


@pytest.mark.parametrize(
    "name, expected", [("coat", "expected SHA-256"), ("douban", "cannot fetch .*404"), ("yahoo", "input=FOLDER")]
)
def test_a_failed_download_leaves_nothing(name, expected, fetch, tmp_path):
    with pytest.raises(UserError, match=expected):
        fetch(name, ["1 2\n"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name, content",
    [
        ("douban", "<html>Sign in</html>"),
        ("meituan", ""),
        ("tencent", "version https://git-lfs.github.com/spec/v1\n"),
        ("amazon-cds", "A1,B2,5.0,1365811200\nA1,B3,5.0,13658"),
    ],
)
def test_a_file_without_a_checksum_must_have_the_published_form(name, content, fetch, tmp_path):
    with pytest.raises(UserError, match="not the published data"):
        fetch(name, [content])
    assert not (tmp_path / "out").exists()


def test_an_own_copy_that_differs_is_refused(fetch, tmp_path):
    with pytest.raises(UserError, match="not the published file"):
        fetch("yahoo", [], input=str(write(tmp_path / "own/train.txt", "1 2\n").parent))


@pytest.mark.parametrize("name", ["coat", "ciao", "yahoo"])
def test_the_real_files_match_their_checksums(name, fetch, real_data):
    originals = {file.name: (real_data / name / file.name).read_bytes() for file in PUBLIC_SETS[name].files}
    out = fetch(name, [], input=str(real_data / name)) if name == "yahoo" else fetch(name, originals.values())
    assert {file: (out / file).read_bytes() for file in originals} == originals
