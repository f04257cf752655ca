//! The plan of a job of roles.

use crate::Workdir;

const FILE: &str = r#"hosts = "n[0-2]:4"
[role.server]
command = ["serve.py", "--port", "${port}"]
num-nodes = 1
nproc-per-node = 1
slots-per-node = 2
service = true
ready = "http:/health"

[role.trainer]
command = ["train.py", "--server", "${server.addr}:${server.port}", "--lr", "0.1"]
env = { PEERS = "${trainer.hosts}", PRICE = "$${a} $5" }
replicas = 2
num-nodes = 1
nproc-per-node = 2
after = ["server"]
"#;

fn workdir(file: impl AsRef<[u8]>) -> Workdir {
    let workdir = Workdir::new();
    workdir.write("launch.toml", file);
    workdir
}

#[test]
fn each_replica_has_its_own_ranks_master_and_devices() {
    let plan = workdir(FILE).plan("");
    assert_eq!(plan.hosts(), "n0 n0 n0 n1 n1");
    assert_eq!(plan.values("ROLE_NAME"), "server trainer trainer trainer trainer");
    assert_eq!(plan.values("RANK"), "0 0 1 0 1");
    assert_eq!(plan.values("WORLD_SIZE"), "1 2 2 2 2");
    assert_eq!(plan.values("REPLICA_GROUP_ID"), "0 0 0 1 1");
    assert_eq!(plan.values("NUM_REPLICA_GROUPS"), "1 2 2 2 2");
    assert_eq!(
        plan.values("MASTER_PORT"),
        "<n0:port1> <n0:port3> <n0:port3> <n1:port1> <n1:port1>"
    );
    let [server, trainer] = [0, 2].map(|rank| &plan.ranks()[rank]["env"]);
    assert_eq!(server["CUDA_VISIBLE_DEVICES"], "<n0:device0>,<n0:device1>");
    assert_eq!(trainer["CUDA_VISIBLE_DEVICES"], "<n0:device2>,<n0:device3>");
    assert_eq!(
        (&trainer["PEERS"], &trainer["PRICE"]),
        (&"<n0:addr>,<n1:addr>".into(), &"${a} $5".into())
    );
    assert_eq!(plan.ranks()[0]["argv"][4], "<n0:port2>");
    assert_eq!(plan.ranks()[4]["argv"][4], "<n0:addr>:<n0:port2>");
    assert_eq!(plan.0["roles"][1]["after"][0], "server");
}

#[test]
fn hosts_that_no_role_needs_are_spares_and_a_scheduler_is_asked_for_as_many_as_they_need() {
    let workdir = workdir(FILE);
    assert_eq!(workdir.plan("--max-restarts 1").0["spares"], serde_json::json!(["n2"]));
    workdir.write("launch.toml", FILE.replace("hosts = \"n[0-2]:4\"", "launcher = 'slurm'"));
    assert_eq!(
        workdir.plan("--nproc-per-node 4").hosts(),
        "<node0> <node0> <node0> <node1> <node1>"
    );
    assert_eq!(workdir.plan("").hosts(), "<node0> <node1> <node1> <node2> <node2>");
}

#[test]
fn a_file_that_is_saved_or_typed_in_another_way_gives_the_same_plan() {
    let workdir = workdir(FILE);
    let plan = |file: &[u8]| {
        workdir.write("launch.toml", file);
        workdir.plan("").0
    };
    let (expected, windows) =
        (plan(FILE.as_bytes()), format!("\u{feff}{}", FILE.replace('\n', "\r\n")));
    assert_eq!(plan(windows.as_bytes()), expected);
    assert_eq!(plan(&Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes))), expected);
    for (from, to) in [
        ("[role.", "[roles."),
        ("[role.server]", "  [ Role . \"server\" ]  # the model"),
        ("num-nodes", "num_nodes"),
        ("num-nodes", "nnodes"),
        ("nproc-per-node = 2", "NPROC_PER_NODE = \"2\""),
        ("service = true", "service = 'yes'"),
        ("[\"server\"]", "'server'"),
        ("[\"serve.py\", \"--port\", \"${port}\"]", "\"serve.py  --port '${ port }'\""),
        ("\"0.1\"]", "\n  0.1,\n]"),
        ("http:/health", "HTTP: /health"),
        (
            "{ PEERS = \"${trainer.hosts}\", PRICE = \"$${a} $5\" }",
            "['PEERS=${trainer.hosts}', 'PRICE=$${a} $5']",
        ),
    ] {
        assert!(FILE.contains(from), "{from}");
        assert_eq!(plan(FILE.replace(from, to).as_bytes()), expected, "{to}");
    }
}

#[test]
fn what_cannot_work_is_refused_before_anything_starts() {
    let workdir = workdir(FILE);
    workdir.refuses(
        "--hosts n0:4",
        "launch.toml:10: replica 1 of role trainer needs 1 host with 2 free slots",
    );
    workdir.refuses("--direct", "a job of roles cannot be used with --direct");
    workdir.refuses("--launcher slurm --mpi", "--mpi cannot be used in a job of roles");
    workdir.refuses("--master-port 29500", "--master-port cannot be used in a job of roles");
    workdir.refuses("--stdin 0", "--stdin RANK cannot be used in a job of roles");
    workdir.refuses("--show trainer.2", "the job has no role trainer.2");
    workdir.refuses("--show trainer true", "the job has no role trainer");
    workdir.write("launch.toml", "[role.a]\ncommand = 'sleep 1'\nwarm = true");
    workdir.refuses("", "launch.toml:1: --warm needs a Python program");
}

#[test]
fn a_program_on_the_command_line_runs_in_place_of_the_roles() {
    assert_eq!(workdir(FILE).plan("--hosts n0:2 true").values("ROLE_NAME"), "- -");
}

#[test]
fn a_port_that_is_probably_not_the_one_meant_gets_a_warning() {
    let warnings = |file: &str| workdir(file).launch("--dry-run").success().stderr;
    assert_eq!(warnings(FILE), "");
    let exits = warnings(&FILE.replace("service = true\nready = \"http:/health\"\n", "\n\n"));
    let expected = "launch.toml:10: role trainer is given the port of server, but starts only when";
    assert!(exits.contains(expected), "{exits}");

    let two_servers = FILE.replace("service = true", "service = true\nreplicas = 2");
    assert!(warnings(&two_servers).contains("hint: ${server.endpoints} lists every replica"));
    let endpoints = two_servers.replace("${server.addr}:${server.port}", "${server.endpoints}");
    assert_eq!(warnings(&endpoints), "");
}
