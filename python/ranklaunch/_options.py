"""The long options of `launch`. This file is generated from their definitions:

UPDATE_PYTHON_OPTIONS=1 cargo test -p launch-cli --test python_options
"""

from __future__ import annotations

from datetime import timedelta
from os import PathLike
from typing import Literal, Mapping, Sequence, TypedDict


class Options(TypedDict, total=False):
    """The keyword arguments of `run`, `start` and `map`. None is the same as leaving one out."""

    bind: Literal["none", "cores", "numa"] | None
    """Bind ranks to CPUs: none, cores or numa [none]"""
    checkpoint_signal: str | None
    """Warn the ranks of the time limit [with --requeue: TERM@2m]"""
    color: Literal["auto", "always", "never"] | None
    """auto, always or never"""
    config: str | PathLike[str] | None
    """The settings file [./launch.toml]"""
    cwd: str | PathLike[str] | None
    """The ranks' working directory [this one]"""
    detach: bool | None
    """Return once the ranks have started"""
    direct: bool | None
    """Let the backend start the ranks, unsupervised"""
    discover: str | None
    """slurm, pbs, lsf, sge, lws, tpu or cmd:COMMAND"""
    dry_run: bool | None
    """Print the plan; contact no host"""
    env: Mapping[str, str | PathLike[str] | float] | None
    """Set a variable"""
    env_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    """Set the variables of a dotenv file"""
    exclude: str | Sequence[str] | None
    """Leave out these hosts or slots"""
    forward: str | Sequence[str] | None
    """Forward only the variables that match"""
    framework: Literal["torch", "jax", "mlx", "mindspore", "xla"] | None
    """torch, jax, mlx, mindspore or xla [torch]"""
    grace: float | str | timedelta | None
    """Time between SIGTERM and SIGKILL [30s]"""
    hang_timeout: float | str | timedelta | None
    """Show stacks and stop after this long with no output or progress"""
    host_timeout: float | str | timedelta | None
    """Give up a host that is silent this long [60s]"""
    hostfile: str | PathLike[str] | None
    """A hostfile, in any common form"""
    hosts: str | Sequence[str] | None
    """Hosts and their slots: 'node[0-3]:2,big:8'"""
    include: str | Sequence[str] | None
    """Use only these: 'node0@node1:0,2', 'node[0-3]'"""
    interface: str | Sequence[str] | None
    """Interfaces or networks to use, best first"""
    join: str | None
    """Form one job with the other hosts that run this"""
    json: bool | None
    """Print the plan, or the final report, as JSON"""
    keep_connections: float | str | timedelta | None
    """Keep ssh connections open for the next job"""
    launcher: str | None
    """auto, or one that `launch runners` lists, such as ssh or slurm"""
    launcher_args: str | Sequence[str] | None
    """More arguments for the backend's own command"""
    log_dir: str | PathLike[str] | None
    """Keep each rank's output, and a report, here"""
    master_addr: str | None
    """MASTER_ADDR [an address of rank 0's host]"""
    master_port: int | None
    """MASTER_PORT [0: a free one]"""
    max_restarts: int | None
    """Start all ranks again after a failure [0]"""
    metrics: int | str | None
    """Serve the job's status to Prometheus; a bare port is on loopback"""
    module: bool | None
    """PROGRAM is a Python module"""
    mpi: bool | None
    """The ranks call MPI_Init"""
    name: str | None
    """A name for status, logs, stop and the like"""
    no_forward: str | Sequence[str] | None
    """Do not forward the variables that match"""
    no_mpi: bool | None
    """They never do, so one agent on each host will do"""
    no_python: bool | None
    """Execute PROGRAM even if it ends in .py"""
    no_restart_on: int | str | Sequence[int | str] | None
    """Exit codes that end the job: 2,64-78"""
    node_rank: int | None
    """This host's place in such a job"""
    nproc_per_node: int | str | None
    """Ranks on each host; auto is one per accelerator"""
    num_nodes: int | str | tuple[int, int] | None
    """How many hosts to use"""
    on_event: str | None
    """Run this at each start, failure, restart, requeue and end"""
    prefix: str | None
    """The label of each line ['[{host}:{rank}] ']"""
    profile: str | None
    """A profile of the settings file"""
    progress: str | None
    """Lines that show progress; a group is the step: 'step (\\d+)'"""
    python: str | PathLike[str] | None
    """The Python to use [the one on PATH]"""
    quiet: bool | None
    """Add nothing to the ranks' output but errors"""
    requeue: int | None
    """Go on in a new allocation when this one is ended [0]"""
    restart_backoff: float | str | timedelta | None
    """The longest wait before a restart [1m]"""
    setup: str | Sequence[str] | None
    """Shell commands to run first on each host"""
    show: int | str | Sequence[int | str] | None
    """Show only these ranks' or roles' output: 0,4-7"""
    spares: int | None
    """More hosts for the backend to choose, as spares"""
    ssh_port: int | None
    """The port of the hosts' ssh servers"""
    start_timeout: float | str | timedelta | None
    """Time for hosts to check in [60s; Slurm, joining: 15m]"""
    stdin: int | str | None
    """Give stdin to this rank, or all, or none"""
    store: bool | None
    """Serve PyTorch's TCPStore there, as torchrun does"""
    submit: bool | None
    """Hand the whole job to the scheduler, and return"""
    sync: bool | None
    """Copy the working directory to each host"""
    timeout: float | str | timedelta | None
    """Stop the job after this long"""
    verbose: int | None
    """Say what is going on"""
    warm: bool | None
    """Import its libraries once, and fork the ranks"""
    wrap: str | Sequence[str] | None
    """Run inside this: 'apptainer exec /shared/image.sif'"""


KINDS = {
    "bind": "one",
    "checkpoint_signal": "one",
    "color": "one",
    "config": "one",
    "cwd": "one",
    "detach": "switch",
    "direct": "switch",
    "discover": "one",
    "dry_run": "switch",
    "env": "variables",
    "env_file": "many",
    "exclude": "many",
    "forward": "many",
    "framework": "one",
    "grace": "one",
    "hang_timeout": "one",
    "host_timeout": "one",
    "hostfile": "one",
    "hosts": "many",
    "include": "many",
    "interface": "many",
    "join": "one",
    "json": "switch",
    "keep_connections": "one",
    "launcher": "one",
    "launcher_args": "words",
    "log_dir": "one",
    "master_addr": "one",
    "master_port": "one",
    "max_restarts": "one",
    "metrics": "one",
    "module": "switch",
    "mpi": "switch",
    "name": "one",
    "no_forward": "many",
    "no_mpi": "switch",
    "no_python": "switch",
    "no_restart_on": "list",
    "node_rank": "one",
    "nproc_per_node": "one",
    "num_nodes": "range",
    "on_event": "one",
    "prefix": "one",
    "profile": "one",
    "progress": "one",
    "python": "one",
    "quiet": "switch",
    "requeue": "one",
    "restart_backoff": "one",
    "setup": "many",
    "show": "list",
    "spares": "one",
    "ssh_port": "one",
    "start_timeout": "one",
    "stdin": "one",
    "store": "switch",
    "submit": "switch",
    "sync": "switch",
    "timeout": "one",
    "verbose": "switch",
    "warm": "switch",
    "wrap": "words",
}

HOSTS = {
    "config",
    "discover",
    "exclude",
    "hostfile",
    "hosts",
    "include",
    "interface",
    "keep_connections",
    "launcher",
    "launcher_args",
    "nproc_per_node",
    "num_nodes",
    "profile",
    "spares",
    "ssh_port",
    "start_timeout",
}

ENVIRONMENT = {
    "cwd",
    "env",
    "env_file",
    "forward",
    "no_forward",
    "python",
    "setup",
    "sync",
    "wrap",
}
