//! Inside a scheduler's job, ranks keep to the devices that it granted.

use std::fs;

use launch_fixtures::testbed::{Backend, Cluster, Slurm};
use launch_fixtures::{run, wait_until};

use crate::{LAUNCH, Workdir};

const REPORT: &str = "sh -c 'echo $LOCAL_RANK:$CUDA_VISIBLE_DEVICES'";
const DEEPSPEED: &str = "deepspeed --master_port 0 --no_python --no_local_rank";
const LOST_MASK: &str = "do not get this";

/// A machine with four GPUs, and a user whose environment has `variables`.
fn with_gpus(variables: &str) -> Workdir {
    let workdir = Workdir::new().with(variables);
    for device in 0..4 {
        workdir.write(&format!("dev/nvidia{device}"), "");
    }
    workdir
}

fn hostname() -> String {
    run(&mut std::process::Command::new("hostname")).success().stdout.trim().to_owned()
}

#[test]
fn every_dialect_counts_its_slots_within_the_grant() {
    let torchrun = "torchrun --standalone --no-python";
    for job in ["SLURM_JOB_ID=7", "PBS_JOBID=7", "LSB_JOBID=7", "SGE_JOB_SPOOL_DIR=/spool"] {
        let workdir = with_gpus(job).with("CUDA_VISIBLE_DEVICES=1,3");
        workdir.write("hosts", "localhost slots=2\n");
        for (command, expected) in [
            (format!("{DEEPSPEED} --num_gpus 1"), "0:1"),
            (format!("{DEEPSPEED} -H hosts"), "0:1,3 1:1,3"),
            (format!("{DEEPSPEED} --include localhost:1"), "0:3"),
            (format!("{DEEPSPEED} --exclude localhost:0"), "0:3"),
            (format!("{torchrun} --nproc-per-node 2 --virtual-local-rank"), "0:1 0:3"),
            ("mlx --backend nccl -n 2".into(), "0:1 1:3"),
            ("msrun --worker_num 1 --local_worker_num 1 --sim_level 1 --join True".into(), "0:1,3"),
        ] {
            let outcome = workdir.launch(&format!("{command} {REPORT}")).success();
            assert_eq!(outcome.sorted_lines().join(" "), expected, "{job} {command}: {outcome}");
        }
        workdir.refuses(&format!("{DEEPSPEED} --include localhost:2 true"), "slot 2 has no device");
    }
}

#[test]
fn outside_a_schedulers_job_deepspeed_ignores_the_mask_as_the_original_does() {
    let workdir = with_gpus("CUDA_VISIBLE_DEVICES=1,3");
    let outcome = workdir.launch(&format!("{DEEPSPEED} --num_gpus 1 {REPORT}")).success();
    assert_eq!(outcome.says("CUDA_VISIBLE_DEVICES is ignored").stdout, "0:0\n");
}

#[test]
fn a_job_that_was_granted_no_device_is_shown_none() {
    for mask in ["", "NoDevFiles"] {
        let workdir = with_gpus(&format!("SLURM_JOB_ID=7 CUDA_VISIBLE_DEVICES={mask}"));
        for command in [&format!("{DEEPSPEED} --num_gpus 1"), "--include localhost:1"] {
            let outcome = workdir.launch(&format!("{command} {REPORT}")).success();
            assert_eq!(outcome.stdout, format!("0:{mask}\n"), "{command}");
        }
    }
}

#[test]
fn a_dry_run_shows_the_granted_device() {
    let workdir = with_gpus("SLURM_JOB_ID=7 CUDA_VISIBLE_DEVICES=1");
    let outcome = workdir.launch("deepspeed --dry-run --num_gpus 1 t.py").success();
    assert!(outcome.stdout.contains("  CUDA_VISIBLE_DEVICES=1\n"), "{outcome}");
}

#[test]
fn a_node_file_that_gives_this_hosts_full_name_keeps_the_job_and_its_mask_here() {
    let hostname = hostname();
    let other_form = match hostname.split_once('.') {
        Some((short, _)) => short.to_owned(),
        None => format!("{hostname}.cluster.example"),
    };
    for (variable, text) in
        [("PBS_NODEFILE", ""), ("LSB_DJOB_HOSTFILE", ""), ("PE_HOSTFILE", " 2 all.q UNDEFINED")]
    {
        let workdir = with_gpus(&format!("{variable}=nodes CUDA_VISIBLE_DEVICES=2,3"));
        workdir.write("nodes", format!("{other_form}{text}\n"));
        // The backend is checked first, so that a failure never logs in anywhere.
        assert_eq!(workdir.plan("true").0["launcher"], "local", "{variable}");
        let outcome = workdir.launch(&format!("--prefix= {REPORT}")).success();
        assert_eq!(outcome.sorted_lines(), ["0:2,3", "1:2,3"], "{variable}");
        assert_eq!(outcome.stderr, "");
    }
}

#[test]
fn one_warning_names_the_hosts_whose_masks_ssh_loses() {
    let workdir = Workdir::new().with("PBS_NODEFILE=nodes CUDA_VISIBLE_DEVICES=2,3");
    workdir.write("nodes", format!("{}\nother1\nother2\n", hostname()));
    assert_eq!(workdir.plan("true").values("CUDA_VISIBLE_DEVICES"), "2,3 - -");
    for (options, warnings) in
        [("", 1), ("--launcher pdsh", 1), ("--env CUDA_VISIBLE_DEVICES=2", 0), ("--num-nodes 1", 0)]
    {
        let stderr = workdir.launch(&format!("--dry-run {options} true")).success().stderr;
        let warning = "on other[1-2] do not get this PBS job's device mask";
        assert_eq!(stderr.matches(warning).count(), warnings, "{options}: {stderr}");
        assert_eq!(stderr.lines().count(), warnings, "{options}: {stderr}");
    }
    let outcome = workdir.launch("--dry-run --env CUDA_VISIBLE_DEVICES=0 true").success();
    outcome.says("device 0, outside this PBS job's grant of 2,3");
}

#[test]
fn the_warning_gives_the_line_that_stays_under_the_scheduler() {
    for (job, line) in [
        ("PBS_JOBID=7", "\"ssh {host} pbs_attach -j $PBS_JOBID\""),
        ("LSB_JOBID=7", "'blaunch {host}'"),
        ("SGE_JOB_SPOOL_DIR=/spool", "'qrsh -inherit {host}'"),
    ] {
        let workdir = Workdir::new().with(&format!("{job} CUDA_VISIBLE_DEVICES=2,3"));
        let advice = format!("--launcher exec --launcher-args {line}");
        for mode in ["--dry-run --hosts a,b", "--dry-run --hosts a,b --direct"] {
            workdir.launch(&format!("{mode} true")).success().says(&advice);
            assert_eq!(workdir.launch(&format!("{mode} {advice} true")).success().stderr, "");
        }
    }
}

#[test]
fn a_task_of_the_scheduler_keeps_its_own_variables() {
    let job = "LSB_JOBID=7 LSB_BIND_CPU_LIST=0 LSB_ONLY_HERE=1 CUDA_VISIBLE_DEVICES=2,3";
    let workdir = with_gpus(job);
    // Like the real one, this copies its environment. It gives only the host `a` a mask.
    let blaunch = "#!/bin/sh\n[ $1 != a ] || export CUDA_VISIBLE_DEVICES=1\nshift\n\
                   unset LSB_ONLY_HERE; LSB_BIND_CPU_LIST=5 exec \"$@\"";
    workdir.write("bin/blaunch", blaunch);
    let options = "--launcher exec --launcher-args 'blaunch {host}' --master-addr 127.0.0.1";
    let script = "echo $LSB_BIND_CPU_LIST $LSB_ONLY_HERE ${CUDA_VISIBLE_DEVICES-none}";
    let outcome = workdir.launch(&format!("--prefix= {options} --hosts a:1,b:1 sh -c '{script}'"));
    let outcome = outcome.success().says("LSF has set no device mask on b,");
    assert_eq!(outcome.sorted_lines(), ["5 1 1", "5 1 none"]);
}

#[test]
fn a_deployment_keeps_to_the_grant() {
    let file = |mask: &str| {
        format!(
            "num_nodes: 1\nenv_common:\n  ASCEND_RT_VISIBLE_DEVICES: '{mask}'\n\
             deployment:\n- server_cmd: touch ran\n"
        )
    };
    let workdir = Workdir::new().with("PBS_JOBID=7 ASCEND_RT_VISIBLE_DEVICES=2,3");
    workdir.write("deploy.yaml", file("0,1"));
    workdir.refuses("deploy deploy.yaml", "device 0, outside the scheduler's grant of 2,3");
    assert!(!workdir.path("ran").exists());
}

/// Prints the rank's host, and the device files that its mask names among those that it can open.
const DEVICES: &str = r#"
import errno, os, socket

def can_open(path):
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError as error:
        return error.errno != errno.EPERM
    return True

# Slurm 22.05 on the test cluster has no device files. It constrains nothing, so all four count.
files = [number for number in range(4) if can_open(f"/dev/nvidia{number}")]
mask = os.environ.get("CUDA_VISIBLE_DEVICES")
used = "none" if mask is None else ",".join(str(files[int(index)]) for index in mask.split(","))
os.write(1, f"uses {socket.gethostname()}:{used}\n".encode())
"#;

/// What each rank printed when it ran [`DEVICES`], in order of hosts.
fn used(output: &str) -> String {
    let mut used: Vec<_> = output.lines().filter_map(|line| line.split("uses ").nth(1)).collect();
    used.sort_unstable();
    used.join(" ")
}

/// Runs a batch job's script with `submit`, and gives its output.
fn batch(cluster: &Cluster, backend: Backend, submit: &str, script: &str) -> String {
    let folder = cluster.shared();
    let log = cluster.shared().join("job.log");
    let script = format!("#!/bin/sh\nexec >job.log 2>&1\n{script}\n");
    fs::write(folder.join("job.sh"), script.replace("launch ", &format!("{LAUNCH} "))).unwrap();
    let outcome = run(cluster.login(backend).args(submit.split(' ')).arg("job.sh"));
    let output = fs::read_to_string(&log).unwrap_or_default();
    assert_eq!(outcome.code, 0, "{script}{output}{outcome}");
    fs::remove_file(log).unwrap();
    output
}

/// Two nodes of four GPUs. Other jobs hold device 0 of node0, and devices 0 and 1 of node1.
fn busy_cluster(slurm: Slurm) -> Cluster {
    let cluster = Cluster::up(2).with_slurm_of(slurm, 4);
    fs::write(cluster.shared().join("devices.py"), DEVICES).unwrap();
    fs::write(cluster.shared().join("hf"), "node0 slots=1\nnode1 slots=1\n").unwrap();
    for (node, gpus) in [("node0", "--gres=gpu:1"), ("node1", "--gres=gpu:2")] {
        let sbatch = ["sbatch", "-w", node, gpus, "--mem=1", "-o/dev/null", "--wrap=sleep 1000"];
        run(cluster.on("login").args(sbatch)).success();
    }
    wait_until("the other jobs run", || {
        run(cluster.on("login").args(["squeue", "-h", "-tR"])).stdout.lines().count() == 2
    });
    cluster
}

fn ranks_use_slurms_grant(slurm: Slurm) {
    let cluster = busy_cluster(slurm);
    let one = "sbatch --wait -w node0 --mem=1 --gres=gpu:1";
    let both = "sbatch --wait -N2 --mem=1 --gpus-per-node=2";
    let once = "launch --nproc-per-node 1";
    let script = [
        "launch deepspeed --master_port 0 --num_gpus 1 devices.py",
        "launch deepspeed --master_port 0 --include localhost:0 devices.py",
        "launch deepspeed --master_port 0 --num_gpus 1 -H hf --num_nodes 1 --force_multi devices.py",
    ];
    let output = batch(&cluster, Backend::Pdsh, one, &script.join(" &&\n"));
    assert_eq!(used(&output), "node0:1 node0:1 node0:1", "{output}");

    let granted = "node0:1,2 node1:2,3";
    let lost = "node0:1,2 node1:none";
    let cases = [
        (Backend::OpenMpi4, "", granted, 0),
        (Backend::OpenMpi4, "--direct", granted, 1),
        (Backend::Mpich, "", lost, 1),
        (Backend::IntelMpi, "", lost, 1),
        (Backend::Mvapich, "", lost, 1),
        (Backend::Ssh, "", lost, 1),
        (Backend::Pdsh, "", lost, 1),
    ];
    // One job runs them all, because `sbatch --wait` polls slowly.
    let line = |(backend, options, ..): &(Backend, &str, &str, usize)| {
        let path = backend.bin().map(|bin| format!("PATH={}:$PATH", bin.display()));
        let path = path.unwrap_or_default();
        let launcher = backend.launcher();
        format!("{path} {once} --launcher {launcher} {options} devices.py || exit\necho next case")
    };
    let script: Vec<_> = cases.iter().map(line).collect();
    let output = batch(&cluster, Backend::OpenMpi4, both, &script.join("\n"));
    let outputs: Vec<_> = output.split_terminator("next case\n").collect();
    assert_eq!(outputs.len(), cases.len(), "{output}");
    for ((backend, options, expected, warnings), output) in cases.into_iter().zip(outputs) {
        assert_eq!(used(output), expected, "{backend:?} {options}: {output}");
        assert_eq!(output.matches(LOST_MASK).count(), warnings, "{backend:?} {options}: {output}");
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn ranks_use_slurms_grant_where_devices_are_constrained() {
    ranks_use_slurms_grant(Slurm::Current);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn ranks_use_slurms_grant_where_only_the_mask_hides_devices() {
    ranks_use_slurms_grant(Slurm::Old);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_grid_engine_job_keeps_its_mask_on_its_first_host_and_warns_of_the_other() {
    let cluster = Cluster::up(2).with_gridengine();
    // Grid Engine itself knows no GPUs. A site's prologue sets the mask, as this script does.
    let script = "export CUDA_VISIBLE_DEVICES=2,3\necho first $(hostname)\n\
                  launch --nproc-per-node 1 sh -c 'echo uses $(hostname):${CUDA_VISIBLE_DEVICES-none}'";
    let output = batch(&cluster, Backend::Ssh, "qsub -sync y -cwd -pe spread 2", script);
    let (expected, other) = match output.contains("first node0") {
        true => ("node0:2,3 node1:none", "node1"),
        false => ("node0:none node1:2,3", "node0"),
    };
    assert_eq!(used(&output), expected, "{output}");
    let warning = format!("on {other} do not get this Grid Engine job's device mask");
    assert_eq!(output.matches(&warning).count(), 1, "{output}");
}
