"""Run a Python function as many ranks on many hosts.

    losses = ranklaunch.run(train, args=(config,), hosts="node[0-1]:8", max_restarts=3)

Every long option of the `launch` command is a keyword argument: see `Options`.
"""

from ._errors import JobError, MapError
from ._job import Job, run, start
from ._map import map
from ._options import Options

__all__ = ["Job", "JobError", "MapError", "Options", "map", "run", "start"]
