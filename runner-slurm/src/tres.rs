//! Slurm's notation for counted resources (TRES), in the spellings of all its versions.

use std::fmt;

use crate::input;

/// A count of GPUs, of any type or of one: `2`, or `a100:2`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Gpus {
    pub kind: Option<String>,
    pub count: u64,
}

impl Gpus {
    pub fn parse(text: &str) -> Option<Self> {
        let (kind, count) = match text.rsplit_once([':', '=']) {
            Some((kind, count)) => (Some(kind.to_owned()), count),
            None => (None, text),
        };
        Some(Self { kind, count: input::count(count)? })
    }

    /// Reads one item of `--gres` or of a TRES list, if it names GPUs: `gpu`, `gpu:a100:2`,
    /// `gres/gpu=2` or `gres:gpu:2`.
    pub fn from_item(item: &str) -> Option<Self> {
        let name = ["gres/", "gres:"].iter().find_map(|prefix| item.strip_prefix(prefix));
        let rest = name.unwrap_or(item).strip_prefix("gpu")?;
        if rest.is_empty() {
            return Some(Self { kind: None, count: 1 });
        }
        let kind = rest.strip_prefix(':').filter(|kind| !kind.contains([':', '=']));
        let one = || Some(Self { kind: Some(kind?.to_owned()), count: 1 });
        Self::parse(rest.strip_prefix([':', '='])?).or_else(one)
    }

    /// The GPUs of a list of items. Several types add up to a count of any type.
    pub fn in_list(list: &str) -> Option<Self> {
        let add = |sum: Self, next: Self| Self { kind: None, count: sum.count + next.count };
        list.split(',').filter_map(Self::from_item).reduce(add)
    }

    pub fn with_count(&self, count: u64) -> Self {
        Self { kind: self.kind.clone(), count }
    }

    pub fn times(&self, factor: u64) -> Self {
        self.with_count(self.count.saturating_mul(factor))
    }
}

impl fmt::Display for Gpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Some(kind) => write!(f, "{kind}:{}", self.count),
            None => write!(f, "{}", self.count),
        }
    }
}

/// The count at the end of `2`, `a100:2` or `gres/gpu:a100=2`.
pub fn gpu_count(text: &str) -> Option<u32> {
    Gpus::parse(text)?.count.try_into().ok()
}

/// The GPUs of all types in a TRES list.
pub fn gpu_count_in_list(list: &str) -> Option<u32> {
    Gpus::in_list(list)?.count.try_into().ok()
}

/// The count of an item of a TRES list that names CPUs, as it is written.
pub(crate) fn cpus(item: &str) -> Option<&str> {
    item.strip_prefix("cpu")?.strip_prefix([':', '='])
}

/// Multiplies the count of any item, such as `gres/nvme=10G`. An item with no count means one.
pub(crate) fn multiply(item: &str, factor: u64) -> String {
    let counted = item.rsplit_once([':', '=']).and_then(|(name, amount)| {
        let digits = amount.trim_end_matches(['k', 'K', 'm', 'M', 'g', 'G', 't', 'T', 'p', 'P']);
        Some((name, digits.parse::<u64>().ok()?, amount.strip_prefix(digits)?))
    });
    let (name, count, unit) = counted.unwrap_or((item, 1, ""));
    format!("{name}={}{unit}", count.saturating_mul(factor))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_gpus_is_read() {
        for (list, gpus) in [
            ("gres/gpu=2", Some("2")),
            ("cpu=12,gres/gpu:a100=1", Some("a100:1")),
            ("gres/gpu:3", Some("3")),
            ("gres:gpu:1g.5gb:2", Some("1g.5gb:2")),
            ("nvme:1,gpu", Some("1")),
            ("gpu:a100", Some("a100:1")),
            ("gpu:a100:1,gpu:h100:2", Some("3")),
            ("gres/gpumem=4", None),
            ("gres/gpu:a100=many", None),
            ("gres/gpu=many", None),
            ("none", None),
        ] {
            assert_eq!(Gpus::in_list(list).map(|it| it.to_string()).as_deref(), gpus, "{list}");
        }
    }

    #[test]
    fn other_resources_are_multiplied_with_their_units() {
        let items = ["gres/nvme=10G", "gres/nic:fast:2", "gres/nic:fast", "license/a"];
        let expected = ["gres/nvme=30G", "gres/nic:fast=6", "gres/nic:fast=3", "license/a=3"];
        assert_eq!(items.map(|item| multiply(item, 3)), expected);
    }
}
