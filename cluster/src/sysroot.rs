//! `/dev`, `/proc` and `/sys`, or a folder that stands in for them.

use std::fs;
use std::path::{Path, PathBuf};

use launch_runner_core::env::Environment;

use crate::text::number;
use crate::variables;

/// The variable that names a folder to read `dev`, `proc`, `sys` and `etc/hosts` from, in place of
/// `/`.
pub const SYSROOT: &str = "LAUNCH_SYSROOT";

/// More CPUs than any kernel supports.
const MAX_CPUS: usize = 1 << 16;

/// Where the kernel's files are. A missing or unreadable file reads as `None`, and such a folder as
/// empty.
pub(crate) struct Sysroot(pub PathBuf);

impl Sysroot {
    pub fn of(environment: &Environment) -> Self {
        variables::get(environment, SYSROOT).map_or_else(Self::real, |path| Self(path.into()))
    }

    pub fn real() -> Self {
        Self("/".into())
    }

    pub fn is_real(&self) -> bool {
        self.0 == Path::new("/")
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.0.join(relative)
    }

    pub fn read(&self, relative: &str) -> Option<String> {
        fs::read_to_string(self.path(relative)).ok().map(|text| text.trim().to_owned())
    }

    /// A file that holds one number. The kernel writes -1 for "none".
    pub fn number(&self, relative: &str) -> Option<u32> {
        number(&self.read(relative)?)
    }

    /// The NUMA node of the PCI device at `address`.
    pub fn pci_node(&self, address: &str) -> Option<u32> {
        self.number(&format!("sys/bus/pci/devices/{address}/numa_node"))
    }

    /// The names in a folder, sorted.
    pub fn list(&self, relative: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(relative)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
        names.sort_unstable();
        names
    }
}

/// The numbers of the names that are `prefix` and a number, ascending.
pub(crate) fn numbered(names: &[String], prefix: &str) -> Vec<u32> {
    let mut found: Vec<u32> =
        names.iter().filter_map(|n| number(n.strip_prefix(prefix)?)).collect();
    found.sort_unstable();
    found
}

/// The values of the lines that read `KEY: VALUE`.
pub(crate) fn fields<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    let pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.filter(move |(name, _)| name.trim().eq_ignore_ascii_case(key)).map(|(_, v)| v.trim())
}

/// Parses the kernel's form of a set of CPUs, such as `0-3,8`.
pub(crate) fn cpu_list(text: &str) -> Vec<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(number::<u32>(first)?..=number(last)?)
    };
    text.split(',').filter_map(range).flatten().take(MAX_CPUS).collect()
}
