"""The `sitecustomize` of an interpreter that imports libraries before it becomes a rank.

Such an interpreter has the rank's own command line. When this file has run, Python goes on to the
program as it always does, so `__main__`, tracebacks and exit codes are Python's own.
"""

import os
import sys

_this = sys.modules.pop(__name__)
try:
    from launch_warm import settings

    _settings = settings.take()
    from launch_warm import server

    server.Server(_settings).run()
except BaseException:
    # Only a process that the agent has made a rank may go on to the program.
    os._exit(1)
if __name__ not in sys.modules:
    # Python takes this to mean that the installation has no such module, which is so.
    raise ImportError(name=__name__)
