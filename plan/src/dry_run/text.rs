//! The plan as text, with similar hosts folded into one entry.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};

use launch_cluster::listing::counted;
use launch_runner_core::hostlist::fold;
use launch_runner_core::process::{ProcessSpec, Role};
use launch_runner_core::submit::SubmissionPlan;

use super::batches::Summary;
use super::preview::{HostPreview, Preview};
use super::variables::HostVariables;

/// Without `-v`, only this many of the backend's commands and manifests are shown.
const COMMANDS_SHOWN: usize = 4;

/// Neighbouring hosts that run the same commands.
struct HostGroup<'a> {
    first: HostPreview<'a>,
    names: Vec<&'a str>,
    last_rank: Option<u32>,
}

impl<'a> HostGroup<'a> {
    fn of(first: HostPreview<'a>) -> Self {
        let last_rank = first.plan.processes.iter().filter_map(|process| process.rank).max();
        Self { names: vec![&first.member.name], first, last_rank }
    }

    /// Ranks differ only in their numbers, but each server has variables of its own.
    fn has_server(&self) -> bool {
        let is_server = |it: &ProcessSpec| it.role == Role::Service && it.replica.is_none();
        self.first.plan.processes.iter().any(is_server)
    }

    fn add_to(self, groups: &mut Vec<Self>, verbose: bool) {
        let may_fold = !verbose && !self.has_server();
        match groups.last_mut().filter(|last| may_fold && alike(&last.first, &self.first)) {
            Some(last) => {
                last.names.extend(self.names);
                last.last_rank = self.last_rank;
            }
            None => groups.push(self),
        }
    }
}

pub(super) fn write(run: &Preview<'_>, out: &mut dyn Write) -> io::Result<BTreeSet<String>> {
    let verbose = run.resolved.request.verbosity > 0;
    let mut groups = Vec::new();
    let Summary { warnings, endpoint } = run.in_batches(
        |batch: &mut Vec<_>, preview| {
            HostGroup::of(preview).add_to(batch, verbose);
            Ok(())
        },
        |batch| {
            for group in batch {
                group.add_to(&mut groups, verbose);
            }
            Ok(())
        },
    )?;
    let in_full = verbose || groups.iter().any(HostGroup::has_server);

    writeln!(out, "launcher: {}", run.resolved.runner.name())?;
    if let Some(join) = &run.resolved.spec.supervision.join {
        writeln!(out, "joins: {} port {}", join.host, join.port)?;
    }
    if let Some(cwd) = groups.first().and_then(|group| group.first.preparation.cwd.as_ref()) {
        writeln!(out, "directory: {}", word(cwd))?;
    }
    if let Some(endpoint) = endpoint {
        writeln!(out, "endpoint: {endpoint}")?;
    }
    if let Some(command) = &run.resolved.request.when_ready {
        writeln!(out, "once ready: {}", line(&command.argv))?;
    }
    if let Some(commands) = &run.resolved.request.on_event {
        writeln!(out, "at each event: {}", word(commands))?;
    }
    if let Some((host, port)) = &run.resolved.request.metrics {
        writeln!(out, "metrics: {host} port {port}")?;
    }
    if let Some((signal, before)) = run.resolved.request.warning() {
        let (signal, before) =
            (format!("{signal:?}").to_uppercase(), humantime::format_duration(before));
        let requeues = run.resolved.request.requeue;
        writeln!(out, "time limit: SIG{signal} {before} before it, and up to {requeues} requeues")?;
    }
    super::roles::write(run, out)?;
    writeln!(out, "\nplacement:")?;
    for group in &groups {
        write_group(group, out)?;
    }
    if !run.spares.is_empty() {
        writeln!(out, "  {}: spare", fold(&run.spares))?;
    }
    let mut roles_shown = BTreeSet::new();
    for HostGroup { first, .. } in &groups {
        let variables = HostVariables::new(&run.forwarded, &first.preparation.env);
        let mut is_first_of_role =
            |it: &ProcessSpec| roles_shown.insert(it.replica.clone().map(|it| it.role));
        for process in first.plan.processes.iter().filter(|it| is_first_of_role(it) || in_full) {
            writeln!(out, "\nvariables of {} on {}:", label(process), first.member.name)?;
            for (name, value) in variables.of(process) {
                writeln!(out, "  {name}={}", word(value.as_ref()))?;
            }
        }
    }
    if !run.forwarded.is_empty() {
        let names: Vec<_> = run.forwarded.iter().copied().collect();
        writeln!(out, "\nforwarded: {}", names.join(" "))?;
    }
    write_manifests(run, verbose, out)?;
    match &run.submission {
        Some(submission) => write_submission(submission, out)?,
        None => write_commands(run, verbose, out)?,
    }
    Ok(warnings)
}

fn alike(a: &HostPreview<'_>, b: &HostPreview<'_>) -> bool {
    let first = &a.plan;
    let second = &b.plan;
    a.slots_assumed == b.slots_assumed
        && first.processes.len() == second.processes.len()
        && first.processes.iter().zip(&second.processes).all(|(a, b)| same_command(a, b))
        && first.files.iter().map(|(path, _)| path).eq(second.files.iter().map(|(path, _)| path))
}

fn same_command(a: &ProcessSpec, b: &ProcessSpec) -> bool {
    a.name == b.name && a.argv == b.argv && a.replica == b.replica
}

fn write_group(group: &HostGroup<'_>, out: &mut dyn Write) -> io::Result<()> {
    let plan = &group.first.plan;
    let ranks = || plan.processes.iter().filter_map(|process| process.rank);
    let hosts = match group.names.as_slice() {
        [first, .., last] if first.starts_with('<') => format!("{first} to {last}"),
        names => fold(names),
    };
    let each =
        if group.names.len() > 1 { format!(", {} each", ranks().count()) } else { "".into() };
    let has_roles = plan.processes.iter().any(|process| process.replica.is_some());
    let numbers = match (ranks().min(), group.last_rank) {
        // Each role numbers its own ranks.
        _ if has_roles => {
            let (count, each) = (ranks().count(), if group.names.len() > 1 { " each" } else { "" });
            counted(count as u64, "rank") + each
        }
        (Some(first), Some(last)) if first < last => format!("ranks {first}-{last}{each}"),
        (Some(only), _) => format!("rank {only}"),
        _ => "no rank".to_owned(),
    };
    let caveat =
        if group.first.slots_assumed { " (or more, depending on its devices)" } else { "" };
    writeln!(out, "  {hosts}: {numbers}{caveat}")?;
    let runs: Vec<_> = plan.processes.chunk_by(same_command).collect();
    for process in runs.iter().filter_map(|run| run.first()) {
        let is_plain = runs.len() == 1 && process.name.is_none();
        let label = match &process.replica {
            Some(replica) if process.rank.is_some() => format!("{replica}: "),
            _ if is_plain => String::new(),
            _ => format!("{}: ", label(process)),
        };
        writeln!(out, "    {label}{}", line(&process.argv))?;
    }
    for (path, _) in &plan.files {
        writeln!(out, "    writes {}", word(path))?;
    }
    Ok(())
}

fn write_manifests(run: &Preview<'_>, verbose: bool, out: &mut dyn Write) -> io::Result<()> {
    let all = &run.manifests;
    let (shown, rest) =
        all.split_at(if verbose { all.len() } else { all.len().min(COMMANDS_SHOWN) });
    for manifest in shown {
        writeln!(out, "\nmanifest:")?;
        for line in manifest.lines() {
            writeln!(out, "  {}", launch_runner_core::escape::line(line))?;
        }
    }
    if !rest.is_empty() {
        writeln!(out, "\nand {} more manifests (-v shows them)", rest.len())?;
    }
    Ok(())
}

fn write_submission(submission: &SubmissionPlan, out: &mut dyn Write) -> io::Result<()> {
    for (heading, text) in [("submitted with", &submission.command), ("script", &submission.script)]
    {
        writeln!(out, "\n{heading}:")?;
        for line in text.lines() {
            writeln!(out, "  {}", launch_runner_core::escape::line(line))?;
        }
    }
    if !submission.launcher_args.is_empty() {
        let words: Vec<_> = submission.launcher_args.iter().map(Into::into).collect();
        writeln!(out, "\nlauncher arguments in the allocation: {}", line(&words))?;
    }
    Ok(())
}

fn write_commands(run: &Preview<'_>, verbose: bool, out: &mut dyn Write) -> io::Result<()> {
    let commands = &run.invocation.commands;
    let shown = if verbose { commands.len() } else { commands.len().min(COMMANDS_SHOWN) };
    let (shown, rest) = commands.split_at(shown);
    writeln!(out, "\ncommands:")?;
    for command in shown {
        writeln!(out, "  {command}")?;
    }
    if !rest.is_empty() {
        let mut hosts: Vec<_> = rest.iter().flat_map(|command| &command.hosts).collect();
        hosts.dedup();
        writeln!(out, "  and {} more, for {} (-v shows them)", rest.len(), fold(hosts))?;
    }
    for path in run.invocation.files().iter().filter(|_| verbose) {
        writeln!(out, "\n{}:", path.display())?;
        let text = std::fs::read(path)?;
        for line in String::from_utf8_lossy(&text).lines() {
            writeln!(out, "  {line}")?;
        }
    }
    Ok(())
}

fn label(process: &ProcessSpec) -> String {
    if let Some(replica) = &process.replica {
        let name = process.replica_rank.map(|rank| format!("rank {rank}")).or(process.name.clone());
        return format!("{} of {replica}", name.unwrap_or_default());
    }
    match (&process.name, process.rank) {
        (Some(name), Some(rank)) => format!("{name}, rank {rank}"),
        (Some(name), None) => name.clone(),
        (None, rank) => format!("rank {}", rank.unwrap_or_default()),
    }
}

fn line(argv: &[OsString]) -> String {
    argv.iter().map(word).collect::<Vec<_>>().join(" ")
}

/// Quotes as a shell would need, but leaves placeholders bare and keeps to one line.
fn word(text: impl AsRef<OsStr>) -> String {
    let text = text.as_ref().to_string_lossy();
    let is_plain = |c: char| c.is_alphanumeric() || "-_./:=,@%+<>".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        text.into_owned()
    } else if text.contains(launch_runner_core::escape::is_unprintable) {
        format!("$'{}'", text.escape_debug())
    } else {
        shell_words::quote(&text).into_owned()
    }
}
