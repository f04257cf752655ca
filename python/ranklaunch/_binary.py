"""Finding the `launch` binary that was installed with this package."""

from __future__ import annotations

import os
import sysconfig
from pathlib import Path
from typing import Iterator

from ._errors import job_error


def find() -> str:
    named = os.environ.get("RANKLAUNCH_BINARY")
    if named:
        return os.path.abspath(named)
    for path in _candidates():
        if path.is_file():
            return os.path.normpath(path)
    raise job_error(
        "cannot find the launch binary of this package",
        "install ranklaunch again, or set RANKLAUNCH_BINARY to a launch of the same version",
    )


def _candidates() -> Iterator[Path]:
    # PATH is not searched, since a binary of another version would not understand this package.
    packages = Path(__file__).parent.parent
    # `pip install --target` moves the scripts after it has recorded their places.
    yield packages / "bin/launch"
    for record in packages.glob("ranklaunch-*.dist-info/RECORD"):
        installed = (line.partition(",")[0] for line in record.read_text("utf-8").splitlines())
        yield from (packages / path for path in installed if path.endswith("/launch"))
    # An editable install leaves this file in the checkout.
    yield Path(sysconfig.get_path("scripts"), "launch")
