import sys

import pytest

from benchmarks import large
from distrib.errors import UserError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's accounts of memory")


def test_the_limit_binds_and_finished_stages_are_kept(tmp_path):
    first = large.Stages(tmp_path, 8)
    log = first.run("synth", "log.parquet", ["synth"])
    assert 0 < first.usage["synth"].anonymous <= first.usage["synth"].resident
    written = log.stat().st_mtime_ns
    second = large.Stages(tmp_path, 8)
    second.run("synth", "log.parquet", ["synth"])
    assert second.usage == first.usage and log.stat().st_mtime_ns == written
    with pytest.raises(UserError, match="synth failed"):
        large.Stages(tmp_path, 0.004).run("synth", "log.parquet", ["synth"])
