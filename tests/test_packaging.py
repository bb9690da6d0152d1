import os
import shutil
import subprocess
import sys

from support import ROOT


def test_the_wheel_has_every_file_and_trains_outside_the_checkout(log, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("distrib", "configs"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source], check=True
    )
    assert not [name for name in expected if not (site / name.replace("configs/", "distrib/configs/")).exists()]
    program = "import distrib.cli as cli; print(cli.__file__); cli.main()"
    command = [sys.executable, "-c", program, "train", f"data={log}", "method=popular", "out=run"]
    shown = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, text=True)
    assert shown.startswith(str(site)) and (tmp_path / "run" / "metrics.json").exists()
