//! A job whose ranks the backend starts itself, with no agents.

use std::ffi::OsString;

use launch_frameworks::torch::Torch;
use launch_runner_core::env::{Edit, Environment};
use launch_runner_core::options::is_variable_name;
use launch_runner_core::supervision::Stdin;
use launch_runner_core::{Error, Job, random};

use crate::spec::JobSpec;
use crate::{Bind, Caller, Request, Slots};

/// The error for something that only agents can do.
pub(crate) fn unsupported(what: &str) -> Error {
    Error::usage(format!("{what} cannot be used with --direct, which starts no agents"))
        .hint("leave out one or the other")
}

/// Refuses the options that need an agent.
pub(crate) fn refuse_supervision(request: &Request) -> Result<(), Error> {
    let supervision = &request.supervision;
    let is_elastic = supervision.nodes.as_ref().is_some_and(|nodes| nodes.start() < nodes.end());
    let has_slot_filter = !(request.chosen_slots.is_empty() && request.excluded_slots.is_empty());
    let asked = [
        (request.is_joining(), "joining (--join, --node-rank, or as a task of srun)"),
        (is_elastic, "--num-nodes MIN:MAX"),
        (request.spares > 0, "--spares"),
        (request.slots == Some(Slots::Accelerators), "--nproc-per-node gpu"),
        (request.slots == Some(Slots::Cpus), "--nproc-per-node cpu"),
        (!matches!(request.slots, None | Some(Slots::Exactly(_))), "--nproc-per-node auto"),
        (has_slot_filter, "--include or --exclude with slots"),
        (!request.interfaces.is_empty(), "--interface"),
        (request.store, "--store"),
        (request.setup.is_some(), "--setup"),
        (!request.frameworks.is_empty(), "a --framework other than torch"),
        (request.bind != Bind::None, "--bind"),
        (supervision.sync.is_some(), "--sync"),
        (supervision.start_timeout.is_some(), "--start-timeout"),
        (supervision.hang_timeout.is_some() || supervision.learn_hang_timeout, "--hang-timeout"),
        (supervision.progress.is_some(), "--progress"),
        (request.warm, "--warm"),
        (request.metrics.is_some(), "--metrics"),
        (request.on_event.is_some(), "--on-event"),
        (supervision.timeout.is_some(), "--timeout"),
        (supervision.max_restarts > 0, "--max-restarts"),
        (!supervision.no_restart_on.is_empty(), "--no-restart-on"),
        (request.detach, "--detach"),
        (request.submit, "--submit"),
        (request.requeue > 0, "--requeue"),
        (request.checkpoint_signal.is_some(), "--checkpoint-signal"),
        (request.name.is_some(), "--name"),
        (supervision.prefix.as_ref().is_some_and(|prefix| !prefix.is_empty()), "--prefix"),
        (supervision.show.is_some(), "--show"),
        (supervision.stdin != Stdin::Auto, "--stdin"),
        (supervision.log_dir.is_some(), "--log-dir"),
        (request.json && !request.dry_run, "--json without --dry-run"),
    ];
    asked.iter().find(|(is_asked, _)| *is_asked).map_or(Ok(()), |(_, what)| Err(unsupported(what)))
}

/// Gives `job` the ranks' program and environment.
pub(crate) fn fill(job: &mut Job, spec: &JobSpec, caller: &Caller, dry_run: bool) {
    let mut argv = spec.supervision.wrap.iter().cloned().chain(spec.command.argv_unchecked(caller));
    job.program = argv.next().unwrap_or_default();
    job.args = argv.collect();
    job.cwd = Some(caller.path(&spec.command.cwd));
    job.master_addr.clone_from(&spec.master_addr);
    job.master_port = spec.master_port;
    let id = job.id.get_or_insert_with(random::job_id);

    // There is no agent to expand an env file's variables on each host, so the caller's values are
    // used.
    let mut environment: Environment = caller.env.clone();
    if dry_run {
        for (name, value) in &mut environment {
            *value = format!("<{}>", name.display()).into();
        }
    }
    let mut edits = spec.env.clone();
    edits.extend(&Torch::variables(id, spec.site.in_slurm_step));
    edits.apply(&mut environment);
    let sent = spec.forwarding.sent.iter().map(|(name, _)| name.as_str());
    let sent = sent.filter(|name| is_variable_name(name));
    let set = edits.iter().filter(|(_, edit)| **edit != Edit::Unset).map(|(name, _)| name);
    for name in sent.chain(set) {
        if let Some(value) = environment.get(&OsString::from(name)) {
            job.env.insert(name.to_owned(), value.clone());
        }
    }
    job.withheld.retain(|name| !job.env.contains_key(name));
}
