import sys

import pytest

from benchmarks.scaling import large
from distrib.errors import UserError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's accounts of memory")


def test_the_limits_bind_and_finished_commands_are_kept(tmp_path):
    def commands(**limits):
        return large.Commands(tmp_path, large.LargeOptions(work=str(tmp_path), **limits))

    first = commands()
    log = first.run("synth", "log.parquet", ["synth"])
    assert 0 < first.usage["synth"].anonymous <= first.usage["synth"].resident
    written = log.stat().st_mtime_ns
    second = commands()
    second.run("synth", "log.parquet", ["synth"])
    assert second.usage == first.usage and log.stat().st_mtime_ns == written
    with pytest.raises(UserError, match="synth failed"):
        commands(limit_gb=0.004).run("synth", "log.parquet", ["synth"])
    with pytest.raises(UserError, match="synth was stopped"):
        commands(disk_gb=1e-5).run("synth", "other.parquet", ["synth"])
