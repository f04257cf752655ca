//! `--launcher exec` through real commands of both kinds.

use std::fs;
use std::process::Command;

use launch_fixtures::testbed::Cluster;
use launch_fixtures::{AWKWARD, Outcome, at_home, program, run, write};

use crate::{LAUNCH, MODES, write_script};

/// Prints the rank's host, and a checksum of its arguments and of a variable.
const REPORT: &str = r#"echo "$RANK $(hostname) $(printf '%s\0' "$V" "$@" | md5sum)""#;

/// Words that are special to one shell or another, or to `exec` itself.
fn awkward() -> Vec<&'static str> {
    [AWKWARD, &["!!", "a\\'b", "\\n", "{host}", "{command}", "; exit 3", "--", "-i"]].concat()
}

/// The arguments of `launch` for a job whose ranks run [`REPORT`].
fn reporting() -> Vec<String> {
    let variable = format!("--env=V={}", awkward().concat());
    let words = [&variable, "sh", "-c", REPORT, "sh"].into_iter().chain(awkward());
    words.map(str::to_owned).collect()
}

/// What that job prints, if its ranks run on `hosts` in this order.
fn report(hosts: &[&str]) -> Vec<String> {
    let mut here = Command::new("sh");
    here.args(["-c", REPORT, "sh"]).args(awkward()).env("V", awkward().concat()).env("RANK", "0");
    let line = run(&mut here).success().stdout;
    let sum = line.trim_end().splitn(3, ' ').last().unwrap();
    hosts.iter().enumerate().map(|(rank, host)| format!("{rank} {host} {sum}")).collect()
}

fn launch(cluster: &Cluster, through: &str, hosts: &str) -> Command {
    let mut command = cluster.on("login");
    command.args([LAUNCH, "--prefix=", "--launcher", "exec", "--launcher-args", through]);
    command.args(["--hosts", hosts]);
    command
}

fn on_login(cluster: &Cluster, line: &str) -> Outcome {
    run(cluster.on("login").args(["sh", "-c", line])).success()
}

/// Runs jobs in the containers `a` and `b`, which have busybox, and neither `launch` nor the caller's
/// folder. `through` finds them only with the variable `needed`.
fn check_containers(cluster: &Cluster, through: &str, needed: (&str, &str)) {
    let launch = |hosts| {
        let mut command = launch(cluster, through, hosts);
        command.env(needed.0, needed.1).args(["--no-forward", needed.0]);
        command
    };
    for mode in [&[][..], &["--direct", "--cwd", "/"]] {
        let outcome = run(launch("b:1,a:2").args(mode).args(reporting())).success();
        assert_eq!(outcome.sorted_lines(), report(&["b", "a", "a"]), "{mode:?}");
    }
    let script = format!(r#"echo "$PATH ${{{}-withheld}}"; exit 7"#, needed.0);
    let outcome = run(launch("a").args(["sh", "-c", &script])).exits(7);
    assert!(outcome.stdout.ends_with("/usr/bin:/bin withheld\n"), "{outcome}");
    assert!(!outcome.stdout.contains("sbin"), "{outcome}");
    run(launch("a,absent").arg("true")).exits(125).says("absent").says("hint: check th");
}

#[test]
fn a_plugin_of_the_same_name_wins() {
    let home = tempfile::tempdir().unwrap();
    let plugin = fs::read(program("plugins/launch-runner-here")).unwrap();
    write(home.path().join("bin/launch-runner-exec"), plugin);
    let path = format!("{}/bin:{}", home.path().display(), std::env::var("PATH").unwrap());
    let mut command = at_home(LAUNCH, home.path());
    command.args(["--launcher", "exec", "true"]);
    run(&mut command).exits(2).says("the exec launcher needs a command");
    run(command.env("PATH", path)).success();
}

#[test]
#[ignore = "needs root and the test cluster"]
fn through_ssh_with_any_login_shell() {
    let cluster = Cluster::up(2);
    let passwd = cluster.state().join("etc/passwd");
    let accounts = fs::read_to_string(&passwd).unwrap();
    for shell in ["/bin/bash", "/bin/tcsh", "/bin/zsh"] {
        fs::write(&passwd, accounts.replacen("/bin/bash", shell, 1)).unwrap();
        assert_eq!(on_login(&cluster, "ssh node0 'echo $SHELL'").stdout.trim_end(), shell);
        for mode in MODES {
            let mut command = launch(&cluster, "ssh {host}", "node1:1,node0:2");
            let outcome = run(command.args(mode).args(reporting())).success();
            assert_eq!(outcome.sorted_lines(), report(&["node1", "node0", "node0"]), "{shell}");
        }
        let mut command = launch(&cluster, "ssh {host} ssh node1", "node0");
        run(command.arg("true")).exits(125);
    }
    run(launch(&cluster, "ssh {host}", "node7").arg("true")).exits(125).says("check the spelling");
    run(launch(&cluster, "absent {host}", "node0").arg("true")).exits(125).says("absent");
    cluster.assert_idle();
}

#[test]
#[ignore = "needs root and the test cluster"]
fn through_qrsh_ranks_stay_under_grid_engine() {
    let cluster = Cluster::up(2).with_gridengine();
    let folder = cluster.shared();
    // Grid Engine itself knows no GPUs. A site sets each host's mask as this does.
    let starter = r#"export CUDA_VISIBLE_DEVICES=$(hostname | tr -cd 0-9); exec /bin/sh -c "$*""#;
    write_script(&folder.join("starter"), starter);
    on_login(&cluster, r#"qconf -mattr queue starter_method "$PWD/starter" all.q"#);
    let ancestry = r#"p=$$
        until d=$(ps -o comm= -p $p | grep -xE 'sshd|sge_shepherd'); do p=$(($(ps -o ppid= -p $p))); done
        case $SGE_JOB_SPOOL_DIR in */execd/$(hostname)/*) spool=own;; esac
        echo "$(hostname) $d mask=$CUDA_VISIBLE_DEVICES spool=$spool""#;
    write_script(&folder.join("ancestry"), ancestry);
    let launch = shell_words::join([LAUNCH, "--prefix=", "--launcher", "exec", "--launcher-args"]);
    let launch = format!("{launch} 'qrsh -inherit {{host}}'");
    let awkward = format!("--hosts node1:1,node0:1 {}", shell_words::join(reporting()));
    let runs = [
        // The hosts of these come from Grid Engine.
        ("ancestry", "--nproc-per-node 1 ./ancestry".to_owned()),
        ("ancestry-direct", "--direct --nproc-per-node 1 ./ancestry".to_owned()),
        ("awkward", awkward.clone()),
        ("awkward-direct", format!("--direct {awkward}")),
    ];
    let lines = runs.each_ref().map(|(name, options)| format!("{launch} {options} >{name}.out"));
    write_script(&folder.join("job"), &format!("set -e; exec 2>said\n{}", lines.join("\n")));
    let qsub = "qsub -sync y -cwd -o /dev/null -e /dev/null -pe spread 2 job";
    let outcome = run(cluster.on("login").args(qsub.split(' ')));
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap_or_default();
    assert_eq!((outcome.code, read("said")), (0, String::new()), "{outcome}");
    for (name, _) in runs {
        let output = read(&format!("{name}.out"));
        let mut lines: Vec<_> = output.lines().collect();
        lines.sort_unstable();
        let expected = match name.starts_with("awkward") {
            true => report(&["node1", "node0"]),
            false => [0, 1].map(|n| format!("node{n} sge_shepherd mask={n} spool=own")).to_vec(),
        };
        assert_eq!(lines, expected, "{name}");
    }
    cluster.assert_idle();
}

#[test]
#[ignore = "needs root and the test cluster"]
fn through_kubectl_into_running_pods() {
    let cluster = Cluster::up(2).with_kubernetes();
    let start = "for pod in a b; do
            kubectl run $pod --image localhost/job:1 --image-pull-policy Never -- sleep 600
        done
        kubectl wait --for condition=Ready --timeout 100s pod/a pod/b
        mv ~/.kube/config elsewhere";
    on_login(&cluster, start);
    let config = cluster.shared().join("elsewhere");
    check_containers(
        &cluster,
        "kubectl exec -i {host} --",
        ("KUBECONFIG", config.to_str().unwrap()),
    );
}

#[test]
#[ignore = "needs root and the test cluster"]
fn through_podman_into_running_containers() {
    let cluster = Cluster::up(1).with_podman();
    // Only with this file does podman find the containers.
    let storage = cluster.shared().join("storage.conf");
    write(
        &storage,
        "[storage]\ndriver = 'overlay'\nrunroot = '/run/own'\ngraphroot = '/run/own-images'\n",
    );
    let start = "set -e; podman save -q -o /tmp/job.tar localhost/job:1
        export CONTAINERS_STORAGE_CONF=$PWD/storage.conf
        podman load -q -i /tmp/job.tar
        for name in a b; do podman run -d --name $name --hostname $name localhost/job:1 sleep 600; done
        ssh node0 podman run -d --name job --hostname inside localhost/job:1 sleep 600";
    on_login(&cluster, start);
    let needed = ("CONTAINERS_STORAGE_CONF", storage.to_str().unwrap());
    check_containers(&cluster, "podman exec -i {host}", needed);

    let mut command = launch(&cluster, "ssh {host} podman exec -i job", "node0:1");
    assert_eq!(run(command.args(reporting())).success().sorted_lines(), report(&["inside"]));
}
