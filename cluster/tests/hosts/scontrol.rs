//! Host lists beside Slurm's own reading of them.

use std::fs;
use std::path::Path;
use std::process::Command;

use launch_cluster::hostlist::{expand, fold};
use proptest::prelude::*;
use proptest::test_runner::Config;

use crate::seeded;

fn scontrol(configuration: &Path, list: &str) -> Vec<String> {
    let mut command = Command::new("scontrol");
    command.args(["show", "hostnames", list]).env("SLURM_CONF", configuration);
    let output = command.output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{list}: {output:?}");
    String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
}

/// A number or a range, often padded, and often across a power of ten.
fn range() -> impl Strategy<Value = String> + Clone {
    let first = prop_oneof![0..12_u32, 96..102_u32, 0..20_000_u32];
    (first, 0..4_u32, 0..5_usize).prop_map(|(first, more, width)| match more {
        0 => format!("{first:0width$}"),
        _ => format!("{first:0width$}-{:0width$}", first + more),
    })
}

/// Slurm 22.05 takes no text after the last bracket.
fn item() -> impl Strategy<Value = String> {
    let bracket = ("[a-c]([-_.]?[a-c0-2]){0,2}", prop::collection::vec(range(), 1..4))
        .prop_map(|(text, ranges)| format!("{text}[{}]", ranges.join(",")));
    prop_oneof![
        1 => "[a-c]{1,2}-?[0-9]{0,3}[a-c]?",
        3 => bracket.clone(),
        2 => prop::collection::vec(bracket, 2..4).prop_map(|brackets| brackets.concat()),
    ]
}

#[test]
#[ignore = "needs Slurm's scontrol"]
fn a_thousand_lists_agree_with_scontrol_and_fold_back() {
    let configuration = tempfile::NamedTempFile::new().unwrap();
    fs::write(&configuration, "ClusterName=none\nSlurmctldHost=localhost\n").unwrap();
    let lists = prop::collection::vec(item(), 1..4).prop_map(|items| items.join(","));
    proptest!(Config { cases: 1000, ..seeded() }, |(list in lists)| {
        let names = expand(&list).unwrap();
        prop_assert_eq!(&scontrol(configuration.path(), &list), &names);
        let folded = fold(&names);
        prop_assert_eq!(&expand(&folded).unwrap(), &names);
        if folded.split(']').skip(1).all(|rest| rest.is_empty() || rest.starts_with(',')) {
            prop_assert_eq!(&scontrol(configuration.path(), &folded), &names);
        }
    });
}
