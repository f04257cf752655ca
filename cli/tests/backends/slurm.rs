//! Slurm from a login node, under `salloc` and in `sbatch`.

use std::fs;

use launch_fixtures::testbed::{Backend, Cluster};
use launch_fixtures::{Running, run};

use crate::{LAUNCH, MODES, launch};

/// The sorted lines that `words` print inside an allocation made with `options`.
pub fn salloc(cluster: &Cluster, options: &str, words: &[&str]) -> Vec<String> {
    let outcome = run(cluster.on("login").arg("salloc").args(options.split(' ')).args(words));
    outcome.success().sorted_lines().into_iter().map(str::to_owned).collect()
}

/// [`salloc`], in a batch script.
pub fn sbatch(cluster: &Cluster, options: &str, words: &[&str]) -> Vec<String> {
    let mut command = cluster.on("login");
    command.args(["sbatch", "-o", "out", "-e", "err"]).args(options.split(' '));
    let line = format!("{}; echo $? >code.new; mv code.new code", shell_words::join(words));
    run(command.args(["--wrap", &line])).success();
    // `sbatch --wait` looks only every few seconds.
    let read = |name| fs::read_to_string(cluster.shared().join(name)).unwrap_or_default();
    launch_fixtures::wait_until("the batch script to end", || !read("code").is_empty());
    assert_eq!(read("code"), "0\n", "{}", read("err"));
    let _ = fs::remove_file(cluster.shared().join("code"));
    let mut lines: Vec<_> = read("out").lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

const RESOURCES: &str =
    "echo $RANK $(hostname) cpus=$SLURM_CPUS_ON_NODE gpus=$CUDA_VISIBLE_DEVICES";

#[test]
#[ignore = "needs root and the test cluster"]
fn from_a_login_node_slurm_picks_hosts_with_room_for_all_ranks() {
    let cluster = Cluster::up(3).with_slurm_gpus(4);
    for mode in MODES {
        let mut command = cluster.on("login");
        command.args([LAUNCH, "--prefix=", "--launcher", "slurm"]).args(mode);
        command.args(["--num-nodes", "2", "--nproc-per-node", "2"]);
        command.args(["--launcher-args", "-x node0 -c3 --gpus-per-task=1", "sh", "-c", RESOURCES]);
        let expected = ["0 node1", "1 node1", "2 node2", "3 node2"];
        let expected = expected.map(|place| format!("{place} cpus=6 gpus=0,1"));
        assert_eq!(run(&mut command).success().sorted_lines(), expected, "{mode:?}");
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_step_has_every_node_cpu_and_gpu_of_its_allocation() {
    let cluster = Cluster::up(2).with_slurm_gpus(4);
    let words = ["env", "SRUN_CPUS_PER_TASK=3", LAUNCH, "--prefix=", "sh", "-c", RESOURCES];
    let by_task = "-N2 --ntasks-per-node=2 --cpus-per-task=3 --gpus-per-task=1";
    let expected = ["0 node0", "1 node0", "2 node1", "3 node1"];
    let expected = expected.map(|place| format!("{place} cpus=6 gpus=0,1"));
    assert_eq!(salloc(&cluster, by_task, &words), expected);
    assert_eq!(sbatch(&cluster, &format!("{by_task} --export=NONE"), &words), expected);

    let one_each = [LAUNCH, "--prefix=", "--nproc-per-node=1", "sh", "-c", RESOURCES];
    let uneven = ["0 node0 cpus=4 gpus=0,1,2,3", "1 node1 cpus=1 gpus=0"];
    assert_eq!(salloc(&cluster, "-N2 -n5 --gpus-per-task=1", &one_each), uneven);
    let one_node = [&[LAUNCH, "--num-nodes=1"], &one_each[1..]].concat();
    assert_eq!(salloc(&cluster, "-N2 --gpus=4", &one_node), ["0 node0 cpus=1 gpus=0,1"]);
    let from_a_step = [&["srun"], &one_each[..]].concat();
    assert_eq!(salloc(&cluster, "-n1 --gpus=3", &from_a_step), ["0 node0 cpus=1 gpus=0,1,2"]);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn ranks_follow_the_flag_then_the_tasks_then_the_devices() {
    let cluster = Cluster::up(2).with_slurm_gpus(4);
    let script = r#"echo "$SLURM_PROCID=$RANK $SLURM_LOCALID=$LOCAL_RANK $SLURM_NTASKS""#;
    for (options, flags, each) in [
        ("-N2 --ntasks-per-node=2", "--nproc-per-node=3", 3),
        ("-N2 --ntasks-per-node=2 --gpus-per-node=3", "--launcher=slurm", 2),
        ("-N2 --ntasks-per-node=1 --gpus-per-node=3", "--launcher=slurm", 3),
        ("-N2", "--launcher=slurm", 1),
    ] {
        let line = |rank| format!("{rank}={rank} {0}={0} {1}", rank % each, 2 * each);
        let lines = salloc(&cluster, options, &[LAUNCH, "--prefix=", flags, "sh", "-c", script]);
        assert_eq!(lines, (0..2 * each).map(line).collect::<Vec<_>>(), "{options} {flags}");
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn the_mpi_launchers_keep_their_placement_inside_an_allocation() {
    let cluster = Cluster::up(2).with_slurm();
    for backend in [Backend::OpenMpi4, Backend::OpenMpi5, Backend::Mpich, Backend::IntelMpi] {
        let mut command = cluster.login(backend);
        command.args(["salloc", "-N2", LAUNCH, "--prefix=", "--launcher", backend.launcher()]);
        command.args(["--hosts", "node1:1,node0:2", "sh", "-c"]);
        let outcome = run(command.arg("echo $RANK $(hostname) $SLURM_PROCID")).success();
        assert_eq!(outcome.sorted_lines(), ["0 node1", "1 node0", "2 node0"], "{backend:?}");
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn time_in_the_queue_is_not_counted_against_the_start() {
    let cluster = Cluster::up(1).with_slurm();
    let hold = ["srun", "--exclusive", "sh", "-c", "echo held; cat"];
    let mut holder = Running::start(cluster.on("login").args(hold));
    holder.wait_for("held");
    let mut command = launch(&cluster, Backend::Slurm, "node0:1");
    let mut job = Running::start(command.args(["--start-timeout", "6s", "echo", "ran"]));
    job.wait_for("queue");
    // Only the passing of time can show that a limit does not apply.
    std::thread::sleep(std::time::Duration::from_secs(7));
    holder.close_stdin();
    assert_eq!(job.finish().success().stdout, "ran\n");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_heterogeneous_job_is_used_whole_or_refused() {
    let cluster = Cluster::up(3).with_slurm();
    let (job, ranks) = ("-N1 -n2 : -N2 -n2", ["sh", "-c", "echo $RANK $(hostname)"]);
    let over_ssh = [&[LAUNCH, "--prefix=", "--launcher=ssh"], &ranks[..]].concat();
    assert_eq!(salloc(&cluster, job, &over_ssh), ["0 node0", "1 node0", "2 node1", "3 node2"]);

    let mut plain = cluster.on("login");
    plain.arg("salloc").args(job.split(' ')).args([LAUNCH, "true"]);
    run(&mut plain).exits(2).says("run `srun --het-group=0-1 launch ...`");
    let as_told = [&["srun", "--het-group=0-1", LAUNCH, "--prefix="], &ranks[..]].concat();
    let all = ["0 node0", "1 node1", "2 node2"];
    assert_eq!(salloc(&cluster, "-N1 : -N2", &as_told), all);
}
