//! The command lines, and the conformance suite on the real launcher.

use insta::assert_snapshot;
use launch_fixtures::conformance;
use launch_fixtures::snapshot::{job, job_with, options};
use launch_fixtures::testbed::Backend;
use launch_runner_openmpi::*;

#[test]
fn common_jobs() {
    assert_snapshot!(launch_fixtures::snapshot::common_jobs(&OpenMpi));
}

#[test]
fn a_parameter_is_passed_once_with_the_users_value() {
    let mut job = job_with(&["--mca", "plm_rsh_args", "-i key", "--bind-to", "core"]);
    assert_snapshot!(options(&OpenMpi, &job), @r#"
    env SSH_ASKPASS_REQUIRE=never mpirun --hostfile <hosts> -n 4 --map-by seq --oversubscribe --mca plm_rsh_args "-i key" --bind-to core /bin/sh -c
    <hosts>: "node0\nnode0\nnode1\nnode1\n"
    "#);
    job.ssh_port = Some(2222);
    assert_snapshot!(options(&OpenMpi, &job), @r#"
    env SSH_ASKPASS_REQUIRE=never mpirun --hostfile <hosts> -n 4 --map-by seq --oversubscribe --mca plm_rsh_args "-i key -oBatchMode=yes -oPort=2222" --bind-to core --mca plm "^slurm,tm,lsf" /bin/sh -c
    <hosts>: "node0\nnode0\nnode1\nnode1\n"
    "#);
    assert_snapshot!(options(&OpenMpi, &job_with(&[]).env("OMPI_MCA_plm_rsh_args", "-i key")), @r#"
    env OMPI_MCA_plm_rsh_args="-i key" SSH_ASKPASS_REQUIRE=never mpirun --hostfile <hosts> -n 4 --map-by seq --oversubscribe --bind-to none /bin/sh -c
    <hosts>: "node0\nnode0\nnode1\nnode1\n"
    "#);
}

#[test]
fn only_ssh_gets_the_options_of_ssh() {
    let in_grid_engine = |job: Job| {
        ["SGE_ROOT", "ARC", "PE_HOSTFILE", "JOB_ID"]
            .iter()
            .fold(job, |job, name| job.env(*name, "x"))
    };
    for (job, uses_ssh) in [
        (job_with(&[]).env("JOB_ID", "1"), true),
        (job_with(&["--mca", "plm_rsh_agent", "/usr/bin/ssh -x : rsh"]), true),
        (job_with(&["--prtemca", "plm_ssh_agent", "blaunch"]), false),
        (job_with(&[]).env("OMPI_MCA_plm_rsh_agent", "/opt/pbs/bin/pbs_tmrsh"), false),
        (in_grid_engine(job_with(&[])), false),
        (in_grid_engine(job_with(&["--mca", "plm_rsh_disable_qrsh", "0"])), false),
        (in_grid_engine(job_with(&["--mca", "plm_rsh_disable_qrsh", "true"])), true),
        (in_grid_engine(job_with(&["--mca", "plm_rsh_agent", "ssh"])), true),
    ] {
        let command = options(&OpenMpi, &job);
        assert_eq!(command.contains("-oBatchMode=yes"), uses_ssh, "{command}");
    }
}

#[test]
fn names_keep_their_domain() {
    assert_snapshot!(options(&OpenMpi, &job(&[("a.one.example", 1), ("a.two.example", 1)])), @r#"
    env OMPI_MCA_orte_keep_fqdn_hostnames=1 PRTE_MCA_prte_keep_fqdn_hostnames=1 SSH_ASKPASS_REQUIRE=never mpirun --hostfile <hosts> -n 2 --map-by seq --oversubscribe --bind-to none --mca plm_rsh_args -oBatchMode=yes /bin/sh -c
    <hosts>: "a.one.example\na.two.example\n"
    "#);
}

#[test]
fn what_agrees_with_the_placement_is_dropped() {
    let command = |line: &str| options(&OpenMpi, &job_with(&Vec::from_iter(line.split(' '))));
    for line in [
        "-map-by slot",
        "--map-by=SLOT:OVERSUBSCRIBE --rank-by slot",
        "--map-by socket",
        "--map-by ppr:2:node",
        "-np 4 -N 2 --byslot",
    ] {
        assert_eq!(command(&format!("{line} -x A")), command("-x A"), "{line}");
    }
    for line in ["--map-by ppr:1:node", "--map-by socket:span", "-np 2", "--bynode", "--map-by"] {
        assert!(command(line).contains("would change where the ranks run"), "{line}");
    }
    for line in ["--map-by slot:PE=4", "--map-by socket --bind-to core"] {
        assert!(command(line).contains("--bind cores"), "{line}");
    }
    let mut one_each = job(&[("a", 1), ("b", 1)]);
    let plain = options(&OpenMpi, &one_each);
    one_each.launcher_args = vec!["--map-by".into(), "node".into()];
    assert_eq!(options(&OpenMpi, &one_each), plain);
}

#[test]
fn what_would_move_ranks_is_refused() {
    assert_snapshot!(options(&OpenMpi, &job_with(&["--map-by", "node"])), @r"
    refused: the launcher argument --map-by would change where the ranks run
    hint: place them with --hosts, --num-nodes and --nproc-per-node
    ");
    assert_snapshot!(options(&OpenMpi, &job_with(&["true", ":"])), @r"
    refused: the launcher argument : would change where the ranks run
    hint: place them with --hosts, --num-nodes and --nproc-per-node
    ");
}

#[test]
fn only_a_program_that_cannot_start_is_waited_for() {
    let run = |job: Job| {
        let script = OpenMpi.get_cmd(&job).unwrap().commands[0].args.pop().unwrap();
        let script = format!("sleep() {{ echo waited; }}; {}", script.display());
        let mut shell = std::process::Command::new("sh");
        let output = shell.args(["-c", &script]).env("OMPI_COMM_WORLD_RANK", "0").output().unwrap();
        (output.status.code().unwrap(), output.stdout == b"waited\n")
    };
    let job = |program| Job::new(program, [Host::new("a", 1)]);
    assert_eq!(run(job("true").cwd("/nonexistent")), (127, true));
    assert_eq!(run(job("/nonexistent")), (127, true));
    assert_eq!(run(job("true")), (0, false));
    assert_eq!(run(job("false")), (1, false));
}

#[test]
#[ignore = "needs root and the test cluster"]
fn version_4_conforms() {
    conformance::supervised_on_backend(&OpenMpi, Backend::OpenMpi4);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn version_5_conforms() {
    conformance::supervised_on_backend(&OpenMpi, Backend::OpenMpi5);
}
