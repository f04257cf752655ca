//! Which `LAUNCH_*` variables are settings.
//!
//! Forwarding needs the names even where the `options` feature is off, so they are listed here. A
//! test in `settings` compares the list with the options.

pub(crate) const PREFIX: &str = "LAUNCH_";

/// The long options of `launch run`, sorted.
pub(crate) const OPTIONS: &[&str] = &[
    "bind",
    "checkpoint-signal",
    "color",
    "config",
    "cwd",
    "detach",
    "direct",
    "discover",
    "dry-run",
    "env",
    "env-file",
    "exclude",
    "forward",
    "framework",
    "grace",
    "hang-timeout",
    "host-timeout",
    "hostfile",
    "hosts",
    "include",
    "interface",
    "join",
    "json",
    "keep-connections",
    "launcher",
    "launcher-args",
    "log-dir",
    "master-addr",
    "master-port",
    "max-restarts",
    "metrics",
    "module",
    "mpi",
    "name",
    "no-forward",
    "no-mpi",
    "no-python",
    "no-restart-on",
    "node-rank",
    "nproc-per-node",
    "num-nodes",
    "on-event",
    "prefix",
    "profile",
    "progress",
    "python",
    "quiet",
    "requeue",
    "restart-backoff",
    "setup",
    "show",
    "spares",
    "ssh-port",
    "start-timeout",
    "stdin",
    "store",
    "submit",
    "sync",
    "timeout",
    "verbose",
    "warm",
    "wrap",
];

/// Whether `variable` is a setting. A rank's own `LAUNCH_JOB_ID`, for example, is not.
pub(crate) fn is_setting(variable: &str) -> bool {
    let option = |name: &str| name.to_ascii_lowercase().replace('_', "-");
    variable.strip_prefix(PREFIX).is_some_and(|name| OPTIONS.contains(&option(name).as_str()))
}
