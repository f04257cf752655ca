//! The plan as JSON, written a few hosts at a time since a large job's is hundreds of megabytes.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::{self, Write};

use launch_runner_core::Command;
use launch_runner_core::process::ProcessSpec;
use launch_runner_core::role::Replica;
use serde::{Serialize, Serializer};

use super::batches::Summary;
use super::preview::{HostPreview, Preview};
use super::variables::HostVariables;

/// The version of the format. Adding a field does not change it.
const VERSION: u32 = 1;

#[derive(Serialize)]
struct CommandEntry<'a> {
    argv: Vec<Cow<'a, str>>,
    /// Null where a variable is removed.
    env: BTreeMap<&'a str, Option<Cow<'a, str>>>,
    hosts: &'a [String],
}

#[derive(Serialize)]
struct HostEntry<'a> {
    name: &'a str,
    /// Null where only the host can tell.
    slots: Option<u32>,
    cwd: Option<Cow<'a, str>>,
}

#[derive(Serialize)]
struct ProcessEntry<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    rank: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    replica: Option<&'a Replica>,
    #[serde(skip_serializing_if = "Option::is_none")]
    replica_rank: Option<u32>,
    host: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    local_rank: Option<u32>,
    argv: Vec<Cow<'a, str>>,
    env: Env<'a>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    temp_files: BTreeMap<&'a str, Cow<'a, str>>,
}

#[derive(Serialize)]
struct FileEntry<'a> {
    host: &'a str,
    path: Cow<'a, str>,
    contents: Cow<'a, str>,
}

struct Env<'a>(&'a HostVariables<'a>, &'a ProcessSpec);

impl Serialize for Env<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.of(self.1))
    }
}

/// The items of an array, each after a comma and on a line of its own.
#[derive(Default)]
struct Items(Vec<u8>);

impl Items {
    fn push(&mut self, item: &impl Serialize) -> io::Result<()> {
        self.0.extend_from_slice(b",\n  ");
        Ok(serde_json::to_writer(&mut self.0, item)?)
    }

    /// Appends them to an array that is being written. `has_items` tracks whether it needs a comma
    /// first.
    fn write(&self, has_items: &mut bool, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(self.0.get(usize::from(!*has_items)..).unwrap_or_default())?;
        *has_items |= !self.0.is_empty();
        Ok(())
    }
}

/// What some hosts add to each array.
#[derive(Default)]
struct Batch {
    ranks: Items,
    helpers: Items,
    hosts: Items,
    files: Items,
}

impl Batch {
    fn add(&mut self, run: &Preview<'_>, preview: &HostPreview<'_>) -> io::Result<()> {
        let host = preview.member.name.as_str();
        let variables = HostVariables::new(&run.forwarded, &preview.preparation.env);
        for process in &preview.plan.processes {
            let list = if process.rank.is_some() { &mut self.ranks } else { &mut self.helpers };
            list.push(&process_entry(host, process, &variables))?;
        }
        for (path, contents) in &preview.plan.files {
            let contents = String::from_utf8_lossy(contents);
            self.files.push(&FileEntry { host, path: path.to_string_lossy(), contents })?;
        }
        let slots = (!preview.slots_assumed).then_some(preview.member.slots);
        let cwd = preview.preparation.cwd.as_deref().map(OsStr::to_string_lossy);
        self.hosts.push(&HostEntry { name: host, slots, cwd })
    }
}

pub(super) fn write(run: &Preview<'_>, out: &mut dyn Write) -> io::Result<BTreeSet<String>> {
    let mut deferred = Batch::default();
    let mut opened = false;
    let mut has_items = false;
    let Summary { warnings, endpoint } = run.in_batches(
        |batch: &mut Batch, preview| batch.add(run, &preview),
        |batch| {
            // The header waits for the first batch, so that most planning errors come before any
            // output.
            if !std::mem::replace(&mut opened, true) {
                let launcher = serde_json::to_string(run.resolved.runner.name())?;
                write!(out, "{{\"version\": {VERSION}, \"launcher\": {launcher},\n\"ranks\": [")?;
            }
            deferred.helpers.0.extend(batch.helpers.0);
            deferred.hosts.0.extend(batch.hosts.0);
            deferred.files.0.extend(batch.files.0);
            batch.ranks.write(&mut has_items, out)
        },
    )?;
    let mut commands = Items::default();
    for command in &run.invocation.commands {
        commands.push(&command_entry(command))?;
    }
    let Batch { helpers, hosts, files, .. } = deferred;
    for (key, items) in
        [("helpers", helpers), ("hosts", hosts), ("files", files), ("commands", commands)]
    {
        write!(out, "],\n\"{key}\": [")?;
        items.write(&mut false, out)?;
    }
    write!(out, "],\n\"spares\": {}", serde_json::to_string(&run.spares)?)?;
    if !run.resolved.spec.roles.is_empty() {
        write!(out, ",\n\"roles\": {}", serde_json::to_string(&super::roles::entries(run)?)?)?;
    }
    if !run.manifests.is_empty() {
        write!(out, ",\n\"manifests\": {}", serde_json::to_string(&run.manifests)?)?;
    }
    if let Some(submission) = &run.submission {
        write!(out, ",\n\"submission\": {}", serde_json::to_string(submission)?)?;
    }
    write!(out, ",\n\"endpoint\": {}", serde_json::to_string(&endpoint)?)?;
    writeln!(out, ",\n\"forwarded\": {}}}", serde_json::to_string(&run.forwarded)?)?;
    Ok(warnings)
}

fn command_entry(command: &Command) -> CommandEntry<'_> {
    let words = std::iter::once(&command.program).chain(&command.args);
    let env = command.env.iter();
    CommandEntry {
        argv: words.map(|word| word.to_string_lossy()).collect(),
        env: env
            .map(|(name, value)| (&**name, value.as_deref().map(OsStr::to_string_lossy)))
            .collect(),
        hosts: &command.hosts,
    }
}

fn process_entry<'a>(
    host: &'a str,
    process: &'a ProcessSpec,
    variables: &'a HostVariables<'a>,
) -> ProcessEntry<'a> {
    let files = process.temp_files.iter();
    ProcessEntry {
        rank: process.rank,
        name: process.name.as_deref(),
        replica: process.replica.as_ref(),
        replica_rank: process.replica_rank,
        host,
        local_rank: process.rank.map(|_| process.local_rank),
        argv: process.argv.iter().map(|word| word.to_string_lossy()).collect(),
        env: Env(variables, process),
        temp_files: files.map(|(name, text)| (&**name, String::from_utf8_lossy(text))).collect(),
    }
}
