use launch_cluster::filter::{Selection, apply, remaining};
use launch_cluster::hostlist;
use launch_runner_core::Error;
use proptest::prelude::*;

use crate::{assert_refused, brief, seeded};

fn select(include: Option<&str>, exclude: Option<&str>) -> Result<Selection, Error> {
    apply(hostlist::parse("node[0-2]:4,open,[::1]:2").unwrap(), include, exclude)
}

#[test]
fn filters_keep_the_order_of_the_hosts() {
    for (include, exclude, hosts, chosen) in [
        (Some("node1"), None, "node1*4", "{}"),
        (Some("node1:2,0@node0@node1:2"), None, "node0*4 node1*2", r#"{"node1": [0, 2]}"#),
        (Some("node1:0@NODE1"), None, "node1*4", "{}"),
        (Some("node[0,2],open"), None, "node0*4 node2*4 open", "{}"),
        (Some("open:5@[::1]:1"), None, "open*1 ::1*1", r#"{"::1": [1], "open": [5]}"#),
        (None, Some("node[0-1]:0,1,2,3@open@::1@node2:1"), "node2*3", r#"{"node2": [0, 2, 3]}"#),
        (Some("node[0-2]"), Some("node1"), "node0*4 node2*4", "{}"),
    ] {
        let selection = select(include, exclude).unwrap();
        assert_eq!(brief(&selection.hosts), hosts);
        assert_eq!(format!("{:?}", selection.chosen_slots), chosen);
    }
}

#[test]
fn slots_excluded_from_an_uncounted_host_wait_for_its_count() {
    let selection = select(Some("open"), Some("open:1")).unwrap();
    assert_eq!(brief(&selection.hosts), "open");
    assert_eq!(remaining(&selection.excluded_slots["open"], 3).unwrap(), [0, 2]);
    assert_refused(remaining(&[3], 3), "no slot 3");
    assert_refused(remaining(&[0], 1), "leaves this host no slot");
}

#[test]
fn mistakes_are_named() {
    for (filter, words) in [
        ("node7", "--include: node7 is not one of the job's hosts"),
        ("node1:4", "node1: there is no slot 4"),
        ("node1:", "not a slot number"),
        ("node1:0-2", "`0-2` is not a slot number"),
        ("node0@", "empty"),
        ("node[0-99999999999]", "65,536"),
    ] {
        assert_refused(select(Some(filter), None), words);
    }
    assert_refused(select(Some("node0"), Some("node0")), "leaves no host");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn include_and_exclude_split_the_slots(
        filter in "node[0-2](:[0-3](,[0-3]){0,3})?(@node[0-2](:[0-3])?){0,3}"
    ) {
        let ranks = |s: Selection| s.hosts.iter().filter_map(|host| host.slots).sum::<u32>();
        let (kept, left) = (select(Some(&filter), None).unwrap(), select(None, Some(&filter)).unwrap());
        prop_assert_eq!(ranks(kept) + ranks(left), 14);
    }
}
