use std::os::unix::ffi::OsStringExt;

use proptest::prelude::*;

use super::*;

static GRAMMAR: Grammar = Grammar {
    command: "tool",
    about: "A tool.",
    flags: &[
        Flag::value(&["--num_gpus", "--num_accelerators", "-n"], "N", ""),
        Flag::value(&["--num_nodes"], "N", ""),
        Flag::value(&["--launcher"], "NAME", ""),
        Flag::value(&["--launcher_args"], "STR", ""),
        Flag::switch(&["--join", "-j"], ""),
        Flag::value(&["--tune"], "HOW", "do it by hand").refused(),
    ],
};

fn parse(words: &[&str]) -> Result<Arguments, Error> {
    GRAMMAR.parse(&words.iter().map(OsString::from).collect::<Vec<_>>())
}

#[test]
fn every_spelling_of_a_value_reads_the_same() {
    for words in [
        &["--num_gpus", "2"][..],
        &["--num-gpus=2"],
        &["--num_g", "2"],
        &["--num_acc=2"],
        &["-n2"],
        &["-n=2"],
        &["-jn", "2"],
        &["-n", "1", "-n", "2"],
    ] {
        assert_eq!(parse(words).unwrap().text("--num_gpus"), Ok(Some("2")), "{words:?}");
    }
}

#[test]
fn a_whole_name_beats_a_prefix_and_our_flags_take_no_prefix() {
    let read = parse(&["--launcher", "-1", "--launcher_args", "--mca a b", "--j", "x"]).unwrap();
    assert_eq!(read.text("--launcher"), Ok(Some("-1")));
    assert_eq!(read.text("--launcher_args"), Ok(Some("--mca a b")));
    assert!(read.is_set("--join") && !read.request().unwrap().json);
}

#[test]
fn only_a_separator_beside_the_script_is_dropped() {
    let args = |words| parse(words).unwrap().request().unwrap().args;
    assert_eq!(args(&["x.py", "--", "a", "--"]), ["a", "--"]);
    assert_eq!(args(&["--", "-x.py", "--", "a"]), ["--", "a"]);
}

#[test]
fn mistakes_are_named() {
    for (words, expected) in [
        (&["--num", "2"][..], "--num could be any of --num_gpus, --num_nodes"),
        (&["--num_gups", "2"], "hint: did you mean --num_gpus?"),
        (&["--launcher", "--join"], "--launcher needs a value"),
        (&["--join=1"], "--join takes no value"),
        (&["-jx"], "-jx is not a flag"),
        (&["--tune", "x"], "`tool` does not support --tune\nhint: do it by hand"),
    ] {
        let error = parse(words).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn what_follows_the_script_keeps_its_bytes(rest: Vec<Vec<u8>>) {
        let rest: Vec<_> = rest.into_iter().map(OsString::from_vec).collect();
        let words = [&["--".into(), "x.py".into()], rest.as_slice()].concat();
        prop_assert_eq!(GRAMMAR.parse(&words).unwrap().request().unwrap().args, rest);
    }

    #[test]
    fn any_words_are_read_or_refused_with_a_hint(
        words in prop::collection::vec("-{0,2}(num_g|launcher|tune|[njé= 1.-]){0,3}", 0..5),
    ) {
        if let Err(error) = parse(&words.iter().map(String::as_str).collect::<Vec<_>>()) {
            prop_assert!(error.exit_code() == 2 && error.hint.is_some());
        }
    }
}
