//! The plan as JSON, written a host at a time since a large job's is hundreds of megabytes.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::{self, Write};

use launch_runner_core::Command;
use launch_runner_core::process::ProcessSpec;
use serde::{Serialize, Serializer};

use super::DryRun;
use super::variables::Variables;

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

struct Env<'a>(&'a Variables<'a>, &'a ProcessSpec);

impl Serialize for Env<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.of(self.1))
    }
}

/// The items of an array, one on each line.
#[derive(Default)]
struct Items {
    text: Vec<u8>,
    begun: bool,
}

impl Items {
    fn push(&mut self, item: &impl Serialize) -> io::Result<()> {
        self.text.extend_from_slice(if self.begun { b",\n  " } else { b"\n  " });
        self.begun = true;
        Ok(serde_json::to_writer(&mut self.text, item)?)
    }

    fn drain_into(&mut self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(&self.text)?;
        self.text.clear();
        Ok(())
    }
}

pub(super) fn write(run: &DryRun<'_>, out: &mut dyn Write) -> io::Result<BTreeSet<String>> {
    let mut previews = run.hosts()?;
    // Most mistakes show on any host, and then nothing has been printed.
    let first = previews.next().transpose()?;
    write!(out, "{{\"launcher\": {}", serde_json::to_string(run.resolved.runner.name())?)?;
    let [mut commands, mut ranks, mut helpers, mut hosts, mut files]: [Items; 5] =
        Default::default();
    out.write_all(b",\n\"commands\": [")?;
    for command in &run.invocation.commands {
        commands.push(&command_entry(command))?;
        commands.drain_into(out)?;
    }
    out.write_all(b"],\n\"ranks\": [")?;
    let (mut warnings, mut endpoint) = (BTreeSet::new(), None);
    for preview in first.map(Ok).into_iter().chain(previews) {
        let preview = preview?;
        let host = preview.member.name.as_str();
        let variables = Variables::new(&run.forwarded, &preview.preparation.env);
        for process in &preview.plan.processes {
            let list = if process.rank.is_some() { &mut ranks } else { &mut helpers };
            list.push(&process_entry(host, process, &variables))?;
        }
        ranks.drain_into(out)?;
        for (path, contents) in &preview.plan.files {
            let contents = String::from_utf8_lossy(contents);
            files.push(&FileEntry { host, path: path.to_string_lossy(), contents })?;
        }
        let slots = (!preview.slots_assumed).then_some(preview.member.slots);
        let cwd = preview.preparation.cwd.as_deref().map(OsStr::to_string_lossy);
        hosts.push(&HostEntry { name: host, slots, cwd })?;
        warnings.extend(preview.plan.warnings.iter().cloned());
        endpoint = endpoint.or(preview.plan.endpoint.clone());
    }
    for (key, mut items) in [("helpers", helpers), ("hosts", hosts), ("files", files)] {
        write!(out, "],\n\"{key}\": [")?;
        items.drain_into(out)?;
    }
    write!(out, "],\n\"spares\": {}", serde_json::to_string(&run.spares)?)?;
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
    variables: &'a Variables<'a>,
) -> ProcessEntry<'a> {
    let files = process.temp_files.iter();
    ProcessEntry {
        rank: process.rank,
        name: process.name.as_deref(),
        host,
        local_rank: process.rank.map(|_| process.local_rank),
        argv: process.argv.iter().map(|word| word.to_string_lossy()).collect(),
        env: Env(variables, process),
        temp_files: files.map(|(name, text)| (&**name, String::from_utf8_lossy(text))).collect(),
    }
}
