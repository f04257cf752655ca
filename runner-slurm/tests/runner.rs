//! The command lines, and the conformance suite on the real launcher.
#![cfg(test)]

use insta::assert_snapshot;
use launch_fixtures::conformance;
use launch_fixtures::snapshot::{commands, job, job_with, options};
use launch_fixtures::testbed::Backend;
use launch_runner_slurm::*;

#[test]
fn common_jobs() {
    assert_snapshot!(launch_fixtures::snapshot::common_jobs(&Slurm));
}

fn per_host(mut job: Job) -> Job {
    job.start = Start::PerHost;
    job
}

/// `job`, inside an allocation of two nodes with four tasks each.
fn allocated(job: Job) -> Job {
    job.env("SLURM_JOB_ID", "7").env("SLURM_JOB_NUM_NODES", "2").env("SLURM_NTASKS", "8")
}

#[test]
fn slurm_can_choose_the_hosts() {
    let mut job = job_with(&["-p", "gpu", "-w", "node5"]);
    job.placement = Placement::Anywhere { nodes: 3, slots: Some(2) };
    assert_snapshot!(commands(&Slurm, &job), @r#"
    srun --ntasks=6 --nodes=3 --ntasks-per-node=2 --distribution=block --mincpus=2 --cpu-bind=none --export=ALL --input=0 --disable-status --mpi=none --job-name=launch-j1 -p gpu -w node5 /bin/sh -c '_m=${SLURM_STEP_NODELIST%%,*}; case $_m in *\[*) _a=${_m#*\[}; _m=${_m%%\[*}${_a%%[!0-9]*};; esac; MASTER_ADDR=$_m; export SLURM_PROCID=$((SLURM_NODEID*2+SLURM_LOCALID)); export SLURM_NTASKS_PER_NODE=2; cd /work || exit 127; _r=${SLURM_PROCID:?}; export RANK=$_r LOCAL_RANK=$((_r%2)) WORLD_SIZE=6 LOCAL_WORLD_SIZE=2 LOCAL_SIZE=2 GROUP_RANK=$((_r/2)) GROUP_WORLD_SIZE=3 NODE_RANK=$((_r/2)) CROSS_RANK=$((_r/2)) CROSS_SIZE=3 MASTER_ADDR="$MASTER_ADDR" MASTER_PORT=29500 LAUNCH_JOB_ID=j1 LAUNCH_ATTEMPT=0; exec ./train'
    "#);
}

#[test]
fn the_master_is_the_first_host_of_the_step() {
    let mut job = Job::placed("printenv", Placement::Anywhere { nodes: 1, slots: None });
    job.args.push("MASTER_ADDR".into());
    let script = Slurm.get_cmd(&job).unwrap().commands.remove(0).args.pop().unwrap();
    for (list, first) in
        [("n7", "n7"), ("a,b[1-2]", "a"), ("g-1-[08-11,15],h", "g-1-08"), ("n[3,5]", "n3")]
    {
        let mut task = std::process::Command::new("sh");
        task.arg("-c").arg(&script).env("SLURM_PROCID", "0").env("SLURM_STEP_NODELIST", list);
        assert_eq!(launch_fixtures::run(&mut task).success().stdout.trim_end(), first);
    }
}

/// The `RANK` of the job's task that has these variables, or `None` if that task fails.
fn rank_of(job: &Job, variables: &[(&str, &str)]) -> Option<String> {
    let script = Slurm.get_cmd(job).unwrap().commands.remove(0).args.pop().unwrap();
    let mut task = std::process::Command::new("sh");
    let outcome = launch_fixtures::run(task.arg("-c").arg(script).envs(variables.iter().copied()));
    (outcome.code == 0).then(|| outcome.stdout.trim_end().to_owned())
}

#[test]
fn ranks_follow_the_hosts_however_slurm_numbers_its_tasks() {
    let task = [("SLURM_PROCID", "0"), ("SLURM_LOCALID", "1"), ("SLURM_NODEID", "2")];
    let chosen = Job::placed("printenv", Placement::Anywhere { nodes: 3, slots: Some(2) });
    assert_eq!(rank_of(&chosen.args(["RANK"]), &task).as_deref(), Some("5"));

    let hosts = ["n10", "n1", "n2"].map(|name| Host::new(name, 2));
    let named = Job::new("printenv", hosts).args(["RANK"]);
    let on = |node| rank_of(&named, &[&task[..], &[("SLURMD_NODENAME", node)]].concat());
    let ranks = ["n10", "n1", "n2", "n3", ""].map(on);
    assert_eq!(
        ranks.each_ref().map(Option::as_deref),
        [Some("1"), Some("3"), Some("5"), None, None]
    );
}

/// The options of `job` that name resources, and the variables that are hidden from `srun`.
fn request(job: &Job) -> String {
    let command = Slurm.get_cmd(job).unwrap().commands.remove(0);
    let hidden = command.env.iter().filter(|(_, value)| value.is_none());
    let options = command.args.iter().filter_map(|word| word.to_str()).filter(|word| {
        ["--cpus", "--gpus", "--gres", "--tres"].iter().any(|start| word.starts_with(start))
    });
    let words: Vec<_> = hidden.map(|(name, _)| name.as_str()).chain(options).collect();
    words.join(" ")
}

#[test]
fn resources_for_each_task_count_for_each_rank() {
    let list = "--tres-per-task=cpu=3,gres/gpu:a100=1,gres/nvme=10G";
    assert_eq!(
        request(&per_host(job_with(&[list]))),
        "--cpus-per-task=6 --gpus-per-node=a100:2 --tres-per-task=gres/nvme=20G"
    );
    assert_eq!(request(&job_with(&["--ntasks-per-gpu=2"])), "--gpus-per-node=1");
    for list in ["cpu=2,gres/gpu=1", "gres/gpu:1", "gres:gpu:1"] {
        assert_eq!(
            request(&allocated(job_with(&["--exact"])).env("SLURM_TRES_PER_TASK", list)),
            "SLURM_JOB_NUM_NODES SLURM_TRES_PER_TASK --cpus-per-task=1 --gpus-per-node=2"
        );
    }
}

#[test]
fn variables_that_srun_would_refuse_are_hidden() {
    let step = |words| job_with(words).env("SLURM_JOB_ID", "7").env("SLURM_MEM_PER_CPU", "1");
    assert_eq!(request(&step(&[])), "");
    let two = step(&[]).env("SLURM_MEM_PER_NODE", "2");
    assert_eq!(request(&two), "SLURM_MEM_PER_CPU SLURM_MEM_PER_NODE");
    let both = step(&["--gres=gpu:1"]).env("SLURM_GPUS_PER_NODE", "2");
    assert_eq!(request(&both), "SLURM_GPUS_PER_NODE --gres=gpu:1");
}

#[test]
fn counts_that_cannot_be_met_are_refused() {
    let refusal = |words| options(&Slurm, &job_with(words));
    assert!(refusal(&["--tres-per-task=gres/gpu=x"]).contains(r#"has "x" for a count"#));
    assert!(refusal(&["--ntasks-per-gpu=0"]).contains("a whole number above 0"));
    assert!(refusal(&["--ntasks-per-gpu=1", "--gpus-per-task=1"]).contains("cannot be used with"));
    assert!(refusal(&["--ntasks-per-gpu=2", "--gres=gpu:4"]).contains("pass --nproc-per-node 8"));
}

#[test]
fn every_way_into_an_image_is_recognised() {
    let mounted = |mut job: Job| {
        job.mounts.push("/opt/launch".into());
        assert!(Slurm.uses_image(&job), "{job:?}");
        let command = Slurm.get_cmd(&job).unwrap().commands.remove(0);
        let mounts = |word: &&std::ffi::OsString| word.to_string_lossy().contains("-mounts=");
        command.args.iter().find(mounts).map(|word| word.to_string_lossy().into_owned())
    };
    assert_eq!(mounted(job_with(&["--container", "/bundle"])), None);
    assert_eq!(mounted(job_with(&[]).env("SRUN_CONTAINER", "/bundle")), None);
    let named = mounted(job_with(&[]).env("PYXIS_CONTAINER_NAME", "torch"));
    assert_eq!(named.unwrap(), "--container-mounts=/opt/launch:/opt/launch");
    let inherited = job_with(&[])
        .env("_SLURM_SPANK_OPTION_pyxis_container_image", "ubuntu")
        .env("_SLURM_SPANK_OPTION_pyxis_container_mounts", "/a:/b");
    assert_eq!(mounted(inherited).unwrap(), "--container-mounts=/a:/b,/opt/launch:/opt/launch");
}

#[test]
fn a_new_allocation_has_the_cpus_and_gpus_of_all_ranks() {
    assert_snapshot!(options(&Slurm, &per_host(job_with(&["-c", "6", "--gpus-per-task=a100:1"]))), @r#"
    srun --ntasks=2 --nodes=2 --ntasks-per-node=1 --distribution=block --nodelist <hosts> --cpus-per-task=12 --gpus-per-node=a100:2 --cpu-bind=none --export=ALL --input=0 --disable-status --mpi=none --job-name=launch-j1 /bin/sh -c
    <hosts>: "node0\nnode1\n"
    "#);
    let mut job = per_host(job_with(&["-c6", "--gres=gpu:4"]));
    job.placement = Placement::Anywhere { nodes: 2, slots: None };
    assert_snapshot!(options(&Slurm, &job), @r"
    srun --ntasks=2 --nodes=2 --ntasks-per-node=1 --distribution=block --cpus-per-task=24 --cpu-bind=none --export=ALL --input=0 --disable-status --mpi=none --job-name=launch-j1 --gres=gpu:4 /bin/sh -c
    ");
}

#[test]
fn a_step_has_all_that_its_allocation_has() {
    let job = per_host(allocated(job_with(&[])));
    let job = job.env("SRUN_CPUS_PER_TASK", "2").env("SLURM_GPUS_PER_TASK", "1");
    assert_snapshot!(options(&Slurm, &job), @r#"
    env -u SLURM_GPUS_PER_TASK -u SLURM_JOB_NUM_NODES -u SRUN_CPUS_PER_TASK SLURM_GPUS_PER_SOCKET=1 SLURM_JOB_ID=7 SLURM_NTASKS=8 srun --ntasks=2 --distribution=arbitrary --nodelist <hosts> --overlap --cpu-bind=none --export=ALL --input=0 --disable-status --mpi=none /bin/sh -c
    <hosts>: "node0\nnode1\n"
    "#);
    assert_snapshot!(options(&Slurm, &per_host(allocated(job_with(&["--exact", "-c", "3"])))), @r#"
    env -u SLURM_JOB_NUM_NODES SLURM_JOB_ID=7 SLURM_NTASKS=8 srun --ntasks=2 --distribution=arbitrary --nodelist <hosts> --cpus-per-task=6 --cpu-bind=none --export=ALL --input=0 --disable-status --mpi=none --exact /bin/sh -c
    <hosts>: "node0\nnode1\n"
    "#);
    let mut uneven = allocated(self::job(&[("node1", 1), ("node0", 3)]));
    uneven.launcher_args.push("--gpus-per-task=2".into());
    assert_snapshot!(options(&Slurm, &uneven), @r#"
    env -u SLURM_JOB_NUM_NODES SLURM_JOB_ID=7 SLURM_NTASKS=8 srun --ntasks=4 --distribution=arbitrary --nodelist <hosts> --overcommit --gpus=8 --cpu-bind=none --export=ALL --input=0 --disable-status --mpi=none /bin/sh -c
    <hosts>: "node1\nnode0\nnode0\nnode0\n"
    "#);
}

#[test]
fn a_step_on_some_nodes_takes_their_share_of_a_total() {
    let whole = per_host(allocated(job_with(&[]))).env("SLURM_GPUS", "6");
    assert_snapshot!(options(&Slurm, &whole), @r#"
    env -u SLURM_GPUS -u SLURM_JOB_NUM_NODES SLURM_GPUS_PER_SOCKET=1 SLURM_JOB_ID=7 SLURM_NTASKS=8 srun --ntasks=2 --distribution=arbitrary --nodelist <hosts> --overlap --cpu-bind=none --export=ALL --input=0 --disable-status --mpi=none /bin/sh -c
    <hosts>: "node0\nnode1\n"
    "#);
    let part = per_host(allocated(job(&[("node0", 2)]))).env("SLURM_GPUS", "6");
    assert_snapshot!(options(&Slurm, &part), @r#"
    env -u SLURM_GPUS -u SLURM_JOB_NUM_NODES SLURM_JOB_ID=7 SLURM_NTASKS=8 srun --ntasks=1 --distribution=arbitrary --nodelist <hosts> --overlap --gpus=3 --cpu-bind=none --export=ALL --input=0 --disable-status --mpi=none /bin/sh -c
    <hosts>: "node0\n"
    "#);
}

#[test]
fn the_users_options_win() {
    assert_snapshot!(options(&Slurm, &job_with(&["--cpu-bind=cores", "--mpi", "pmix", "-Jmine", "--export=NONE", "-O"])), @r#"
    srun --ntasks=4 --nodes=2 --ntasks-per-node=2 --distribution=block --nodelist <hosts> --input=0 --disable-status --cpu-bind=cores --mpi pmix -Jmine --export=NONE -O /bin/sh -c
    <hosts>: "node0\nnode1\n"
    "#);
}

#[test]
fn what_agrees_with_the_placement_is_dropped() {
    let command = |line: &str| options(&Slurm, &job_with(&Vec::from_iter(line.split(' '))));
    for line in ["-N2", "--nodes 2 -n 4", "--ntasks-per-node=2", "-m block", "-mblock:cyclic"] {
        assert_eq!(command(&format!("{line} -O")), command("-O"), "{line}");
    }
    for line in ["-N1-2", "-n2", "-m cyclic", "-m block:cyclic --cpu-bind=cores", "-N2 -N3"] {
        assert!(command(line).starts_with("refused"), "{line}");
    }
}

#[test]
fn what_would_move_ranks_or_makes_no_sense_is_refused() {
    assert_snapshot!(options(&Slurm, &job_with(&["-N3"])), @r"
    refused: the launcher argument -N would change where the ranks run
    hint: place them with --hosts, --num-nodes and --nproc-per-node
    ");
    assert_snapshot!(options(&Slurm, &job_with(&["--nodelist=node3"])), @r"
    refused: the launcher argument --nodelist would change where the ranks run
    hint: place them with --hosts, --num-nodes and --nproc-per-node
    ");
    assert_snapshot!(options(&Slurm, &job_with(&["-c", "many"])), @r#"
    refused: the launcher argument --cpus-per-task has "many" for a count
    hint: give a whole number
    "#);
    let mut job = job_with(&["--output=log"]);
    job.read_stdout = true;
    assert_snapshot!(options(&Slurm, &job), @r"
    refused: the launcher argument --output would divert the job's output
    hint: use --log-dir or --prefix instead, or run with --direct
    ");
}

#[test]
fn our_mounts_join_the_users_inside_an_image() {
    let mut contained = job_with(&[
        "--container-image=nvcr.io#nvidia/pytorch:24.01-py3",
        "--container-mounts=/data:/data:ro",
    ]);
    contained.mounts = vec!["/opt/launch".into(), "/data".into()];
    assert!(Slurm.uses_image(&contained));
    assert_snapshot!(options(&Slurm, &contained), @r#"
    srun --ntasks=4 --nodes=2 --ntasks-per-node=2 --distribution=block --nodelist <hosts> --mincpus=2 --cpu-bind=none --export=ALL --input=0 --disable-status --mpi=none --job-name=launch-j1 "--container-image=nvcr.io#nvidia/pytorch:24.01-py3" --container-mounts=/data:/data:ro,/opt/launch:/opt/launch /bin/sh -c
    <hosts>: "node0\nnode1\n"
    "#);
    contained.mounts.push("/a,b".into());
    assert_snapshot!(options(&Slurm, &contained), @r"
    refused: pyxis cannot mount /a,b
    hint: move it to a path with no comma or colon
    ");
    let mut plain = job(&[("node0", 1)]);
    plain.mounts = contained.mounts;
    assert!(!Slurm.uses_image(&plain) && !commands(&Slurm, &plain).contains("/opt/launch"));
}

#[test]
fn its_messages_are_classified() {
    for (line, remark) in [
        ("srun: job 2 queued and waiting for resources", Remark::Queued),
        (
            "srun: Job 2 step creation temporarily disabled, retrying (Requested nodes are busy)",
            Remark::Queued,
        ),
        ("srun: job 2 has been allocated resources", Remark::Granted),
        ("srun: Step created for job 2", Remark::Granted),
        ("srun: cluster configuration lacks support for cpu binding", Remark::Noise),
        ("srun: error: Unable to allocate resources: Invalid node name specified", Remark::Other),
        ("srun: Step created for StepId=84.1", Remark::Granted),
        ("slurmstepd: error: couldn't chdir to `/x': going to /tmp instead", Remark::Noise),
        ("[2026-05-01T10:00:00.123] error: couldn't chdir: going to /tmp instead", Remark::Noise),
        ("[app] error: going to /tmp instead", Remark::Other),
        ("srun: Job has been cancelled", Remark::Cancelled),
        ("srun: Force Terminated job 7", Remark::Cancelled),
        ("slurmstepd: error: *** STEP 7.0 ON n0 CANCELLED AT 2026-05-01 ***", Remark::Cancelled),
        (
            "slurmstepd: *** STEP 7.0 ON n0 CANCELLED AT 10:00 DUE TO TASK FAILURE ***",
            Remark::Other,
        ),
        ("my task is queued and waiting", Remark::Other),
    ] {
        assert_eq!(Slurm.classify(line), remark, "{line}");
    }
    let lost = "srun: error: Task launch for StepId=3.0 failed on node node1: No route to host";
    let failed = "slurmstepd: error: *** STEP 7.0 ON n0 CANCELLED AT 10:00 DUE TO NODE FAILURE ***";
    assert!(matches!(Slurm.classify(failed), Remark::Unreachable { host: None, .. }));
    let remark = Slurm.classify(lost);
    assert!(matches!(remark, Remark::Unreachable { host: Some(host), .. } if host == "node1"));
}

#[test]
#[ignore = "needs root and the test cluster"]
fn conforms() {
    conformance::supervised_on_backend(&Slurm, Backend::Slurm);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn conforms_on_the_old_slurm() {
    conformance::supervised_on_backend(&Slurm, Backend::SlurmOld);
}
