"""Compiled kernels are kept for their own processor, types and source, wherever there is room."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cluster_support import require_root_and

import distrib
from distrib import resources

_TWICE = """
from distrib.kernels.cpu import jit
from distrib.kernels.factor import factor

@jit.kernel
def twice(number): return factor() * number

print(twice(4), twice(0.25), twice.stats.cache_hits.total())
"""


@pytest.fixture
def installed(tmp_path):
    """A copy of the package, with a script that prints two results and how many of their kernels it loaded."""
    folder = tmp_path / "installed"
    shutil.copytree(Path(distrib.__file__).parent, folder / "distrib", ignore=shutil.ignore_patterns("*.kernel"))
    (folder / "twice.py").write_text(_TWICE)
    set_factor(folder, 2)
    return folder


def set_factor(folder, factor):
    code = f"from distrib.kernels.cpu.jit import inline_kernel\n@inline_kernel\ndef factor(): return {factor}\n"
    (folder / "distrib" / "kernels" / "factor.py").write_text(code)


def run(script, before=(), **variables):
    own = {key: value for key, value in os.environ.items() if key not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    ended = subprocess.run([*before, sys.executable, script], env=own | variables, capture_output=True, text=True)
    assert not ended.stderr
    return ended.stdout.strip()


def test_a_kernel_is_loaded_only_if_it_is_whole_and_for_this_processor_and_source(installed):
    script = installed / "twice.py"
    assert run(script) == run(script, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == "8 0.5 0"
    # No two share a name, so writers cannot race for one.
    stored = list(installed.rglob("*.kernel"))
    assert len(stored) == 4 and run(script) == "8 0.5 2"
    for file in stored:
        file.write_bytes(file.read_bytes()[:900] + bytes(512) + file.read_bytes()[1412:])
    assert run(script) == "8 0.5 0"
    set_factor(installed, 10)
    assert run(script) == "40 2.5 0"


def test_a_numba_without_the_private_names_only_compiles_each_time(installed):
    script = installed / "twice.py"
    assert run(script) == "8 0.5 0"
    script.write_text(f"from numba.core.compiler import CompileResult as C; del C._rebuild, C._reduce\n{_TWICE}")
    assert run(script) == "8 0.5 0"


def test_with_a_read_only_install_and_home_kernels_are_kept_in_the_temporary_folder(installed, tmp_path):
    require_root_and("unshare")
    script, read_only = installed / "twice.py", ["unshare", "--mount", "sh", "-c"]
    read_only += ['mount --bind -o ro "$0" "$0" && exec "$@"', installed]
    assert run(script, read_only, HOME=str(installed), POPSHIFT_CACHE=str(installed)) == "8 0.5 0"
    found = [run(script, read_only, HOME=str(installed), TMPDIR=str(tmp_path)) for _ in range(2)]
    assert found == ["8 0.5 0", "8 0.5 2"]


@pytest.mark.skipif(sys.platform != "linux" or resources.cores_per_rank(1) < 2, reason="nothing is compiled ahead")
def test_a_slow_kernel_is_compiled_by_another_process_the_first_time(tmp_path):
    (tmp_path / "first.py").write_text(
        """if True:
        import multiprocessing
        from distrib.kernels.cpu import ahead, jit

        @jit.kernel
        def twice(number): return 2 * number

        @jit.kernel
        def unlucky(number): return number

        with ahead.compiling([ahead.SlowKernel(twice, lambda: twice(1)), ahead.SlowKernel(unlucky, lambda: 1 / 0)]):
            started = bool(twice._cache.wait)
            print(started, twice(4), unlucky(5), twice.stats.cache_hits.total(), unlucky.stats.cache_hits.total())
        assert not multiprocessing.active_children()
        """
    )
    runs = [run(tmp_path / "first.py", NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert runs == ["True 8 5 1 0", "False 8 5 1 1"]
