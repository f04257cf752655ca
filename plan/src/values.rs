//! Parsers for the values that flags and variables share. An error says what was expected.

use std::ops::RangeInclusive;
use std::time::Duration;

use launch_cluster::hostlist;
use launch_runner_core::limits::{MAX_HOSTS, MAX_RANKS};
use launch_runner_slurm::notation;

use crate::Slots;

/// Adding a longer duration to the current time could overflow.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Some of a job's ranks.
#[cfg(any(feature = "options", feature = "dialects"))]
pub type Ranks = Vec<RangeInclusive<u32>>;

/// Reads `30s`, `5m`, `1h30m`, `1:30:00` or a number of seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let parsed = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        // humantime reads a capital M as months, which nobody who types `5M` here means.
        Err(_) => humantime::parse_duration(&text.to_ascii_lowercase())
            .ok()
            .or_else(|| notation::seconds(text).map(Duration::from_secs)),
    };
    parsed
        .filter(|duration| *duration <= MAX_DURATION)
        .ok_or_else(|| "expected a duration such as 30s, 5m or 1h30m".into())
}

fn count(text: &str, max: u64, what: &str, expected: &str) -> Result<u32, String> {
    let text = text.trim();
    if !text.bytes().all(|byte| byte.is_ascii_digit()) || text.bytes().all(|byte| byte == b'0') {
        return Err(format!("expected {expected}"));
    }
    text.parse()
        .ok()
        .filter(|number| u64::from(*number) <= max)
        .ok_or_else(|| format!("over the limit of {max} {what}"))
}

/// Reads one number of hosts.
pub(crate) fn host_count(text: &str, expected: &str) -> Result<u32, String> {
    count(text, MAX_HOSTS as u64, "hosts", expected)
}

/// Reads a count of hosts: `N` or `MIN:MAX`.
pub(crate) fn node_count(text: &str) -> Result<RangeInclusive<u32>, String> {
    let one = |text| host_count(text, "N or MIN:MAX, each at least 1");
    let (min, max) = text.split_once(':').unwrap_or((text, text));
    let range = one(min)?..=one(max)?;
    if range.is_empty() { Err("MIN is above MAX".into()) } else { Ok(range) }
}

/// Reads a number of ranks, or `auto`.
pub(crate) fn slots(text: &str) -> Result<Slots, String> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(Slots::Auto);
    }
    count(text, MAX_RANKS, "ranks", "a number from 1, or auto").map(Slots::Exactly)
}

/// Reads ranks such as `0,4-7`, or `all`, or `none`.
#[cfg(any(feature = "options", feature = "dialects"))]
pub fn ranks(text: &str) -> Result<Ranks, String> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range = first.trim().parse::<u32>().ok()?..=last.trim().parse().ok()?;
        (!range.is_empty()).then_some(range)
    };
    match text.trim() {
        "all" => Ok(vec![0..=u32::MAX]),
        "none" => Ok(Vec::new()),
        list => list
            .split(',')
            .map(range)
            .collect::<Option<_>>()
            .ok_or_else(|| "expected ranks such as 0,4-7, or all, or none".into()),
    }
}

/// Reads a host name or an IP address.
pub(crate) fn address(text: &str) -> Result<String, String> {
    let host = hostlist::host(text.trim()).ok().filter(|host| host.user.is_none());
    host.map(|host| host.name).ok_or_else(|| "expected a host name or an IP address".into())
}
