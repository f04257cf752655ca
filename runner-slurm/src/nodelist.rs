//! The compressed lists in which Slurm names nodes.

use launch_runner_core::limits::MAX_HOSTS;

use crate::input;

/// Expands a node list as Slurm writes it: `gpu[08-10,12]-ib,big`.
pub(crate) fn expand(list: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    let mut rest = list;
    while !rest.is_empty() {
        let (prefix, tail) = rest.split_at(rest.find([',', '[']).unwrap_or(rest.len()));
        let Some(tail) = tail.strip_prefix('[') else {
            names.push(prefix.to_owned());
            rest = tail.strip_prefix(',').unwrap_or(tail);
            continue;
        };
        let (ranges, tail) = tail.split_once(']')?;
        let (suffix, tail) = tail.split_once(',').unwrap_or((tail, ""));
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let width = first.len().min(u8::MAX.into());
            for number in input::count(first)?..=input::count(last)? {
                if names.len() >= MAX_HOSTS || suffix.contains('[') {
                    return None;
                }
                names.push(format!("{prefix}{number:0width$}{suffix}"));
            }
        }
        rest = tail;
    }
    Some(names)
}

#[cfg(test)]
mod tests {
    use launch_runner_core::hostlist::fold;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn lists_are_expanded_within_the_limit() {
        let names = ["gpu08-ib", "gpu09-ib", "gpu10-ib", "gpu12-ib", "big", "n3"];
        assert_eq!(expand("gpu[08-10,12]-ib,big,n[3]").unwrap(), names);
        assert_eq!(
            [expand("n[0-4000000000]"), expand("n[1"), expand("r[1-2]n[1-2]")],
            [None, None, None]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn folded_names_expand_to_themselves(
            names in prop::collection::btree_set("[ab](0?[0-9]|1[0-2])?", 1..20),
        ) {
            let mut expanded = expand(&fold(&names)).unwrap();
            expanded.sort();
            prop_assert_eq!(expanded, Vec::from_iter(names));
        }
    }
}
