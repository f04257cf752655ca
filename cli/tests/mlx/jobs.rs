//! Real MLX jobs, and comparisons with the real `mlx.launch`.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;

use launch_fixtures::testbed::{Backend, Cluster, Python};
use launch_fixtures::{Running, program, run};
use serde_json::json;

use crate::{LAUNCH, all_reduces, mlx_launch, on_login, summed};

fn addresses(cluster: &Cluster) -> Vec<Ipv4Addr> {
    cluster.nodes().iter().map(|node| cluster.address(node)).collect()
}

#[test]
#[ignore = "needs root and the test cluster"]
fn three_hosts_all_reduce_over_ssh() {
    let cluster = Cluster::up(3);
    all_reduces(on_login(&cluster, LAUNCH, "mlx --hosts node0,node1,node2"), 3);
    all_reduces(on_login(&cluster, LAUNCH, "--framework mlx --hosts node0:2,node1,node2"), 4);
    cluster.assert_idle();
}

#[test]
#[ignore = "needs root and the test cluster"]
fn three_hosts_all_reduce_under_slurm() {
    let cluster = Cluster::up(3).with_slurm();
    all_reduces(on_login(&cluster, LAUNCH, "mlx --launcher slurm --hosts node2,node0,node1"), 3);
    for line in ["--framework mlx", "mlx --launcher slurm"] {
        let mut allocation = on_login(&cluster, "salloc", "-N3");
        allocation.arg(LAUNCH).args(line.split(' '));
        all_reduces(allocation, 3);
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn the_mpi_backend_all_reduces() {
    let cluster = Cluster::up(2);
    for (backend, hosts) in [
        (Backend::OpenMpi4, "--hosts=node0,node1"),
        (Backend::OpenMpi4, "--repeat-hosts=2"),
        (Backend::OpenMpi5, "--hosts=node0,node1"),
    ] {
        let mut command = cluster.login(backend);
        command.args([LAUNCH, "mlx", "--backend", "mpi", hosts, "--python"]);
        command.arg(Python::Mlx.path()).arg(program("clients/mlx_allreduce.py")).arg("mpi");
        summed(run(&mut command), 2);
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn ranks_are_told_what_the_real_mlx_launch_tells_them() {
    let cluster = Cluster::up(3);
    let ips = addresses(&cluster);
    let hosts = json!([
        {"ssh": "node1", "ips": [ips[1]], "rdma": [null, "rdma_en2", "rdma_en3"]},
        {"ssh": "node0", "ips": [ips[0]], "rdma": ["rdma_en4", null, "rdma_en5"]},
        {"ssh": "node2", "ips": [ips[2]], "rdma": ["rdma_en6", "rdma_en7", null]},
    ]);
    let object = json!({"backend": "jaccl", "envs": ["MLX_A=file", "MLX_B=a b"], "hosts": hosts});
    fs::write(cluster.shared().join("array.json"), hosts.to_string()).unwrap();
    fs::write(cluster.shared().join("object.json"), object.to_string()).unwrap();

    for line in [
        "--hostfile array.json --connections-per-ip 2 --verbose".into(),
        "--hostfile object.json --env MLX_A=flag --env MLX_C".into(),
        "--hostfile object.json --backend jaccl-ring -p 4000".into(),
        format!("--hosts {},{} -n 2 --backend nccl --nccl-port 5000", ips[2], ips[0]),
    ] {
        let ours = on_login(&cluster, LAUNCH, &format!("mlx {line}"));
        let [ours, theirs] = [ours, mlx_launch(&cluster, &line)]
            .map(|mut command| run(command.arg(program("mlx_settings.py"))).success());
        assert!(ours.sorted_lines().len() >= 3, "{ours}");
        assert_eq!(ours.sorted_lines(), theirs.sorted_lines(), "{line}");
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn the_loopback_entry_runs_here_without_ssh() {
    let cluster = Cluster::up(1);
    let hosts = json!([
        {"ssh": "127.0.0.1", "ips": [cluster.address("login")]},
        {"ssh": "node0", "ips": [cluster.address("node0")]},
    ]);
    fs::write(cluster.shared().join("hosts.json"), hosts.to_string()).unwrap();
    all_reduces(on_login(&cluster, LAUNCH, "mlx --hostfile hosts.json"), 2);
    let log = fs::read_to_string(cluster.state().join("log/sshd-login")).unwrap();
    assert!(!log.contains("Accepted"), "{log}");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn input_reaches_every_rank_and_a_failure_is_not_hidden() {
    let cluster = Cluster::up(2);
    let mut command = on_login(&cluster, LAUNCH, "mlx --hosts node0,node1 sh -c");
    let mut job = Running::start(command.arg(r#"echo "$MLX_RANK $(cat) $MLX_HOSTFILE""#));
    job.write("hello");
    job.close_stdin();
    let outcome = job.finish().success();
    assert_eq!(outcome.sorted_lines().len(), 2);
    for (rank, line) in outcome.sorted_lines().into_iter().enumerate() {
        let file = line.strip_prefix(&format!("{rank} hello ")).unwrap();
        assert!(file.starts_with('/') && !cluster.file_on(&format!("node{rank}"), file).exists());
    }

    let mut command = on_login(&cluster, LAUNCH, "mlx --hosts node0,node1 sh -c");
    run(command.arg("[ $MLX_RANK = 0 ] || exit 7; sleep 600")).exits(7).says("node1");
    // sshd listens on that port.
    let mut command = on_login(&cluster, LAUNCH, "mlx --hosts node1,node0 -p 2222 true");
    run(&mut command).exits(125).says("node1: port 2222 is in use");
    cluster.assert_idle();
}

#[test]
#[ignore = "needs root and the test cluster"]
fn paths_follow_each_accounts_home_or_the_host_and_path_are_named() {
    let cluster = Cluster::up(2);
    let others = cluster.file_on("node1", "/tmp/bo");
    fs::create_dir(&others).unwrap();
    symlink(cluster.home().join(".ssh"), others.join(".ssh")).unwrap();
    let accounts = OpenOptions::new().append(true).open(cluster.state().join("etc/passwd"));
    writeln!(accounts.unwrap(), "bo:x:0:0::/tmp/bo:/bin/bash").unwrap();
    for home in [cluster.home(), others] {
        fs::create_dir(home.join("work")).unwrap();
        symlink(Python::Mlx.bin().parent().unwrap(), home.join("venv")).unwrap();
        fs::write(home.join("work/a.py"), "import os, sys; print(sys.prefix, os.getcwd())")
            .unwrap();
    }
    let launch = |line: &str| {
        let mut command = on_login(&cluster, LAUNCH, "mlx --hosts node0,bo@node1");
        run(command.args(line.split(' ')))
    };

    let own = format!("{0}/venv {0}/work", cluster.home().display());
    for line in
        ["--python ~/venv/bin/python --cwd ~/work a.py", "--cwd ~/work ~/venv/bin/python a.py"]
    {
        assert_eq!(launch(line).success().sorted_lines(), ["/tmp/bo/venv /tmp/bo/work", &own]);
    }

    // What a shell makes of `~/a.py` on a host with a home of its own.
    fs::write(cluster.file_on("node0", "/tmp/a.py"), "print('started')").unwrap();
    assert_eq!(launch("/tmp/a.py").exits(127).says("node1").says("/tmp/a.py").stdout, "");
}
