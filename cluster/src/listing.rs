//! A job's hosts, shown to a person or a script.

use launch_runner_core::Host;
use serde_json::{Value, json};

use crate::filter::Selection;
use crate::table;

/// One row for each host, and a line of totals.
pub fn table(selection: &Selection) -> String {
    let mut rows = vec![["HOST", "SLOTS", "RANKS", "DEVICES"].map(str::to_owned)];
    // Ranks can be numbered until the first host whose count only its agent will know.
    let mut next_rank = Some(0_u64);
    for host in &selection.hosts {
        let span = next_rank.zip(host.slots).map(|(first, slots)| (first, u64::from(slots)));
        next_rank = span.map(|(first, slots)| first + slots);
        let ranks = match span {
            Some((first, 1)) => first.to_string(),
            Some((first, slots)) => format!("{first}-{}", (first + slots).saturating_sub(1)),
            None => "?".to_owned(),
        };
        let slots = host.slots.map_or_else(|| "auto".to_owned(), |slots| slots.to_string());
        rows.push([host.target(), slots, ranks, devices(selection, host)]);
    }
    let ranks = match next_rank {
        Some(ranks) => counted(ranks, "rank"),
        None => "where auto is one rank for each accelerator, else one".to_owned(),
    };
    format!("{}{}, {ranks}\n", table::render(&rows), counted(selection.hosts.len() as u64, "host"))
}

/// `{"hosts": [{"name", "user", "slots", "devices", "excluded_devices"}], "ranks"}`, with `null`
/// for what is not set or not known.
pub fn json(selection: &Selection) -> Value {
    let describe = |host: &Host| {
        json!({
            "name": host.name,
            "user": host.user,
            "slots": host.slots,
            "devices": selection.chosen_slots.get(&host.name),
            "excluded_devices": selection.excluded_slots.get(&host.name),
        })
    };
    let ranks: Option<u64> = selection.hosts.iter().map(|host| host.slots.map(u64::from)).sum();
    json!({"hosts": Vec::from_iter(selection.hosts.iter().map(describe)), "ranks": ranks})
}

/// `1 host` or `2 hosts`.
#[doc(hidden)]
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn devices(selection: &Selection, host: &Host) -> String {
    let join = |slots: &[u32]| Vec::from_iter(slots.iter().map(u32::to_string)).join(",");
    match (selection.chosen_slots.get(&host.name), selection.excluded_slots.get(&host.name)) {
        (Some(chosen), _) => join(chosen),
        (None, Some(excluded)) => format!("all but {}", join(excluded)),
        (None, None) => "all".to_owned(),
    }
}
