//! `--join auto`, on each platform's variables.

use std::ops::RangeInclusive;

use proptest::prelude::*;

use super::*;
use crate::Program;

/// Each of these is host 1 of 3.
const FLUX: &str =
    "FLUX_TASK_RANK=1 FLUX_JOB_NNODES=3 FLUX_JOB_SIZE=3 FLUX_JOB_ID=ƒ2Kp7 PATH=/none";
const SKYPILOT: &str = "SKYPILOT_NODE_RANK=1 SKYPILOT_NUM_NODES=3 SKYPILOT_INTERNAL_JOB_ID=7 \
    SKYPILOT_NODE_IPS=10.0.0.5\n10.0.0.2\n10.0.0.9 SKYPILOT_TASK_ID=sky-2026-big_7";
const DSTACK: &str =
    "DSTACK_NODE_RANK=1 DSTACK_NODES_NUM=3 DSTACK_MASTER_NODE_IP=10.1.0.4 DSTACK_RUN_NAME=run-1";
const SAGEMAKER: &str = "SM_HOSTS=[\"algo-1\",\"algo-2\",\"algo-3\"] SM_CURRENT_HOST=algo-2 \
    SM_NETWORK_INTERFACE_NAME=eth1";
const LWS: &str = "LWS_WORKER_INDEX=1 LWS_GROUP_SIZE=3 LWS_LEADER_ADDRESS=llm-0.llm.ml";
const INDEXED: &str = "JOB_COMPLETION_INDEX=1 HOSTNAME=a-1-1.train.ml.svc.cluster.local";

fn auto(nodes: Option<RangeInclusive<u32>>) -> Request {
    let mut request = Request { join_auto: true, ..Request::default() };
    request.supervision.nodes = nodes;
    request
}

fn joined(request: Request, variables: &[&str]) -> Join {
    detected(request, variables).unwrap().supervision.join.unwrap()
}

/// A request that names the head, and so asks the platform for none.
fn with_head(nodes: Option<RangeInclusive<u32>>) -> Request {
    Request { master_addr: Some("head".into()), ..auto(nodes) }
}

#[test]
fn each_platform_gives_the_size_the_place_and_the_head() {
    for (request, variables, head) in [
        (with_head(None), FLUX, "head"),
        (auto(None), SKYPILOT, "10.0.0.5"),
        (auto(None), DSTACK, "10.1.0.4"),
        (auto(None), SAGEMAKER, "algo-1"),
        (auto(None), LWS, "llm-0.llm.ml"),
        (auto(Some(3..=3)), INDEXED, "a-1-0.train.ml.svc.cluster.local"),
    ] {
        let supervision = detected(request, &[variables, "LAUNCH_TOKEN=s"]).unwrap().supervision;
        let join = supervision.join.unwrap();
        assert_eq!((&*join.host, join.node_rank, join.lead), (head, Some(1), Some(false)));
        assert_eq!((supervision.nodes, join.token), (Some(3..=3), Some("s".into())));
    }
}

#[test]
fn the_platform_that_runs_inside_another_is_taken() {
    let join = joined(with_head(None), &[INDEXED, FLUX, "FLUX_TASK_RANK=0"]);
    assert_eq!((join.node_rank, join.lead), (Some(0), Some(true)));
}

#[test]
fn srun_and_kubeflow_do_what_they_do_unasked() {
    for variables in [&[TASK][..], &[POD], &[POD, INDEXED]] {
        let local = Request { launcher: Some("local".into()), ..auto(None) };
        assert_eq!(Some(joined(auto(None), variables)), join(variables));
        assert_eq!(Some(joined(local, variables)), join(variables));
    }
}

#[test]
fn one_host_and_a_rank_of_another_job_join_nothing() {
    for (nodes, variables) in [
        (None, [TASK, "SLURM_STEP_NUM_TASKS=1"]),
        (None, [POD, "RANK=0 WORLD_SIZE=1 JOB_COMPLETION_INDEX=0"]),
        (None, [FLUX, "FLUX_TASK_RANK=0 FLUX_JOB_NNODES=1 FLUX_JOB_SIZE=1"]),
        (Some(1..=4), ["DSTACK_NODE_RANK=0", "DSTACK_NODES_NUM=1 DSTACK_MASTER_NODE_IP="]),
        (Some(1..=1), ["JOB_COMPLETION_INDEX=0", ""]),
        (None, [SKYPILOT, "LAUNCH_JOB_ID=1"]),
    ] {
        assert_eq!(detected(auto(nodes), &variables).unwrap().supervision.join, None);
    }
}

#[test]
fn hosts_beyond_the_size_are_spares() {
    let place = |nodes, variables: &[&str]| {
        let mut request = with_head(Some(nodes));
        request.supervision.max_restarts = 1;
        let supervision = detected(request, variables).unwrap().supervision;
        (supervision.nodes.unwrap(), supervision.join.unwrap().node_rank)
    };
    assert_eq!(place(2..=2, &[LWS]), (2..=2, Some(1)));
    assert_eq!(place(2..=2, &[LWS, "LWS_WORKER_INDEX=2"]), (2..=2, None));
    assert_eq!(place(2..=8, &[LWS, "LWS_WORKER_INDEX=2"]), (2..=3, Some(2)));
    assert_eq!(place(2..=8, &["JOB_COMPLETION_INDEX=7"]), (2..=8, Some(7)));
    assert_eq!(place(2..=2, &["JOB_COMPLETION_INDEX=2"]), (2..=2, None));
}

#[test]
fn the_hosts_of_a_job_agree_and_two_jobs_cannot_mix() {
    for (job, peer, other_job) in [
        (FLUX, "FLUX_TASK_RANK=2", "FLUX_JOB_ID=ƒ2Kp8"),
        (SKYPILOT, "SKYPILOT_NODE_RANK=2", "SKYPILOT_INTERNAL_JOB_ID=8"),
        (DSTACK, "DSTACK_NODE_RANK=2", "DSTACK_RUN_NAME=run-2"),
    ] {
        let [own, peer, other] =
            ["", peer, other_job].map(|it| joined(with_head(None), &[job, it]));
        assert_eq!((own.port, &own.name), (peer.port, &peer.name));
        assert!(own.port != other.port && own.name != other.name);
        assert!((20_000..=28_998).contains(&own.port));
    }
    let other_group = joined(auto(None), &[LWS, "LWS_LEADER_ADDRESS=llm-1.llm.ml"]);
    assert_ne!(joined(auto(None), &[LWS]).name, other_group.name);
}

#[test]
fn the_head_lends_its_port_only_if_the_ranks_want_it() {
    let lends = |port| joined(Request { master_port: port, ..auto(None) }, &[LWS]).lend_port;
    assert_eq!([None, Some(29_500), Some(29_400)].map(lends), [false, false, true]);
}

#[test]
fn sagemakers_interface_is_a_default() {
    assert_eq!(detected(auto(None), &[SAGEMAKER]).unwrap().interfaces, ["eth1"]);
    let chosen = Request { interfaces: vec!["ib0".into()], ..auto(None) };
    assert_eq!(detected(chosen, &[SAGEMAKER]).unwrap().interfaces, ["ib0"]);
}

#[test]
fn missing_and_contradictory_variables_are_named() {
    for (nodes, variables, complaint) in [
        (None, ["", ""], "found no platform"),
        (None, [FLUX, ""], "`flux hostlist -e local` failed: not found"),
        (None, [FLUX, "FLUX_JOB_SIZE=6"], "needs one task on each node"),
        (None, [SKYPILOT, "SKYPILOT_NODE_RANK=3"], "RANK is 3, but SKYPILOT_NUM_NODES is 3"),
        (None, [SKYPILOT, "SKYPILOT_NUM_NODES=2"], "is 2, but SKYPILOT_NODE_IPS lists 3"),
        (None, [SKYPILOT, "SKYPILOT_NODE_IPS="], "SKYPILOT_NODE_IPS is not set"),
        (None, [DSTACK, "DSTACK_NODES_NUM=0"], "DSTACK_NODES_NUM has `0`"),
        (None, [DSTACK, "DSTACK_NODES_NUM=4000000000"], "over the limit"),
        (None, [DSTACK, "DSTACK_NODE_RANK=-1"], "DSTACK_NODE_RANK is \"-1\""),
        (None, [DSTACK, "DSTACK_MASTER_NODE_IP=-oX"], "DSTACK_MASTER_NODE_IP has `-oX`"),
        (Some(4..=4), [DSTACK, ""], "asks for 4 hosts, but this dstack task has 3"),
        (None, [SAGEMAKER, "SM_HOSTS=algo-1,algo-2"], "expected a JSON list"),
        (None, [SAGEMAKER, "SM_HOSTS=[]"], "SM_HOSTS must list once"),
        (None, [SAGEMAKER, r#"SM_HOSTS=["algo-2","algo-2"]"#], "SM_HOSTS must list once"),
        (None, [LWS, "LWS_WORKER_INDEX="], "LWS_WORKER_INDEX is not set"),
        (None, [LWS, "LWS_WORKER_INDEX=3"], "but LWS_GROUP_SIZE is 3"),
        (None, [INDEXED, ""], "does not tell its pods how many"),
        (Some(1..=1), [INDEXED, ""], "this is pod 1"),
        (Some(2..=2), [INDEXED, "JOB_COMPLETION_INDEX=2"], "this is pod 2"),
        (Some(2..=2), [INDEXED, "HOSTNAME=node7"], "does not end in -1"),
        (Some(2..=2), [INDEXED, "HOSTNAME=a-1 LAUNCH_SYSROOT=/none"], "has no subdomain"),
    ] {
        let error = detected(auto(nodes), &variables).unwrap_err();
        assert!(error.message.contains(complaint), "{error}");
    }
}

fn warning(variables: &[&str]) -> Option<String> {
    let (program, hosts) = (Program::classify("train.py"), vec![Host::named("localhost")]);
    warning_if_alone(&Request { program, hosts, ..Request::default() }, &caller(variables))
}

#[test]
fn exactly_one_host_of_a_platform_warns_of_running_alone() {
    for (platform, name, places) in [
        (FLUX, "FLUX_TASK_RANK", ["0", "1", "2"]),
        (SKYPILOT, "SKYPILOT_NODE_RANK", ["0", "1", "2"]),
        (DSTACK, "DSTACK_NODE_RANK", ["0", "1", "2"]),
        (SAGEMAKER, "SM_CURRENT_HOST", ["algo-1", "algo-2", "algo-3"]),
        (LWS, "LWS_WORKER_INDEX", ["0", "1", "2"]),
        (INDEXED, "JOB_COMPLETION_INDEX", ["0", "1", "2"]),
    ] {
        let warnings = places.map(|place| warning(&[platform, &format!("{name}={place}")]));
        assert_eq!(warnings.iter().flatten().count(), 1, "{platform}");
    }
    for other in ["DSTACK_NODES_NUM=1", "DSTACK_NODES_NUM=many", "LAUNCH_JOB_ID=1"] {
        assert_eq!(warning(&[DSTACK, "DSTACK_NODE_RANK=0", other]), None, "{other}");
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]
    #[test]
    fn any_value_gives_an_error_or_a_place_within_the_job(
        platform in prop::sample::select(vec![FLUX, SKYPILOT, DSTACK, SAGEMAKER, LWS, INDEXED]),
        changed: prop::sample::Index,
        value in r#"[0-4]|[0-9]{1,11}|[\]\["a2,:.@é\n\x1b-]{0,8}"#,
        max in 1..5u32,
    ) {
        let names: Vec<_> = platform.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        let changed = format!("{}={value}", changed.get(&names).0);
        match detected(auto(Some(1..=max)), &[platform, &changed]) {
            Err(error) => prop_assert!(!error.message.contains(char::is_control), "{error}"),
            Ok(Request { supervision, .. }) => if let Some(join) = supervision.join {
                let hosts = *supervision.nodes.unwrap().end();
                prop_assert!(hosts <= max && join.node_rank.is_none_or(|rank| rank < hosts));
                prop_assert_eq!(join.lead, Some(join.node_rank == Some(0)));
                prop_assert!(launch_cluster::hostlist::check_name(&join.host).is_ok());
            },
        }
    }
}
