//! How a file is read, and refused.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[test]
fn commands_are_split_by_posix_quoting_and_expanded_once() {
    let variables = json!({"A": "x 'y", "AB": "no", "EMPTY": "", "NESTED": "$A"});
    let cases: [(&str, &[&str]); 8] = [
        ("$A '$A' -${A}-", &["x 'y", "x 'y", "-x 'y-"]),
        ("\"$A\"B", &["x 'yB"]),
        ("a#b # c", &["a#b", "#", "c"]),
        ("$EMPTY \"$EMPTY\" ''", &["", ""]),
        ("$NESTED $HOME ${A:-b} $ 5$", &["$A", "$HOME", "${A:-b}", "$", "5$"]),
        (r#"a\ b "\"\n" '\n'"#, &["a b", r#""\n"#, r"\n"]),
        ("a \\\n b \\ c", &["a", "b", "c"]),
        ("a;b | $(c) `d` *", &["a;b", "|", "$(c)", "`d`", "*"]),
    ];
    for (command, words) in cases {
        let text = single(variables.clone(), &format!("serve {command}"));
        assert_eq!(argv(&plans(&text)[0].processes[0])[1..], *words, "{command}");
    }
    let warnings = request(&single(variables, "serve $HOME ${A:-b} $A")).unwrap().warnings;
    assert_eq!(warnings.len(), 3, "{warnings:?}");
    for (warning, name) in warnings.iter().zip(["2: `$A` in `NESTED`", "`$HOME`", "`${A:-b}`"]) {
        assert!(warning.contains(name), "{warning}");
    }
}

#[test]
fn values_become_text_as_in_python_and_a_change_is_pointed_out() {
    let cases = [
        ("true", "True", false),
        ("'true'", "true", false),
        ("off", "False", true),
        ("1_000", "1000", true),
        ("010", "8", true),
        ("!!str 010", "010", false),
        ("0.90", "0.9", true),
        ("1.0", "1.0", false),
        ("1e3", "1e3", false),
        ("10.0.0.1", "10.0.0.1", false),
        ("", "", false),
    ];
    for (typed, value, warned) in cases {
        let text = format!("num_nodes: 1\nenv_common:\n  V: {typed}\ndeployment: [server_cmd: x]");
        assert_eq!(env(&plans(&text)[0].processes[0])["V"], value, "{typed}");
        assert_eq!(!request(&text).unwrap().warnings.is_empty(), warned, "{typed}");
    }
}

#[test]
fn each_fault_is_reported_with_its_line() {
    #[rustfmt::skip]
    let cases = [
        (ORIGINAL, "num_nodes: 4", "num_nodes: 5", "16: `deployment` has 4 entries, but `num_nodes` is 5"),
        (ORIGINAL, "num_nodes: 4", "num_nodes: four", "4: `num_nodes` must be a whole number"),
        (ORIGINAL, "num_nodes: 4", "num_nodes: 99999999999", "4: `num_nodes` must be a whole number from 1 to 65536"),
        (ORIGINAL, "[2, 3]", "[1, 3]", "13: `disaggregated_prefill.decoder_host_index[0]` is node 1, which is a prefiller"),
        (ORIGINAL, "[2, 3]", "[2, 4]", "13: `disaggregated_prefill.decoder_host_index[1]` must be a node index from 0 to 3"),
        (ORIGINAL, "[0, 1]", "[-1]", "12: `disaggregated_prefill.prefiller_host_index[0]` must be a node index"),
        (ORIGINAL, "[2, 3]", "[3, 2]", "13: `disaggregated_prefill.decoder_host_index[1]` is node 2, but decoding starts"),
        (ORIGINAL, "[2, 3]", "[]", "13: `disaggregated_prefill.decoder_host_index` is empty"),
        (ORIGINAL, "[2, 3]", "2", "13: `disaggregated_prefill.decoder_host_index` must be a list, but is `2`"),
        (ORIGINAL, "enabled: true", "enabled: maybe", "11: `disaggregated_prefill.enabled` must be true or false"),
        (ORIGINAL, "ranktable_path", "#", "14: `disaggregated_prefill.ranktable_gen_path` needs `ranktable_path`"),
        (ORIGINAL, "8100", "[1]", "7: `env_common.SERVER_PORT` must be text"),
        (ORIGINAL, "8100", "70000", "7: `env_common.SERVER_PORT` must be a port"),
        (ORIGINAL, "8103", "http", "25: `deployment[3].server_cmd` has `http` after `--port`"),
        (ORIGINAL, "second", "it's", "23: `deployment[1].server_cmd` has a ' that is never closed"),
        (ORIGINAL, "batch_size: 4", "batch_size: many", "33: `benchmarks.perf.batch_size` must be a number"),
        (ORIGINAL, "  RETRY", "\tRETRY", "9: not valid YAML"),
        (ORIGINAL, "benchmarks:", "---\nbenchmarks:", "27: a second YAML document"),
        (INTERNAL, "model", "#", "3: the file has no `model`"),
        (INTERNAL, "- envs", "- env", "13: `deployment[0]` has no `envs`"),
        (INTERNAL, "[1, 2]", "[2]", "11: `disaggregated_prefill.decoder_host_index` has only headless nodes"),
        (INTERNAL, "*env_common", "*other", "14: not valid YAML"),
        (INTERNAL, "*env_common", "text", "14: `<<` can merge only mappings"),
        (INTERNAL, "benchmarks:", "cluster_hosts: [10.0.0.1]", "26: `cluster_hosts` has 1 entry"),
        (INTERNAL, "benchmarks:", "cluster_hosts: [a, b, c]", "26: `cluster_hosts[0]` must be an IP address"),
        (EXTERNAL, "type: disaggregated_prefill", "type: x", "6: `routing.type` must be `disaggregated_prefill`"),
        (EXTERNAL, "num_nodes: 2", "num_nodes: 3", "7: `routing.groups` leaves out node 2"),
        (EXTERNAL, "node_index: 1", "node_index: 0", "15: `config[1].node_index` must be 1"),
        (EXTERNAL, "tp_size: 2", "tp_size: 4", "15: `config[1]` needs 8 NPUs"),
        (EXTERNAL, "dp_size: 4", "dp_size: 3", "15: `config[1]` has DP ranks up to 3"),
        (EXTERNAL, "7300", "65535", "15: `config[1]` needs ports past 65535"),
        (EXTERNAL, "NODE_1_IP", "NODE_2_IP", "22: `config[1].dp_address` has `${NODE_2_IP}`"),
        (EXTERNAL, "${DP_RANK}", "${RANK}", "37: `templates[1].server_cmd_template[5]` has `${RANK}`, which is not a"),
        (EXTERNAL, "${DP_RANK}", "$DP_RANK", "37: `templates[1].server_cmd_template[5]` has `$DP_RANK`, which is not set"),
        (EXTERNAL, "${PORT}", "80", "31: `templates[1].server_cmd_template` gives port 80 to several"),
    ];
    for (text, from, to, expected) in cases {
        let error = request(&edited(text, from, to)).unwrap_err();
        assert!(error.message.starts_with(&format!("f.yaml:{expected}")), "{to}: {error}");
        assert_eq!(error.exit_code(), 2);
    }
}

#[test]
fn what_comes_with_pasting_is_named() {
    let fault = |text: String| {
        let error = request(&text).unwrap_err();
        format!("{} {}", error.message.split(' ').next().unwrap(), error.hint.unwrap())
    };
    assert!(fault(format!("```yaml\n{INTERNAL}```\n")).starts_with("f.yaml:1: remove the ```"));
    let glued = edited(INTERNAL, "num_nodes: ", "num_nodes:\u{a0}");
    assert!(fault(glued).starts_with("f.yaml:3: this line has a no-break"));
    let warnings = |command| request(&single(json!({}), command)).unwrap().warnings;
    assert!(warnings("x --port\u{a0}1")[0].contains("does not end an argument"));
    assert_eq!(warnings("x '\u{a0}'"), [""; 0]);
}

#[test]
fn unknown_and_repeated_keys_are_warnings() {
    let text = edited(ORIGINAL, "npu_per_node: 2", "npu_per_nod: 2\nMODEL: a\nMODEL: b");
    assert_eq!(
        request(&text).unwrap().warnings,
        [
            "f.yaml:5: unknown key `npu_per_nod` is ignored; did you mean `npu_per_node`?",
            "f.yaml:7: duplicate key `MODEL`; this value is used",
        ]
    );
    let unmerged = INTERNAL.replace("&env_common", "").replace("<<: *env_common", "SERVER_PORT: 1");
    assert!(
        request(&unmerged).unwrap().warnings[0].starts_with("f.yaml:5: `env_common` is ignored")
    );
}

#[test]
fn input_past_a_limit_is_refused_by_name() {
    let refusal = |text: String| request(&text).unwrap_err().message;
    let levels = |first: &str, next: fn(usize) -> String| {
        (1..100).map(next).fold(first.to_owned(), |all, line| all + &line)
    };
    let lists = |n: usize| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1);
    assert!(refusal(levels("a0: &a0 x\n", lists)).contains("limit of 1048576 values"));
    let merges = |n: usize| format!("a{n}: &a{n} {{<<: [*a{0}, *a{0}]}}\n", n - 1);
    assert!(refusal(levels("a0: &a0 {k: v}\n", merges)).contains("limit of 1048576 values"));
    let long = format!("a0: &a0 {}\n", "x".repeat(10_000));
    assert!(refusal(levels(&long, lists)).contains("limit of 64 MiB"));

    let nested = |depth: usize| {
        format!("{}k: {}{}", single(json!({}), "x"), "[".repeat(depth), "]".repeat(depth))
    };
    assert!(request(&nested(63)).is_ok());
    let by_alias = levels("a0: &a0 x\n", |n| format!("a{n}: &a{n} [*a{}]\n", n - 1));
    for text in [nested(64), nested(100_000), "- ".repeat(100_000), by_alias] {
        assert!(refusal(text).contains("nesting is deeper than the limit of 64"));
    }

    let doubling = levels("  V0: x\n", |n| format!("  V{n}: $V{0}$V{0}\n", n - 1));
    let text = edited(EXTERNAL, "templates:", &(doubling + "templates:"));
    assert!(refusal(text).contains("grow past the limit"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn quoted_words_and_values_arrive_whole(
        words in prop::collection::vec("[a-c '\"\\\\#\n\té{}]{0,8}", 0..5),
        value in "[a-c '\"\\\\#$\n]{1,8}",
    ) {
        let command = format!("x $V {}", shell_words::join(&words));
        let plans = plans(&single(json!({"V": value}), &command));
        let argv = argv(&plans[0].processes[0]);
        prop_assert_eq!(argv[1], &value);
        prop_assert_eq!(&argv[2..], &words);
    }

    #[test]
    fn a_damaged_file_is_planned_or_refused_with_a_line(
        text in prop::sample::select(&[ORIGINAL, INTERNAL, EXTERNAL][..]),
        place: prop::sample::Index,
        cut in 0..12_usize,
        insert in "[0-9 \n:&*$'\"\\[\\]{}é<-]{0,3}",
    ) {
        let start = place.index(text.len());
        let text = format!("{}{insert}{}", &text[..start], &text[text.len().min(start + cut)..]);
        match request(&text) {
            Ok(request) => drop(plans_with(&request, |_| {})),
            Err(error) => {
                let line = error.message.split(':').nth(1).unwrap().parse::<usize>().unwrap();
                prop_assert!((1..=text.lines().count() + 1).contains(&line), "{}", error);
            }
        }
    }
}
