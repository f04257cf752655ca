//! Real training programs.

use std::process::Command;

use launch_fixtures::testbed::{Backend, Cluster, Python};
use launch_fixtures::{on_each_backend, program, run, write};

use crate::{LAUNCH, all_reduced, launch, slurm};

fn activate<'a>(command: &'a mut Command, cluster: &Cluster, on: Backend) -> &'a mut Command {
    command.env("PATH", cluster.path_with([Python::Torch.bin()].into_iter().chain(on.bin())))
}

on_each_backend!(torch_all_reduces_across_hosts:
    ssh Ssh, pdsh Pdsh, openmpi OpenMpi5, mpich Mpich, impi IntelMpi, mvapich Mvapich, slurm Slurm);
fn torch_all_reduces_across_hosts(backend: Backend) {
    let cluster = Cluster::up_for(backend, 2);
    let mut command = launch(&cluster, backend, "node1:1,node0:1");
    // As under torchrun. If rank 0 saw it, it would wait for a store that nobody serves.
    activate(&mut command, &cluster, backend).env("TORCHELASTIC_USE_AGENT_STORE", "True");
    let outcome = run(command.arg(program("clients/torch_allreduce.py"))).success();
    assert_eq!(outcome.sorted_lines(), all_reduced(2));
}

#[test]
#[ignore = "needs root and the test cluster"]
fn torch_all_reduces_from_a_login_node_and_on_a_whole_allocation() {
    let cluster = Cluster::up(2).with_slurm();
    let script = program("clients/torch_allreduce.py");
    let (path, script) = (cluster.path_with([Python::Torch.bin()]), script.to_str().unwrap());
    let path = format!("PATH={}", path.display());
    let launch = ["env", &path, LAUNCH, "--launcher", "slurm"];
    let expected = ["[node0:0] OK rank=0 size=2 sum=3", "[node1:1] OK rank=1 size=2 sum=3"];
    let outcome = run(cluster.on("login").args(launch).args(["--num-nodes", "2", script]));
    assert_eq!(outcome.success().sorted_lines(), expected);
    for allocate in [slurm::salloc, slurm::sbatch] {
        assert_eq!(allocate(&cluster, "-N2", &[&launch[..], &[script]].concat()), expected);
    }
}

on_each_backend!(lightning_sees_its_ranks: ssh Ssh, slurm Slurm);
fn lightning_sees_its_ranks(backend: Backend) {
    let cluster = Cluster::up_for(backend, 2);
    write(cluster.shared().join("hostfile"), "node1 slots=2\nnode0 slots=2\n");
    std::fs::copy(program("clients/lightning_ranks.py"), cluster.shared().join("train.py"))
        .unwrap();
    let guide = include_str!("../../../docs/guides/trainers.md");
    let mut section = guide.split_once("\n## Lightning\n").unwrap().1.lines();
    let arguments = section.find_map(|line| line.strip_prefix("launch ")).unwrap();
    let mut command = cluster.login(backend);
    command.arg(LAUNCH).env("LAUNCH_LAUNCHER", backend.launcher());
    activate(&mut command, &cluster, backend).args(arguments.split(' '));
    let expected = [
        "[node0:2] OK rank=2 local=0 node=1 size=4 host=node0 sum=10",
        "[node0:3] OK rank=3 local=1 node=1 size=4 host=node0 sum=10",
        "[node1:0] OK rank=0 local=0 node=0 size=4 host=node1 sum=10",
        "[node1:1] OK rank=1 local=1 node=0 size=4 host=node1 sum=10",
    ];
    assert_eq!(run(&mut command).success().sorted_lines(), expected);
}
