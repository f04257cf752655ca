import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """The binary that cargo has built, a working directory and a home of the test's own."""
    binary = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "debug/launch").absolute()
    assert binary.exists(), "run `cargo build` first"
    for name in [name for name in os.environ if name.startswith(("LAUNCH_", "SLURM_", "XDG_"))]:
        monkeypatch.delenv(name)
    for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "TMPDIR"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("RANKLAUNCH_BINARY", str(binary))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    monkeypatch.chdir(tmp_path)
