use launch_runner_core::facts::{Device, HostFacts};
use launch_runner_core::{Job, Local};

use super::*;

const ALLOCATION: &str = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=node[0-1]";

fn pairs(variables: &str) -> impl Iterator<Item = (&str, &str)> {
    variables.split_whitespace().filter_map(|word| word.split_once('='))
}

/// The grant of a job that Slurm starts for a caller with these variables.
fn in_slurm(variables: &str, launcher_args: &[&str]) -> Grant {
    let mut request = Request { program: Program::classify("x"), ..Request::default() };
    request.launcher_args = launcher_args.iter().map(|&word| word.into()).collect();
    let caller = Caller::new("login", "/");
    let caller = pairs(variables).fold(caller, |caller, (name, value)| caller.with(name, value));
    let mut site = Site::new(&request, &caller, &Local, &Job::new("x", []));
    site.makes_slurm_step = true;
    Grant::new(&request, &caller, &site)
}

fn machine(gpus: usize, cpus: u32, variables: &str) -> HostFacts {
    let mut facts = HostFacts::default();
    facts.devices = vec![Device::default(); gpus];
    facts.cpu_count = cpus;
    facts.variables = pairs(variables).map(|(name, value)| (name.into(), value.into())).collect();
    facts
}

/// The warnings, up to their cures, for hosts that each run `ranks`.
fn findings(grant: &Grant, ranks: u32, hosts: &[HostFacts], own: Option<usize>) -> Vec<String> {
    let mut layout = Layout::default();
    for (name, facts) in ["node0", "node1", "node2"].into_iter().zip(hosts) {
        let mut host = LayoutHost::new(name, facts);
        host.slots = ranks;
        host.devices = vec![String::new(); facts.devices.len()];
        layout.hosts.push(host);
    }
    let warnings = grant.warnings(&layout, own);
    warnings.iter().map(|text| text.split(';').next().unwrap().to_owned()).collect()
}

#[test]
fn hosts_with_more_ranks_than_devices_share_one_warning() {
    let grant = Grant { checks_ranks: true, ..Grant::default() };
    let hosts = [machine(1, 8, ""), machine(0, 8, ""), machine(2, 8, "")];
    assert_eq!(
        findings(&grant, 3, &hosts, None),
        ["there are more ranks than visible accelerators on node[0,2] (3 ranks for 1 on node0)"]
    );
    assert!(findings(&grant, 1, &hosts, None).is_empty());
    assert!(findings(&Grant::default(), 3, &hosts, None).is_empty(), "a deployment");
    let mut tpu = machine(4, 8, "");
    tpu.vendor = Some(Vendor::Tpu);
    assert!(findings(&grant, 8, &[tpu], None).is_empty());
}

#[test]
fn a_joined_instance_warns_only_if_the_first_does_not() {
    let grant = Grant { checks_ranks: true, ..Grant::default() };
    let count = |first, own| {
        findings(&grant, 2, &[machine(first, 8, ""), machine(1, 8, "")], Some(own)).len()
    };
    assert_eq!([count(1, 0), count(1, 1), count(2, 0), count(2, 1)], [1, 0, 0, 1]);
}

#[test]
fn gpus_that_the_step_lacks_are_found_however_they_were_asked_for() {
    let hosts = [machine(1, 8, "SLURM_GPUS_ON_NODE=1"), machine(1, 8, "SLURM_GPUS_ON_NODE=1")];
    for (variables, lost) in [
        ("SLURM_GPUS_PER_NODE=a100:2", "node[0-1] (1 of 2)"),
        ("SLURM_GPUS_PER_TASK=1 SLURM_NTASKS=4", "node[0-1] (1 of 2)"),
        ("SLURM_TRES_PER_TASK=cpu=4,gres/gpu:a100=1 SLURM_NTASKS=3", "node0 (1 of 2)"),
        ("SLURM_TRES_PER_TASK=gres:gpu:2", "node[0-1] (1 of 2)"),
        ("SLURM_TRES_PER_TASK=gres/gpu:a100=1,gres/gpu:v100=1", "node[0-1] (1 of 2)"),
        ("SLURM_GPUS=3", "node[0-1] (2 of 3)"),
        ("SLURM_JOB_GPUS=0,2,3 SLURMD_NODENAME=node1", "node1 (1 of 3)"),
    ] {
        let variables = format!("{ALLOCATION} {variables}");
        assert_eq!(
            findings(&in_slurm(&variables, &[]), 2, &hosts, None),
            [format!("the ranks can use only some of the GPUs that Slurm granted on {lost}")]
        );
        let chosen = in_slurm(&variables, &["--gpus-per-task=1"]);
        assert!(findings(&chosen, 1, &hosts, None).is_empty(), "{variables}");
    }
    let total = in_slurm(&format!("{ALLOCATION} SLURM_GPUS=3"), &[]);
    assert!(findings(&total, 1, &hosts[..1], None).is_empty(), "part of the allocation");
    let bound = [machine(1, 8, "SLURM_GPUS_ON_NODE=4")];
    assert!(findings(&in_slurm("", &["--gres=gpu:4"]), 1, &bound, None)[0].ends_with("(1 of 4)"));
}

#[test]
fn cpus_that_the_step_lacks_are_found() {
    let lost = |options: &[&str], ranks, measured, in_step, in_job| {
        let variables =
            format!("{ALLOCATION} {NODE_NAME}=node1 {STEP_CPUS}={in_step} {JOB_CPUS}=1,{in_job}");
        let hosts = [machine(0, measured, &variables)];
        let found = findings(&in_slurm("", options), ranks, &hosts, None).pop()?;
        Some(found.rsplit('(').next()?.to_owned())
    };
    assert_eq!(lost(&["--exclusive"], 2, 2, 2, 64).as_deref(), Some("2 of 64)"));
    assert_eq!(lost(&[], 4, 2, 2, 4).as_deref(), Some("2 of 4)"));
    assert_eq!(lost(&[], 4, 1, 4, 4).as_deref(), Some("1 of 4)"), "bound to one CPU");
    assert_eq!(lost(&["--exclusive", "-c1"], 2, 2, 2, 64), None, "the user's choice");
    assert_eq!(lost(&[], 4, 4, 4, 8), None, "one thread of each core");
    assert_eq!(lost(&[], 4, 1, 1, 1), None, "all that was granted");
    assert_eq!(lost(&[], 8, 2, 8, 8), None, "a node that declares more than it has");
}
