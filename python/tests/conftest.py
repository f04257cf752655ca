import os
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """The binary that cargo has built, a working directory and a home of the test's own."""
    binary = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "debug/launch").absolute()
    # The real tests run the binary of an installed wheel.
    assert binary.exists() or request.node.get_closest_marker("real"), "run `cargo build` first"
    for name in [name for name in os.environ if name.startswith(("LAUNCH_", "SLURM_", "XDG_"))]:
        monkeypatch.delenv(name)
    for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("RANKLAUNCH_BINARY", str(binary))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    monkeypatch.chdir(tmp_path)
    # The path of pytest's own folder may be too long for a socket.
    with tempfile.TemporaryDirectory() as temporary:
        monkeypatch.setenv("TMPDIR", temporary)
        yield
