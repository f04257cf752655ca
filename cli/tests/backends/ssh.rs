//! ssh as users have set it up.

use std::fs;
use std::process::Command;

use launch_fixtures::testbed::{Backend, Cluster};
use launch_fixtures::{AWKWARD, Outcome, Running, on_each_backend, run};

use crate::{LAUNCH, MODES, launch};

/// Puts `text` first in `~/.ssh/config`.
pub fn configure(cluster: &Cluster, text: &str) {
    let path = cluster.home().join(".ssh/config");
    fs::write(&path, format!("{text}\n{}", fs::read_to_string(&path).unwrap())).unwrap();
}

/// Runs the `launch` of `command` on a terminal at which nobody types. All it says is on stdout.
pub fn on_a_terminal(cluster: &Cluster, backend: Backend, command: &Command) -> Outcome {
    let words = command.get_args().skip_while(|word| *word != LAUNCH);
    let line = shell_words::join(words.map(|word| word.to_string_lossy()));
    Running::start(cluster.login(backend).env("NO_COLOR", "1").args([
        "script",
        "-qec",
        &line,
        "/dev/null",
    ]))
    .finish()
}

on_each_backend!(aliases_are_reached_through_a_jump_host: ssh Ssh, pdsh Pdsh);
fn aliases_are_reached_through_a_jump_host(backend: Backend) {
    let cluster = Cluster::up(3);
    let aliases = "Host far\n  HostName node1\nHost near\n  HostName node2";
    configure(&cluster, &format!("{aliases}\nHost far near\n  ProxyJump node0"));
    let script = "echo $RANK $(hostname) from ${SSH_CONNECTION%% *} master $MASTER_ADDR";
    let outcome = run(launch(&cluster, backend, "far:1,near:1").args(["sh", "-c", script]));
    let (gate, master) = (cluster.address("node0"), cluster.address("node1"));
    let expected = ["0 node1", "1 node2"].map(|rank| format!("{rank} from {gate} master {master}"));
    assert_eq!(outcome.success().sorted_lines(), expected);
    cluster.assert_idle();
}

#[test]
#[ignore = "needs root and the test cluster"]
fn an_unknown_host_key_is_an_error_and_not_a_question() {
    let cluster = Cluster::up(2);
    let unknown = "Host node1\n  UserKnownHostsFile ~/.ssh/other_hosts";
    configure(&cluster, &format!("{unknown}\nHost behind\n  HostName node0\n  ProxyJump node1"));
    for (backend, host) in
        [(Backend::Ssh, "node1"), (Backend::Pdsh, "node1"), (Backend::Ssh, "behind")]
    {
        let mut command = launch(&cluster, backend, &format!("node0:1,{host}:1"));
        let said = on_a_terminal(&cluster, backend, command.arg("true")).exits(125).stdout;
        let expected = [host, "Host key verification failed", "hint: "];
        assert!(expected.iter().all(|text| said.contains(text)), "{said}");
        assert!(!said.contains("yes/no"), "{said}");
    }
    assert!(!cluster.home().join(".ssh/other_hosts").exists());
}

on_each_backend!(any_login_shell_will_do_however_noisy: ssh Ssh, pdsh Pdsh);
fn any_login_shell_will_do_however_noisy(backend: Backend) {
    let cluster = Cluster::up(2);
    for file in [".bashrc", ".tcshrc", ".zshenv"] {
        let noise = "echo Welcome; sh -c 'echo quota exceeded >&2'; printf 'no newline'\n";
        fs::write(cluster.home().join(file), noise).unwrap();
    }
    let passwd = cluster.state().join("etc/passwd");
    let accounts = fs::read_to_string(&passwd).unwrap();
    let words = [AWKWARD, &["!!", "a\\'b"]].concat();
    let script = r#"printf '%s\0' "$@" >"seen.$RANK"; echo ran"#;
    for shell in ["/bin/bash", "/bin/tcsh", "/bin/zsh"] {
        fs::write(&passwd, accounts.replacen("/bin/bash", shell, 1)).unwrap();
        let plain = run(cluster.on("login").args(["ssh", "node0", "echo $SHELL"])).success();
        assert_eq!(plain.stdout, format!("Welcome\nno newline{shell}\n"));
        for mode in MODES {
            let mut command = launch(&cluster, backend, "node0:1,node1:2");
            let outcome = run(command.args(mode).args(["sh", "-c", script, "sh"]).args(&words));
            let outcome = outcome.success();
            assert!(outcome.stdout == "ran\n".repeat(3) || !mode.is_empty(), "{shell}: {outcome}");
            for seen in (0..3).map(|rank| cluster.shared().join(format!("seen.{rank}"))) {
                assert_eq!(fs::read_to_string(&seen).unwrap(), words.join("\0") + "\0", "{shell}");
                fs::remove_file(seen).unwrap();
            }
        }
    }
}

on_each_backend!(kept_connections_serve_the_next_run: ssh Ssh, pdsh Pdsh);
fn kept_connections_serve_the_next_run(backend: Backend) {
    let cluster = Cluster::up(2);
    let connections = |flags: &[&str]| {
        let mut command = launch(&cluster, backend, "node0:1,node1:1");
        let outcome = run(command.args(flags).args(["sh", "-c", "echo ${SSH_CONNECTION:?}"]));
        outcome.success().sorted_lines().join("\n")
    };
    let first = connections(&["--keep-connections", "15s"]);
    assert_eq!(connections(&["--keep-connections", "15s"]), first);
    assert_ne!(connections(&[]), first);
    // They close by themselves.
    cluster.assert_idle();
}
