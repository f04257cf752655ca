//! Parsers for the values that only `launch`'s own options take. An error says what was expected.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use launch_runner_core::role::Replica;
use launch_runner_core::supervision::Supervision;

use crate::Slots;
use crate::values::{Ranks, ranks};
pub(super) use crate::values::{address, duration};

pub(super) const FRAMEWORKS: [&str; 5] = ["torch", "jax", "mlx", "mindspore", "xla"];
const PLACEHOLDERS: [&str; 4] = ["host", "rank", "local_rank", "attempt"];

/// As [`duration`], but not zero.
pub fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "expected a duration above zero".into())
}

/// Reads `N`, `MIN:MAX`, or Slurm's `MIN-MAX`.
pub(crate) fn node_count(text: &str) -> Result<RangeInclusive<u32>, String> {
    crate::values::node_count(&text.replacen('-', ":", 1))
}

/// Reads a number of ranks, `auto`, or torchrun's name for a kind of device.
pub(crate) fn slots(text: &str) -> Result<Slots, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "gpu" | "xpu" | "npu" => Ok(Slots::Accelerators),
        "cpu" => Ok(Slots::Cpus),
        _ => crate::values::slots(text),
    }
}

/// Where the instances of a joined job meet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Head {
    /// Where the platform's variables say.
    Auto,
    /// At this host and port.
    At(String, u16),
}

/// Reads `auto` or `HOST:PORT`, where an IPv6 address is in brackets.
pub(super) fn head(text: &str) -> Result<Head, String> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(Head::Auto);
    }
    let expected = || "expected auto, HOST:PORT or [IPV6]:PORT".to_owned();
    let (host, port) = text.trim().rsplit_once(':').ok_or_else(expected)?;
    let port = port.parse().ok().filter(|port| *port != 0).ok_or_else(expected)?;
    if host.contains(':') && !host.starts_with('[') {
        return Err(expected());
    }
    Ok(Head::At(address(host)?, port))
}

/// Reads `ADDR:PORT`, or a bare port, which is on loopback. Port 0 is any free one.
pub(crate) fn listening_address(text: &str) -> Result<(String, u16), &'static str> {
    let expected = "expected PORT, ADDR:PORT or [IPV6]:PORT, where 0.0.0.0 is every address";
    let text = text.trim();
    let (host, port) = text.rsplit_once(':').unwrap_or(("127.0.0.1", text));
    if host.contains(':') && !host.starts_with('[') {
        return Err(expected);
    }
    address(host).ok().zip(port.parse().ok()).ok_or(expected)
}

/// Reads exit codes such as `2,64-78`.
pub(crate) fn exit_codes(text: &str) -> Result<Vec<u8>, &'static str> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range = first.trim().parse::<u8>().ok()?..=last.trim().parse().ok()?;
        (!range.is_empty() && !range.contains(&0)).then_some(range)
    };
    let mut codes = BTreeSet::new();
    for item in text.split(',') {
        codes.extend(range(item).ok_or("expected exit codes from 1 to 255, such as 2,64-78")?);
    }
    Ok(codes.into_iter().collect())
}

pub(crate) fn prefix(template: &str) -> Result<String, String> {
    for after_brace in template.split('{').skip(1) {
        if let Some((name, _)) = after_brace.split_once('}')
            && !PLACEHOLDERS.contains(&name)
        {
            let known = PLACEHOLDERS.map(|name| format!("{{{name}}}")).join(", ");
            return Err(format!("unknown placeholder {{{name}}}: expected one of {known}"));
        }
    }
    Ok(template.to_owned())
}

/// Splits a command as a shell would, without expanding anything.
pub(crate) fn words(text: &str) -> Result<Vec<String>, String> {
    shell_words::split(text).map_err(|error| error.to_string())
}

pub(crate) fn job_name(text: &str) -> Result<String, String> {
    let plain = text.chars().all(|c| c.is_alphanumeric() || "-._+=@:".contains(c));
    if plain && text.starts_with(char::is_alphanumeric) && text.len() <= 128 {
        Ok(text.to_owned())
    } else {
        Err("expected up to 128 letters, digits and -._+=@: with a letter or digit first".into())
    }
}

pub(crate) fn framework(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    FRAMEWORKS
        .contains(&&*name)
        .then_some(name)
        .ok_or(format!("expected one of {}", FRAMEWORKS.join(", ")))
}

/// Whether `--show` can tell `name` from ranks and from its own words.
pub(crate) fn is_role_name(name: &str) -> bool {
    name.starts_with(|it: char| it.is_ascii_alphabetic())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it))
        && !["all", "none"].contains(&name)
}

/// The value of `--show`.
#[derive(Clone, Debug, Default)]
pub struct Shown {
    ranks: Ranks,
    roles: Vec<(Replica, Option<RangeInclusive<u32>>)>,
}

impl Shown {
    /// Has `supervision` show only this.
    pub fn apply(&self, supervision: &mut Supervision) {
        supervision.show = Some(self.ranks.clone());
        supervision.show_roles.clone_from(&self.roles);
    }
}

/// Reads `all`, `none`, or a list of ranks and roles such as `0,4-7,server,worker.1,trainer:0`.
pub fn shown(text: &str) -> Result<Shown, String> {
    let mut shown = Shown::default();
    let mut numbers = Vec::new();
    for item in text.split(',').map(str::trim) {
        let (name, own_ranks) = item.split_once(':').map_or((item, None), |it| (it.0, Some(it.1)));
        let replica = Replica::parse(name);
        match own_ranks {
            _ if !is_role_name(&replica.role) => numbers.push(item),
            None => shown.roles.push((replica, None)),
            Some(own) => {
                shown.roles.extend(ranks(own)?.into_iter().map(|it| (replica.clone(), Some(it))))
            }
        }
    }
    if !numbers.is_empty() {
        shown.ranks = ranks(&numbers.join(","))?;
    }
    Ok(shown)
}

/// Shell commands that run each of `commands` if those before it have succeeded.
pub(crate) fn all_in_turn(commands: impl Iterator<Item = OsString>) -> Option<OsString> {
    commands.filter(|commands| !commands.is_empty()).reduce(and_then)
}

/// Shell commands that run `second` if `first` succeeds. Either may end in a comment.
fn and_then(first: OsString, second: OsString) -> OsString {
    ["{ ".into(), first, "\n} && { ".into(), second, "\n}".into()].into_iter().collect::<OsString>()
}

pub(crate) fn assignment(text: OsString) -> Result<(String, OsString), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=');
    let name = parts.next().and_then(|name| str::from_utf8(name).ok()).unwrap_or_default();
    match parts.next() {
        Some(value) if !name.is_empty() && !name.contains(char::is_whitespace) => {
            Ok((name.to_owned(), OsStr::from_bytes(value).to_owned()))
        }
        _ => Err("expected NAME=VALUE"),
    }
}
