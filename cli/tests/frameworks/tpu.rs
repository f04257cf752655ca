use std::fs;
use std::net::TcpListener;
use std::path::Path;

use launch_fixtures::testbed::Cluster;
use launch_fixtures::{Outcome, Running, program, run, write};
use serde_json::Value;

use crate::metadata::Service;
use crate::{LAUNCH, echo, stand_in_devices, turn_at_tpu_ports};

const TOPOLOGY: [&str; 6] = [
    "CLOUD_TPU_TASK_ID",
    "TPU_VISIBLE_CHIPS",
    "TPU_PROCESS_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
    "TPU_PROCESS_PORT",
    "TPU_PROCESS_ADDRESSES",
];
const ONE_HOST: &str = "ACCELERATOR_TYPE: 'v4-8'\nTPU_PROCESS_BOUNDS: '1,1,1'\n\
                        TPU_CHIPS_PER_PROCESS_BOUNDS: '2,2,1'\nWORKER_ID: '0'\n";
const FOUR_PORTS: &str = "localhost:8476,localhost:8477,localhost:8478,localhost:8479";

fn add_chips(root: &Path, count: u32) {
    for number in 0..count {
        let folder = root.join(format!("sys/bus/pci/devices/0000:00:0{number}.0"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("vendor"), "0x1ae0\n").unwrap();
        fs::write(folder.join("device"), "0x005e\n").unwrap();
    }
}

fn echo_topology(more: &str) -> [String; 3] {
    echo(&format!("${}{more}", TOPOLOGY.join(" $")))
}

/// Runs a job on this machine's stand-in chips.
fn run_on_chips(service: &Service, chips: u32, flags: &str) -> Outcome {
    let _turn = turn_at_tpu_ports();
    let home = tempfile::tempdir().unwrap();
    add_chips(home.path(), chips);
    let flags = format!("--prefix= --env=GCE_METADATA_HOST={} {flags}", service.address);
    run(service.launch(home.path(), &flags).args(echo_topology("")))
}

#[test]
fn each_slice_gives_its_processes_their_places() {
    let service = Service::start(&[404], "");
    let home = tempfile::tempdir().unwrap();
    let pod = |count: u32| (0..count).rev().map(|it| format!("192.0.2.{it}")).collect::<Vec<_>>();
    // The type, the bounds of hosts and of chips, the workers, and the last process's values.
    for (kind, hosts, chips, workers, expected) in [
        ("v2-8", "", "", 1, "3 3 2,2,1 1,1,1 8479"),
        ("v2-128", "", "", 16, "63 3 8,8,1 1,1,1 8479"),
        ("v3-64", "1,1,8", "1,1,1", 8, "31 3 4,8,1 1,1,1 8479"),
        ("v4-64", "1,2,4", "2,2,1", 8, "31 3 2,4,4 1,1,1 8479"),
        ("v5litepod-1", "1,1,1", "1,1,1", 1, "0 0 1,1,1 1,1,1 8476"),
        ("v5p-16", "1,1,2", "2,2,1", 2, "7 3 2,2,2 1,1,1 8479"),
        ("v6e-8", "1,1,1", "2,4,1", 1, "7 7 2,4,1 1,1,1 8483"),
        ("v6e-32", "2,4,1", "2,2,1", 8, "31 3 4,8,1 1,1,1 8479"),
        ("tpu7x-16", "1,1,2", "2,2,1", 2, "15 7 2,2,2,2 1,1,1 8483"),
    ] {
        let flags = "--discover=tpu --framework=xla --dry-run --json true";
        let mut command = service.launch(home.path(), flags);
        command.env("TPU_SKIP_MDS_QUERY", "1").env("TPU_ACCELERATOR_TYPE", kind);
        command.env("TPU_HOST_BOUNDS", hosts).env("TPU_CHIPS_PER_HOST_BOUNDS", chips);
        command.env("TPU_WORKER_HOSTNAMES", pod(workers).join(",")).env("TPU_WORKER_ID", "0");
        let plan: Value = serde_json::from_str(&run(&mut command).success().stdout).unwrap();
        let ranks = plan["ranks"].as_array().unwrap();
        let env = &ranks.last().unwrap()["env"];
        let [values @ .., addresses] = TOPOLOGY.map(|name| env[name].as_str().unwrap());
        assert_eq!(values.join(" "), expected, "{kind}");
        let last = if workers == 1 { "localhost" } else { "192.0.2.0" };
        assert!(addresses.ends_with(&format!("{last}:{}", values[4])), "{kind}: {addresses}");
        assert_eq!(addresses.split(',').count(), ranks.len(), "{kind}");
        assert_eq!(env.get("MASTER_ADDR").is_some(), workers == 1, "{kind}");
    }
    assert_eq!(service.requests(), [""; 0]);
}

#[test]
fn a_dry_run_of_many_hosts_lists_all_of_their_addresses_only_in_json() {
    let (service, home) = (Service::start(&[200], ONE_HOST), tempfile::tempdir().unwrap());
    let dry_run = |flags: &str| {
        let flags = format!("--framework=xla --dry-run {flags} true");
        run(&mut service.launch(home.path(), &flags)).success().stdout
    };
    let text = dry_run("--hosts=node[0-4095]:1");
    assert!(text.contains(",<node15:addr>:8476,...\n"), "{text}");
    assert!(dry_run("--hosts=node[0-15]:1").contains(",<node15:addr>:8476\n"));
    assert!(dry_run("--hosts=node[0-19]:1 --json").contains(",<node19:addr>:8476\""));
}

#[test]
fn one_host_runs_a_process_on_each_chip() {
    let service = Service::start(&[200], ONE_HOST);
    let expected =
        [0, 1, 2, 3].map(|it| format!("{it} {it} 2,2,1 1,1,1 {} {FOUR_PORTS}", 8476 + it));
    for flags in ["--framework=xla", "--framework=xla --discover=tpu", "--framework=jax"] {
        assert_eq!(run_on_chips(&service, 4, flags).success().sorted_lines(), expected, "{flags}");
    }
    assert!(service.requests().iter().all(|request| request.contains("metadata-flavor: google")));
}

#[test]
fn one_process_needs_no_slice() {
    let outcome =
        run_on_chips(&Service::start(&[404], ""), 4, "--framework=xla --nproc-per-node=1");
    assert_eq!(outcome.success().stdout, "0 0 1,1,1 1,1,1 8476 localhost:8476\n");
}

#[test]
fn a_lone_torch_rank_is_left_to_spawn_a_process_for_each_chip() {
    let (service, home) = (Service::start(&[404], ""), tempfile::tempdir().unwrap());
    add_chips(home.path(), 4);
    for (ranks, expected) in [(1, "spawns\n"), (2, "in place\nin place\n")] {
        let mut command =
            service.launch(home.path(), &format!("--prefix= --nproc-per-node={ranks}"));
        let tell = r#"[ -n "$TORCHELASTIC_RUN_ID" ] && echo in place || echo spawns"#;
        assert_eq!(run(command.args(["sh", "-c", tell])).success().stdout, expected);
    }
}

#[test]
fn the_users_values_stay_unless_they_describe_the_whole_host() {
    let service = Service::start(&[200], ONE_HOST);
    let own = "--framework=xla --env=TPU_PROCESS_BOUNDS=1,2,1 --env=TPU_PROCESS_ADDRESSES=mine";
    let expected = ["0 0 1,2,1 1,1,1 8476 mine", "1 1 1,2,1 1,1,1 8477 mine"];
    assert_eq!(run_on_chips(&service, 4, own).success().sorted_lines(), expected);

    let per_host = "--framework=xla --env=TPU_SKIP_MDS_QUERY=1 --env=TPU_ACCELERATOR_TYPE=v4-8 \
        --env=TPU_PROCESS_BOUNDS=1,1,1 --env=TPU_CHIPS_PER_PROCESS_BOUNDS=2,2,1 --env=CLOUD_TPU_TASK_ID=0";
    let outcome = run_on_chips(&service, 4, per_host).success();
    assert_eq!(outcome.sorted_lines()[3], format!("3 3 2,2,1 1,1,1 8479 {FOUR_PORTS}"));
}

#[test]
fn a_job_that_does_not_fill_the_slice_is_refused() {
    let service = Service::start(&[200], ONE_HOST);
    run_on_chips(&service, 4, "--framework=xla --nproc-per-node=2")
        .exits(125)
        .says("the v4-8 slice has bounds 2,2,1, which take 4 processes");
    run_on_chips(&service, 2, "--framework=xla --discover=tpu")
        .exits(125)
        .says("cannot run 4 processes on 2 TPU chips");
}

#[test]
fn a_port_of_the_runtime_that_is_in_use_is_named() {
    let (service, home) = (Service::start(&[200], ONE_HOST), tempfile::tempdir().unwrap());
    add_chips(home.path(), 4);
    let _turn = turn_at_tpu_ports();
    let _holder = TcpListener::bind("127.0.0.1:8478").unwrap();
    run(&mut service.launch(home.path(), "--framework=xla true")).exits(125).says("port 8478");
}

#[test]
fn only_a_host_with_chips_asks_the_service() {
    let service = Service::start(&[200], ONE_HOST);
    run_on_chips(&service, 0, "--framework=xla --nproc-per-node=4").exits(125).says("no TPU chips");
    run_on_chips(&service, 0, "--framework=jax --nproc-per-node=2").success();
    run_on_chips(&service, 4, "--framework=torch").success();
    run_on_chips(&service, 0, "--framework=xla --nproc-per-node=4 --dry-run").success();
    assert_eq!(service.requests(), [""; 0]);
}

#[test]
fn the_slice_is_shown_after_a_retry_and_without_a_proxy() {
    let (service, proxy) = (Service::start(&[503, 200], ONE_HOST), Service::start(&[502], ""));
    let home = tempfile::tempdir().unwrap();
    let mut command = service.launch(home.path(), "hosts --discover=tpu");
    for name in ["http_proxy", "HTTP_PROXY", "ALL_PROXY"] {
        command.env(name, format!("http://{}", proxy.address));
    }
    let outcome = run(&mut command).success();
    let slice = "type:    v4-8 (TPU v4)\nchips:   4 (2x2x1)\ncores:   8\nworkers: 1";
    assert!(outcome.stdout.contains(slice), "{outcome}");
    assert_eq!(proxy.requests(), [""; 0]);
}

#[test]
fn each_fault_of_the_service_is_a_clear_error() {
    for (statuses, tpu_env, expected) in [
        (&[404], ONE_HOST.to_owned(), "it answered 404\nhint: this may not be a TPU VM"),
        (&[500], ONE_HOST.to_owned(), "it answered 500 (3 tries)"),
        (&[200], ONE_HOST.replace("v4-8", "h100-8"), "unknown TPU accelerator type \"h100-8\""),
        (&[200], ONE_HOST.replace("2,2,1", "2x2"), "malformed TPU mesh"),
    ] {
        // The head meets the fault under --discover, and the host's agent otherwise.
        for flags in ["--discover=tpu", "--framework=xla"] {
            let outcome = run_on_chips(&Service::start(statuses, &tpu_env), 4, flags);
            assert_eq!(outcome.exits(125).says(expected).says("hint: ").stdout, "");
        }
    }
}

#[test]
fn a_service_that_stalls_is_given_up() {
    let (service, home) = (Service::start(&[0], ""), tempfile::tempdir().unwrap());
    let outcome = run(&mut service.launch(home.path(), "hosts --discover=tpu")).exits(125);
    outcome.says(&format!("tpu-env from the metadata service at {}: timed out", service.address));
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_pod_of_four_hosts_runs_from_any_of_its_workers() {
    let cluster = Cluster::up(4);
    add_chips(&cluster.shared(), 4);
    let nodes = ["node2", "node0", "node3", "node1"];
    let workers = nodes.map(|node| cluster.address(node).to_string());
    // Each host has a loopback of its own, and there a service that knows which worker it is.
    let service = "127.0.0.1:8080";
    let serve = |(id, node): (usize, &&str)| {
        let mut server = cluster.on(node);
        server.arg("python3").arg(program("tpu/metadata.py")).args([service, &id.to_string()]);
        Running::start(server.args(&workers))
    };
    let mut servers: Vec<Running> = nodes.iter().enumerate().map(serve).collect();
    for server in &mut servers {
        server.wait_for("ready");
    }
    let job = |flags: &str, command: [String; 3]| {
        let mut job = cluster.on("node3");
        job.env("GCE_METADATA_HOST", service).env("TPU_WORKER_ID", "2").args([LAUNCH, "--prefix="]);
        job.arg(format!("--env=GCE_METADATA_HOST={service}"));
        job.arg(stand_in_devices(&cluster));
        run(job.args(flags.split_whitespace()).args(command))
    };

    let ports = |worker| (8476..8480).map(move |port| format!("{worker}:{port}"));
    let addresses = workers.iter().flat_map(ports).collect::<Vec<_>>().join(",");
    let line = |task: usize| {
        let (chip, node) = (task % 4, nodes[task / 4]);
        format!("{task} {chip} 4,4,1 1,1,1 {} {addresses} {node} {chip}/4 id unset", 8476 + chip)
    };
    let mut expected: Vec<String> = (0..16).map(line).collect();
    expected.sort();
    let more = " $(hostname) $PJRT_LOCAL_PROCESS_RANK/$PJRT_LOCAL_PROCESS_COUNT \
                ${TORCHELASTIC_RUN_ID:+id} ${MASTER_ADDR-unset}";
    // A host's place in the slice is its own, in whatever order the hosts are named.
    for hosts in ["--discover=tpu", "--hosts=node[0-3]"] {
        let outcome = job(&format!("{hosts} --framework=xla"), echo_topology(more)).success();
        assert_eq!(outcome.sorted_lines(), expected, "{hosts}");
    }

    let given = job("--discover=tpu --framework=xla --master-addr=node1", echo("$MASTER_ADDR"));
    assert_eq!(given.success().stdout, "node1\n".repeat(16));
    let unset = echo("$RANK$TPU_VISIBLE_CHIPS$TPU_WORKER_ID$TORCHELASTIC_RUN_ID$MASTER_ADDR");
    let spawners = job("--discover=tpu --nproc-per-node=1", unset);
    assert_eq!(spawners.success().sorted_lines(), ["0", "1", "2", "3"]);
    let part = job("--hosts=node[0-1] --framework=xla", echo("ran")).exits(125);
    part.says("take 16 processes on 4 hosts, but the job has 8 on 2");
    let twins = "--hosts=node0,node1 --framework=xla --env=TPU_SKIP_MDS_QUERY=1 \
        --env=TPU_ACCELERATOR_TYPE=v4-16 --env=TPU_HOST_BOUNDS=1,1,2 --env=TPU_WORKER_ID=0 \
        --env=TPU_CHIPS_PER_HOST_BOUNDS=2,2,1 --env=TPU_WORKER_HOSTNAMES=node0,node1";
    let twins = job(twins, echo("ran")).exits(125).says("is TPU worker 0, and so is node0");
    assert_eq!(twins.stdout, "");

    let devices = stand_in_devices(&cluster).replace("--env=", "");
    write(
        cluster.shared().join("launch.toml"),
        format!("env = ['{devices}', 'GCE_METADATA_HOST={service}']"),
    );
    for script in ["train.py", "spawns.py"] {
        write(cluster.shared().join(script), "print('started')");
    }
    let guide = include_str!("../../../docs/guides/tpu.md").lines();
    let printed = guide.filter_map(|line| line.strip_prefix("launch ")).map(|line| {
        let mut shell = cluster.on("node3");
        shell.env("GCE_METADATA_HOST", service).args([
            "sh",
            "-c",
            &format!("\"$0\" {line}"),
            LAUNCH,
        ]);
        let output = run(&mut shell).success().stdout;
        (output.matches("started").count(), output.contains(&workers[0]))
    });
    assert_eq!(Vec::from_iter(printed), [(0, true), (16, true), (4, true), (4, true)]);
}
