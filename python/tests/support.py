"""What the tests share. Ranks import it too, so it needs only the standard library."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

# A test that was started in the background of a shell would ignore SIGINT.
_START = f"""\
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(300)
sys.path.append({str(Path(__file__).parent)!r})
import ranklaunch, support
"""


def rank():
    return int(os.environ["RANK"])


def wait_until(what, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


def stay():
    """Leaves a file that names this rank's process, and never returns."""
    Path(f"pid-{os.getpid()}").touch()
    time.sleep(1000)


def staying(count):
    """The process ids of `count` ranks that have called `stay`."""
    wait_until("the ranks", lambda: len(list(Path().glob("pid-*"))) == count)
    return [int(path.name[4:]) for path in Path().glob("pid-*")]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def script(text, **how):
    """Starts a caller that is a script of its own, as a user's is."""
    Path("caller.py").write_text(_START + textwrap.dedent(text))
    return subprocess.Popen([sys.executable, "caller.py"], text=True, stdout=subprocess.PIPE, **how)


def output_of(text):
    with script(text) as caller:
        output = caller.stdout.read()
    assert caller.returncode == 0, output
    return output
