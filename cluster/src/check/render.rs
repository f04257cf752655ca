//! A report as text: equal hosts share a row, so that the odd one stands out.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use super::judge::NOTABLE_SKEW_MS;
use super::{Examined, Report, Seen, Severity, Subject};
use crate::hostlist::fold;
use crate::listing::counted;
use crate::table;

const HEADINGS: [&str; 9] =
    ["HOSTS", "PYTHON", "FRAMEWORKS", "DEVICES", "SHM", "FILES", "LOCK", "CLOCK", "NET"];
const SUBJECTS: [Subject; 9] = [
    Subject::Host,
    Subject::Python,
    Subject::Frameworks,
    Subject::Devices,
    Subject::SharedMemory,
    Subject::OpenFiles,
    Subject::LockedMemory,
    Subject::Clock,
    Subject::Network,
];

/// Hosts that look alike.
#[derive(Default)]
struct Group<'a> {
    hosts: Vec<&'a Examined>,
    cells: [String; 9],
    marked: BTreeSet<Subject>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = vec![HEADINGS.map(str::to_owned)];
        rows.extend(self.groups().into_iter().map(Group::row));
        writeln!(f, "{}", table::render(&rows))?;
        for finding in &self.findings {
            let label = if finding.severity == Severity::Error { "error: " } else { "warning: " };
            let text = format!("{}: {}", fold(&finding.hosts), finding.message);
            f.write_str(&table::paragraph(label, &text))?;
            if let Some(hint) = &finding.hint {
                f.write_str(&table::paragraph("  hint: ", hint))?;
            }
        }
        let errors = self.findings.iter().filter(|f| f.severity == Severity::Error).count();
        let hosts = counted(self.hosts.len() as u64, "host");
        if self.findings.is_empty() {
            return writeln!(f, "{hosts} checked: nothing would break a job");
        }
        let warnings = counted((self.findings.len() - errors) as u64, "warning");
        writeln!(f, "\n{hosts} checked: {}, {warnings}", counted(errors as u64, "error"))
    }
}

impl Report {
    fn groups(&self) -> Vec<Group<'_>> {
        let mut marks: HashMap<&str, BTreeSet<Subject>> = HashMap::new();
        for finding in &self.findings {
            for host in &finding.hosts {
                marks.entry(host).or_default().insert(finding.subject);
            }
        }
        let mut groups: Vec<Group<'_>> = Vec::new();
        let mut places = HashMap::new();
        for host in &self.hosts {
            let marked = marks.get(&*host.name).cloned().unwrap_or_default();
            let cells = host.seen.as_ref().map_or_else(silent, cells);
            let place = *places.entry((cells.clone(), marked.clone())).or_insert(groups.len());
            match groups.get_mut(place) {
                Some(group) => group.hosts.push(host),
                None => groups.push(Group { hosts: vec![host], cells, marked }),
            }
        }
        groups
    }
}

impl Group<'_> {
    fn row(mut self) -> [String; 9] {
        // Free space is never quite equal, so it does not tell hosts apart: a row has the least.
        let free = self.hosts.iter().filter_map(|h| h.seen.as_ref()?.inspection.shm_free_bytes);
        let free = free.min().map_or_else(|| "-".to_owned(), bytes);
        for (cell, subject) in self.cells.iter_mut().zip(SUBJECTS) {
            match subject {
                Subject::Host => *cell = fold(self.hosts.iter().map(|host| &host.name)),
                Subject::SharedMemory => cell.clone_from(&free),
                _ => {}
            }
            if self.marked.contains(&subject) {
                cell.push('!');
            }
        }
        self.cells
    }
}

fn silent() -> [String; 9] {
    ["-"; 9].map(str::to_owned)
}

fn cells(seen: &Seen) -> [String; 9] {
    let Seen { inspection, .. } = seen;
    let or_none = |text: Option<String>| text.unwrap_or_else(|| "none".to_owned());
    let frameworks = inspection.frameworks.iter().map(|(name, is)| format!("{name} {is}"));
    [
        String::new(),
        or_none(inspection.python.clone()),
        or_none(frameworks.reduce(|all, next| all + "\n" + &next)),
        devices(seen),
        String::new(),
        inspection.open_files.map_or_else(|| "any".to_owned(), count),
        limit(inspection.locked_memory_bytes).replace("no limit", "any"),
        skew(seen.clock_ahead_ms),
        or_none(seen.interface.clone()),
    ]
}

pub(super) fn devices(seen: &Seen) -> String {
    match seen.vendor.filter(|_| !seen.devices.is_empty()) {
        Some(vendor) => format!("{} {vendor:?}", seen.devices.len()).to_lowercase(),
        None => "none".to_owned(),
    }
}

pub(super) fn limit(size: Option<u64>) -> String {
    size.map_or_else(|| "no limit".to_owned(), bytes)
}

pub(super) fn bytes(size: u64) -> String {
    let units = [(40, 'T'), (30, 'G'), (20, 'M'), (10, 'K')];
    match units.into_iter().find(|(shift, _)| size >> shift > 0) {
        Some((shift, unit)) => format!("{}{unit}", size >> shift),
        None => size.to_string(),
    }
}

fn count(files: u64) -> String {
    if files < 100_000 { files.to_string() } else { bytes(files) }
}

pub(super) fn skew(ahead_ms: i64) -> String {
    let sign = if ahead_ms < 0 { '-' } else { '+' };
    match ahead_ms.unsigned_abs() {
        0..NOTABLE_SKEW_MS => "ok".to_owned(),
        size => match (size + 500) / 1000 {
            seconds @ 0..120 => format!("{sign}{seconds}s"),
            seconds @ 120..7200 => format!("{sign}{}m", (seconds + 30) / 60),
            seconds => format!("{sign}{}h", (seconds + 1800) / 3600),
        },
    }
}
