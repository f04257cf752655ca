//! `launch.toml`, `LAUNCH_*` variables and env files.

use launch_fixtures::run;

use crate::{LAUNCH, Workdir};

const FILE: &str = r#"
hostfile = "hosts"
nproc_per_node = 1
master-port = 1000

[env]
A = "file"
B = "file"

[profile.big]
nproc-per-node = 2
env = { B = "big" }
"#;

fn workdir() -> Workdir {
    let workdir = Workdir::new();
    workdir.write("launch.toml", FILE);
    workdir.write("hosts", "a\n");
    workdir
}

#[test]
fn flags_win_over_variables_over_the_profile_over_the_file() {
    for (variables, flags, hosts) in [
        ("", "", "a"),
        ("", "--profile big", "a a"),
        ("LAUNCH_PROFILE=big", "", "a a"),
        ("LAUNCH_NPROC_PER_NODE=3", "--profile big", "a a a"),
        ("LAUNCH_NPROC_PER_NODE=3", "--nproc-per-node 4", "a a a a"),
        ("LAUNCH_HOSTS=b", "", "b"),
        ("LAUNCH_HOSTS=b", "--hosts c", "c"),
        ("", "--config /dev/null", "localhost"),
    ] {
        let plan = workdir().with(variables).plan(&format!("{flags} x"));
        assert_eq!(plan.hosts(), hosts, "{variables} {flags}");
    }
}

#[test]
fn variables_add_up_over_the_layers() {
    let plan = workdir().plan("--profile big --nproc-per-node 1 --env C=flag x");
    assert_eq!(
        ["A", "B", "C", "MASTER_PORT"].map(|name| plan.values(name)),
        ["file", "big", "flag", "1000"]
    );
}

#[test]
fn an_env_file_wins_over_the_variables_of_lower_layers_only() {
    let workdir = Workdir::new();
    workdir.write("launch.toml", "env-file = 'low'\n[env]\nA = 'table'\nB = 'table'\nC = 'table'");
    workdir.write("low", "A=low\nZ=low");
    workdir.write("typed", "export B=typed C=typed SEEN=$A");
    let values = |workdir: &Workdir, flags: &str| {
        workdir.launch(&format!("{flags} printenv A B C Z SEEN")).success().stdout
    };
    let expected = "table\ntyped\nflag\nlow\ntable\n";
    assert_eq!(values(&workdir, "--env C=flag --env-file typed"), expected);
    assert_eq!(values(&workdir.with("LAUNCH_ENV_FILE=typed"), "--env C=flag"), expected);
}

#[test]
fn likely_slips_are_warned_of_with_their_lines() {
    let workdir = Workdir::new();
    workdir.write("launch.toml", "[env]\nA = 1\nnproc_per_node = 4\n");
    workdir.write("vars", "\nB=1 C=2\n");
    workdir.write(".deepspeed_env", "B=~/cache\n");
    workdir.write("hf", "a:2 binding=user:0,1\n10.0.0.2:2222\n");
    workdir.write("macs", r#"[{"ssh": "a", "ip": ["192.0.2.1"]}]"#);
    for (line, warning) in [
        ("--dry-run x", "warning: launch.toml:3: `nproc_per_node` is below [env]"),
        ("--dry-run --env-file vars x", "vars:2: the value of B is the whole rest of the line"),
        ("--dry-run -H hf x", "hf:1: MPICH's `binding=` is ignored"),
        (
            "--dry-run --framework mlx -H macs x",
            "macs:1: unknown key `ip` is ignored; did you mean `ips`?",
        ),
        ("mlx --hostfile macs --dry-run x", "did you mean `ips`?"),
        ("deepspeed -H hf --launcher ssh --dry-run x.py", "--ssh-port 2222"),
        ("deepspeed --dry-run x.py", ".deepspeed_env:1: the value of B"),
        ("hosts -H hf", "--ssh-port 2222"),
        ("hosts --hosts 10.0.0.2:2222", "--ssh-port 2222"),
        ("hosts --discover 'cmd:cat hf'", "--ssh-port 2222"),
    ] {
        workdir.launch(line).success().says(warning);
    }
    assert_eq!(workdir.launch("-q --dry-run -H hf --env-file vars x").success().stderr, "");
}

#[test]
fn a_huge_file_is_read_or_refused_by_its_limit_in_bounded_memory() {
    let workdir = Workdir::new();
    let capped = |text: String| {
        workdir.write("launch.toml", text);
        let script = format!("ulimit -v 2097152; exec '{LAUNCH}' --dry-run x");
        run(workdir.command_of("sh", "-c").arg(script))
    };
    let table = |keys| String::from_iter((0..keys).map(|key| format!("K{key}=1\n")));
    let limit = "launch.toml: more than the limit of 262144 keys";
    capped(format!("[env]\n{}", table(1_600_000))).exits(2).says(limit);
    let plan = capped(format!("[env]\n{}", table(20_000))).success().stdout;
    assert!(plan.contains("\n  K19999=1\n"));

    let refusal = capped(format!("grace = '{}'", "x".repeat(1 << 20))).exits(2);
    assert!(refusal.says("expected a duration").stderr.len() < 2000);
}

#[test]
fn other_commands_take_the_settings_that_they_share() {
    let outcome = workdir().launch("hosts --json --profile big").success();
    assert!(outcome.stdout.contains("\"a\""), "{outcome}");
}

#[test]
fn files_from_windows_read_like_clean_ones() {
    let from_notepad = |text: &str| -> Vec<u8> {
        let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    };
    let workdir = workdir();
    workdir.write("launch.toml", from_notepad(FILE));
    workdir.write("vars", from_notepad("# why\nC=é\nD=\"1\n2\"\n"));
    let plan = workdir.plan("--env-file vars x");
    assert_eq!(["A", "C", "D"].map(|name| plan.values(name)), ["file", "é", "1\n2"]);
}

#[test]
fn mistakes_are_refused_with_their_file_and_line() {
    let workdir = Workdir::new();
    workdir.write("typo.toml", "launcher = 'ssh'\nnproc_per_nod = 2\n");
    workdir.refuses(
        "--config typo.toml x",
        "typo.toml:2: unknown key `nproc_per_nod`\nhint: did you mean `nproc-per-node`?",
    );
    workdir.write("deep.toml", format!("env = {}{}", "[".repeat(100_000), "]".repeat(100_000)));
    workdir.refuses("--config deep.toml x", "deep.toml:1: ");
    workdir.write("vars", "A=1\nB\n");
    workdir.refuses("--env-file vars x", "vars:2: expected NAME=VALUE");
    workdir.refuses("--env-file absent x", "absent");
    workdir.refuses("--config absent.toml x", "absent.toml");
    workdir.refuses("--profile big x", "there is no launch.toml here for profile big");
    workdir.with("LAUNCH_GRACE=soon").refuses("x", "LAUNCH_GRACE: invalid value 'soon'");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_strangers_file_in_a_public_folder_is_not_taken_unasked() {
    let workdir = workdir();
    std::os::unix::fs::chown(workdir.path("launch.toml"), Some(12345), None).unwrap();
    assert_eq!(workdir.plan("x").hosts(), "a");
    let public = std::os::unix::fs::PermissionsExt::from_mode(0o1777);
    std::fs::set_permissions(workdir.path(""), public).unwrap();
    workdir.refuses("--dry-run x", "launch.toml: it belongs to another user");
    assert_eq!(workdir.plan("--config launch.toml x").hosts(), "a");
}

#[test]
fn the_manuals_example_is_a_valid_file() {
    let manual = include_str!("../../../docs/reference/settings.md");
    let workdir = Workdir::new();
    workdir
        .write("launch.toml", manual.split("```toml").nth(1).unwrap().split("```").next().unwrap());
    workdir.write("site.env", "");
    assert_eq!(workdir.plan("x").values("NCCL_DEBUG"), "WARN WARN");
    assert_eq!(workdir.plan("--profile cluster x").ranks().len(), 32);
}
