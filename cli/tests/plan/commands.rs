//! The first word, help, completions and the list of backends.

use launch_fixtures::{AWKWARD, run};
use serde_json::{Value, json};

use crate::{LAUNCH, Workdir};

#[test]
fn the_long_help_has_every_option_and_describes_each_command() {
    let help = Workdir::new().with("COLUMNS=100").launch("--help").success().stdout;
    insta::assert_snapshot!(help);
}

#[test]
fn the_short_help_has_the_common_options_and_fits_two_screens() {
    let help = Workdir::new().with("COLUMNS=100").launch("-h").success().stdout;
    assert!(help.lines().count() <= 64, "{help}");
    insta::assert_snapshot!(help);
}

#[test]
fn the_short_help_of_a_command_keeps_its_own_options() {
    let workdir = Workdir::new();
    let help = workdir.launch("deploy -h").success().stdout;
    assert!(help.contains("--health-timeout") && help.contains("`launch deploy --help`"), "{help}");
    assert!(!help.contains("--ssh-port"), "{help}");
    assert!(workdir.launch("deploy --help -h").success().stdout.contains("--ssh-port"));
    assert_eq!(workdir.launch("logs -h").success(), workdir.launch("logs --help"));
}

#[test]
fn the_version_is_that_of_the_package() {
    let expected = format!("launch {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(Workdir::new().launch("--version -h").success().stdout, expected);
}

#[test]
fn parsing_stops_at_the_program() {
    let workdir = Workdir::new();
    let mut command = workdir.command("--dry_run --json --nproc_per_node=1 prog --json -v -- run");
    let plan: Value = serde_json::from_str(&run(command.args(AWKWARD)).success().stdout).unwrap();
    let expected = [&["prog", "--json", "-v", "--", "run"], AWKWARD].concat();
    assert_eq!(plan["ranks"][0]["argv"], json!(expected));
}

#[test]
fn a_subcommand_is_only_the_first_word() {
    let workdir = Workdir::new();
    assert_eq!(workdir.plan("ps -e").ranks()[0]["argv"], json!(["ps", "-e"]));
    let outcome = workdir.launch("run --dry-run hosts").success();
    assert!(outcome.stdout.contains("\n    hosts\n"), "{outcome}");
}

#[test]
fn a_link_speaks_the_dialect_of_its_name() {
    let workdir = Workdir::new();
    for (link, dialect, flag) in [
        ("deepspeed", "deepspeed", "--num_gpus"),
        ("torchrun", "torchrun", "--rdzv"),
        ("msrun", "msrun", "--worker_num"),
        ("mlx.launch", "mlx", "--repeat-hosts"),
    ] {
        std::os::unix::fs::symlink(LAUNCH, workdir.path(link)).unwrap();
        let help = run(&mut workdir.command_of(workdir.path(link), "--help")).success();
        assert!(help.stdout.contains(flag), "{help}");
        assert_eq!(help, workdir.launch(&format!("{dialect} --help")));
    }
}

#[test]
fn bash_completes_options_and_commands() {
    let workdir = Workdir::new();
    workdir.write("completions", workdir.launch("completions bash").success().stdout);
    let complete = |word: &str| {
        let script = r#". ./completions; COMP_WORDS=(launch "$0") COMP_CWORD=1
            _launch launch "$0" launch; echo "${COMPREPLY[@]}""#;
        run(workdir.command_of("bash", "-c").args([script, word])).success().stdout
    };
    assert_eq!(complete("--nproc"), "--nproc-per-node\n");
    assert_eq!(complete("runn"), "runners\n");
    for shell in ["zsh", "fish"] {
        let script = workdir.launch(&format!("completions {shell}")).success().stdout;
        assert!(script.contains("nproc-per-node"), "{shell}");
    }
}

#[test]
fn the_man_page_has_every_option_and_command() {
    let workdir = Workdir::new();
    let page = workdir.launch("completions man").success().stdout.replace(r"\-", "-");
    let help = workdir.launch("--help").stdout;
    let options = help.split([' ', '\n', '.', ')']).filter(|word| word.starts_with("--"));
    for expected in options.chain([".TH launch 1", "launch hosts configure", "launch logs"]) {
        assert!(page.contains(expected), "{expected}");
    }
}

#[test]
fn runners_says_what_is_found_and_why_not() {
    let workdir = Workdir::new();
    workdir.write("bin/ssh", "#!/bin/sh\necho OpenSSH_9.9p1, LibreSSL >&2\n");
    workdir.write("bin/launch-runner-broken", "#!/bin/sh\nexit 3\n");
    let listing =
        |line| run(workdir.command(line).env("PATH", workdir.path("bin"))).success().stdout;
    let entries: Vec<Value> = serde_json::from_str(&listing("runners --json")).unwrap();
    let entry = |name: &str| entries.iter().find(|entry| entry["name"] == name).unwrap();
    assert_eq!(entry("ssh")["version"], "OpenSSH 9.9p1");
    assert_eq!(entry("ssh")["capabilities"]["ssh_port"], true);
    assert_eq!(entry("broken")["plugin"], true);
    assert_eq!(entry("broken")["available"], false);
    let text = listing("runners").replace(workdir.path("").to_str().unwrap(), "[WORKDIR]");
    insta::assert_snapshot!(text);
}

#[test]
fn bad_flags_are_refused_by_name() {
    let workdir = Workdir::new();
    let lines = [
        "",
        "--nproc-per-nod 2 x",
        "--nproc-per-node 0 x",
        "--nproc-per-node 2000000 x",
        "--num-nodes 3:2 x",
        "--grace soon x",
        "--hang-timeout soon x",
        "--progress 'step (' x",
        "--metrics :9100 x",
        "--metrics 70000 x",
        "--metrics '' x",
        "--env NOVALUE x",
        "--master-port 70000 x",
        "--prefix {node} x",
        "--hosts a -H file x",
        "--hosts=-oProxyCommand=x x",
        "--hosts node[0-99999999999] x",
        "--launcher rsh x",
        "--launcher local --hosts a,b x",
        "--hosts a,b --num-nodes 3 x",
        "--hosts a,b --include c x",
        "--hosts a --mpi x",
        "--dry-run --nproc-per-node 2 --stdin 2 x",
        "--node-rank 1 x",
        "--join a:1 x",
        "--join a:1 --num-nodes 2 --node-rank 2 x",
        "--join a:1 --num-nodes 2 --launcher ssh x",
        "--nproc-per-node 2 torchrun x.py",
        "--hosts a,b horovodrun x.py",
        "-H nowhere x",
    ];
    let refusal = |line| format!("$ launch {line}\n{}", workdir.launch(line).exits(2).stderr);
    let text =
        lines.map(refusal).join("\n").replace(workdir.path("").to_str().unwrap(), "[WORKDIR]");
    insta::assert_snapshot!(text);
}

#[test]
fn a_closed_stdout_ends_a_dry_run_quietly() {
    let script = format!("'{LAUNCH}' --dry-run --json --hosts 'n[0-99]:8' x | head -c 1");
    let outcome = run(Workdir::new().command_of("bash", "-o pipefail -c").arg(script)).success();
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("{", ""));
}

#[test]
fn an_empty_program_is_no_program() {
    Workdir::new().refuses("'' --lr 0.1", "no program was given");
}
