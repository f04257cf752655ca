use launch_cluster::hostlist::{check_name, expand, fold, host, parse};
use proptest::prelude::*;

use crate::{assert_refused, brief, seeded};

#[test]
fn brackets_expand_with_their_padding() {
    for (list, names) in [
        ("gpu[01-03,07]", "gpu01 gpu02 gpu03 gpu07"),
        ("r[1-2]n[09-10].lab", "r1n09.lab r1n10.lab r2n09.lab r2n10.lab"),
        ("a[1-2]b[3-4]c[5-6]", "a1b3c5 a1b3c6 a2b3c5 a2b3c6 a1b4c5 a1b4c6 a2b4c5 a2b4c6"),
        ("n[8-10], big,", "n8 n9 n10 big"),
        ("10.0.0.[1-2],[::1],fe80::1%eth0", "10.0.0.1 10.0.0.2 ::1 fe80::1%eth0"),
    ] {
        assert_eq!(expand(list).unwrap().join(" "), names);
    }
}

#[test]
fn lists_carry_users_and_slots() {
    for (list, hosts) in [
        ("node[0-1]:2,user@big:8,[::1]:2", "node0*2 node1*2 user@big*8 ::1*2"),
        ("a,b", "a b"),
        ("a,b,A", "a*2 b*1"),
        ("fd00::1:2,ann@corp.example@[fd00::2]", "fd00::1:2 ann@corp.example@fd00::2"),
    ] {
        assert_eq!(brief(&parse(list).unwrap()), hosts);
    }
}

#[test]
fn a_name_is_never_an_option_or_shell_syntax() {
    for name in ["-oProxyCommand=x", "a;b", "a b", "$(id)", "a\nb", "^file", "a/b", "é", "a%n", "4"]
    {
        assert_refused(check_name(name), "is not a host name");
        assert_refused(parse(name), "is not a host name");
        assert_refused(host(&format!("me@{name}")), "is not a host name");
    }
    assert_refused(parse("-oProxyCommand=x@node0"), "is not a user name");
    assert_refused(parse("[fe80::1%a;b]"), "bad range");
    assert_refused(parse("-n[1-2]"), "`-n[1-2]` is not a host name");
}

#[test]
fn mistakes_are_named() {
    for (list, words) in [
        ("", "empty"),
        ("a,,b", "empty"),
        ("n[3-1]", "bad range `3-1`"),
        ("n[1-2", "lacks a `]`"),
        ("n[[1]]", "bad range"),
        ("n[]", "bad range"),
        ("a:0", "0 slots"),
        ("a:x", "`x` is not a slot count"),
        ("a:+2", "not a slot count"),
        ("a:2,a:2", "listed twice"),
        ("x@a,y@a", "two users"),
    ] {
        assert_refused(parse(list), words);
    }
}

#[test]
fn limits_are_exact_and_come_before_expansion() {
    assert_eq!(parse("n[1-65536]:16").unwrap().len(), 65_536);
    for list in ["n[0-65536]", "n[0-99999999999]", "n[0-18446744073709551615]", "a[0-999]b[0-999]"]
    {
        assert_refused(parse(list), "65,536 hosts");
    }
    assert_refused(expand("a[1-65536],b"), "65,536 hosts");
    for list in ["a:1048577", "a:1048576,b", "a:99999999999999999999"] {
        assert_refused(parse(list), "1,048,576 ranks");
    }
    assert_refused(parse(&"n[1]".repeat(200)), "over 255");
    assert_refused(parse(&format!("n[9-10]{}", "x".repeat(253))), "over 255");
    assert_refused(expand("fd00::[9999-10000]"), "is not a host name");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn folding_keeps_every_name(names in prop::collection::vec("[ab](0?[0189]{1,2}(-?[ab]1?)?)?", 1..30)) {
        prop_assert_eq!(expand(&fold(&names)).unwrap(), names);
    }

    #[test]
    fn whatever_is_accepted_has_safe_names(list in r"[-a1-2\[\],:@%; é]{0,12}") {
        for host in parse(&list).unwrap_or_default() {
            prop_assert!(!host.name.starts_with('-') && !host.name.contains([';', ' ', '[', '@']));
        }
    }
}
