//! Jobs of several roles: their order, their ends, and what the user is shown.

mod examples;
mod replicas;

use std::fs;

use launch_fixtures::testbed::{Backend, Cluster};
use launch_fixtures::{Outcome, Running, program, run, wait_until};
use serde_json::Value;

use crate::site::{Site, report};

/// Runs the roles of `file`, and checks that nothing is left.
#[track_caller]
fn run_roles(site: &Site, options: &str, file: &str) -> Outcome {
    site.write("launch.toml", file);
    let outcome = run(&mut site.launch(options));
    site.assert_idle();
    outcome
}

/// A server that is given `argument`, and a trainer that calls it for as long as it can.
fn server_and_trainer(argument: &str, server_keys: &str) -> String {
    let (server, client) = (program("roles/server.py"), program("roles/client.py"));
    format!(
        "[role.server]\ncommand = [{server:?}, '${{port}}', {argument}]\nnum-nodes = 1\n\
         nproc-per-node = 1\nservice = true\n{server_keys}\n\
         [role.trainer]\ncommand = [{client:?}, '${{server.addr}}:${{server.port}}']\n\
         after = ['server']\n"
    )
}

fn a_failing_server_is_named(site: &Site) {
    let job = |argument, keys| {
        fs::remove_file(site.path("client-failed")).unwrap_or_default();
        run_roles(site, "--json --hosts node0:1,node1:1", &server_and_trainer(argument, keys))
    };
    let culprit =
        |outcome: &Outcome| report(outcome)["attempts"][0]["culprit"]["replica"]["role"].clone();

    let crashed = job("'crash'", "ready = 'http:/health'").exits(1);
    assert_eq!(culprit(&crashed), "server", "{crashed}");
    crashed.says("error: rank 0 of server on ").says("rank 0 of trainer failed after it");

    let exited = job("'exit'", "ready = 'port'").exits(1);
    assert_eq!(culprit(&exited), "server", "{exited}");
    exited.says("exited with code 0, but should keep running");

    let ignored = job("'crash'", "ready = 'log:^listen'\non-failure = 'ignore'").exits(1);
    assert_eq!(culprit(&ignored), "server", "{ignored}");
    ignored.says("as a result, rank 0 of trainer on ");

    let unready = job("", "ready = 'cmd:exit 3'\nready-timeout = '1s'").exits(124);
    assert!(!unready.stderr.contains("trainer"), "{unready}");
    unready.says("was not ready within 1s (the check's command ").says("ready-timeout");
}

#[test]
fn a_server_that_crashes_exits_or_never_gets_ready_is_named() {
    a_failing_server_is_named(&Site::here());
}

#[test]
fn roles_start_in_order_and_stop_in_reverse() {
    let service = |name: &str, keys: &str| {
        format!(
            "[role.{name}]\nbeside = 'work'\nservice = true\nready = 'cmd:grep -q {name}.up log'\n{keys}\n\
             command = ['sh', '-c', 'trap \"echo {name} down >>log; exit\" TERM; echo {name} up >>log; sleep 99 & wait']\n"
        )
    };
    let file = [
        "[role.work]\ncommand = ['sh', '-c', 'echo work >>log']\nafter = ['proxy', 'data']\n",
        &service("proxy", "after = ['store']"),
        &service("store", "after = ['data']"),
        // What it leaves behind must be gone before the next role starts.
        "[role.data]\nbeside = 'work'\ncommand = ['bash', '-c', '''
         setsid sh -c 'trap \"echo leftover down >>log; exit\" TERM; touch there; sleep 99 & wait' &
         until [ -e there ]; do sleep 0.01; done; echo data >>log''']\n",
    ];
    let site = Site::here();
    run_roles(&site, "", &file.concat()).success();
    let log = fs::read_to_string(site.path("log")).unwrap();
    let expected =
        ["data", "leftover down", "store up", "proxy up", "work", "proxy down", "store down"];
    assert_eq!(Vec::from_iter(log.lines()), expected);
}

#[test]
fn a_role_has_its_own_folder_set_up_and_variables_and_is_checked_before_any_starts() {
    let site = Site::here();
    site.write("sub/bin/tool", "#!/bin/sh\necho ${PWD##*/} $A $B $C\n");
    let file = "setup = 'export A=job B=job'\n[role.first]\ncommand = ['sh', '-c', 'echo $A $B $C; touch ran']\n\
                [role.second]\ncommand = 'tool'\nbeside = 'first'\nafter = 'first'\ncwd = 'sub'\n\
                setup = 'export B=role PATH=$PWD/bin:$PATH'\nenv.C = 'own'";
    let broken = run_roles(&site, "", &file.replace("'tool'", "'absent'")).exits(127);
    broken.says("role second on localhost: absent is not on the PATH");
    assert!(!site.path("ran").exists());
    let lines = "[localhost:first:0] job job\n[localhost:second:0] sub job role own\n";
    assert_eq!(run_roles(&site, "", file).success().stdout, lines);
}

#[test]
fn services_alone_run_until_they_are_stopped_and_can_be_looked_at_by_role() {
    let site = Site::here();
    let role = |name| {
        format!("[role.{name}]\nservice = true\ncommand = ['sh', '-c', 'echo up; exec sleep 99']\n")
    };
    site.write("launch.toml", &(role("a") + "nproc-per-node = 1\n" + &role("b") + "replicas = 2"));
    run(&mut site.launch("--detach --name pair --nproc-per-node 5")).success();
    let logs = |show: &str| run(&mut site.bare(&format!("logs pair --show {show}")));
    wait_until("all to be up", || logs("all").sorted_lines().len() == 5);
    assert_eq!(logs("a,b.1:1").sorted_lines(), ["[localhost:a:0] up", "[localhost:b.1:1] up"]);
    assert_eq!(logs("1").sorted_lines(), ["[localhost:b.0:1] up", "[localhost:b.1:1] up"]);
    logs("c").exits(2).says("has no role c");

    let status: Value =
        serde_json::from_str(&run(&mut site.bare("status pair --json")).stdout).unwrap();
    let row = |it: &Value| {
        format!("{} {} {} {}", it["rank"], it["role"], it["replica"], it["replica_rank"])
    };
    let rows = Vec::from_iter(status["ranks"].as_array().unwrap().iter().map(row));
    assert_eq!(
        rows,
        ["0 \"a\" null 0", "1 \"b\" 0 0", "2 \"b\" 0 1", "3 \"b\" 1 0", "4 \"b\" 1 1"]
    );

    run(&mut site.bare("restart pair")).success();
    wait_until("all to be up again", || logs("all").sorted_lines().len() == 10);
    run(&mut site.bare("stop pair")).success();
    site.assert_idle();
}

#[test]
fn a_checkpoint_signal_does_not_kill_a_service() {
    let site = Site::here();
    let file = "[role.work]\nafter = 'server'\n\
                command = ['sh', '-c', 'trap \"echo saved; exit\" USR1; echo up; while :; do sleep 0.05; done']\n\
                [role.server]\ncommand = 'sleep 99'\nbeside = 'work'\nservice = true";
    site.write("launch.toml", file);
    let mut job = Running::start(&mut site.launch(""));
    job.wait_for("up");
    job.signal(rustix::process::Signal::USR1);
    assert!(job.finish().success().stdout.ends_with("saved\n"));
}

/// Prints what a rank knows of itself, after the server has got ready.
const PAIR: &str = "[role.server]\nnum-nodes = 1\nnproc-per-node = 1\nservice = true\nready = 'log:up'\n\
    command = ['sh', '-c', 'echo up; exec sleep 99']\n\
    [role.trainer]\nafter = 'server'\ncommand = ['sh', '-c', 'echo $RANK/$WORLD_SIZE ${server.addr}']\n";

fn expected_of_pair(cluster: &Cluster) -> Vec<String> {
    let line =
        |(rank, host)| format!("[{host}:trainer:{rank}] {rank}/3 {}", cluster.address("node0"));
    (0..).zip(["node0", "node1", "node1"]).map(line).collect()
}

#[test]
#[ignore = "needs root and the test cluster"]
fn roles_run_on_every_backend_and_as_a_joined_job() {
    let mut site = Site::up(Backend::Slurm, 2);
    let expected = expected_of_pair(site.cluster());
    for backend in Backend::ALL {
        site = site.through(backend);
        let outcome = run_roles(&site, "--show trainer --hosts node0:2,node1:2", PAIR).success();
        assert_eq!(outcome.sorted_lines(), expected, "{backend:?}");
    }
    let exec =
        "--launcher exec --launcher-args 'ssh {host}' --show trainer --hosts node0:2,node1:2";
    assert_eq!(run(&mut site.bare(exec)).success().sorted_lines(), expected);

    let mut srun = site.command("srun");
    srun.args([
        "-N2",
        "--ntasks-per-node=1",
        crate::LAUNCH,
        "--show=trainer",
        "--nproc-per-node=2",
    ]);
    assert_eq!(run(&mut srun).success().sorted_lines(), expected);

    let submit = "--launcher slurm --submit --name pair --num-nodes 2 --nproc-per-node 2";
    run(&mut site.bare(submit)).success();
    let logs = run(&mut site.bare("logs -f pair --show trainer")).success();
    assert_eq!(logs.sorted_lines(), expected);

    for backend in [Backend::Ssh, Backend::Slurm] {
        site = site.through(backend);
        a_failing_server_is_named(&site);
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn two_roles_on_one_host_see_separate_devices_of_slurms_grant() {
    let site = Site::Cluster(Cluster::up(1).with_slurm_gpus(4), Backend::Slurm);
    // Another job has the first device, so this one's are the node's second to fourth.
    let mut other =
        Running::start(site.command("srun").args(["--gpus=1", "sh", "-c", "echo up; cat"]));
    other.wait_for("up");
    let command = "command = ['sh', '-c', 'echo $CUDA_VISIBLE_DEVICES $(cat /dev/nvidia0 2>&1)']";
    site.write(
        "launch.toml",
        &format!("[role.a]\n{command}\nnproc-per-node = 1\n[role.b]\n{command}"),
    );
    let outcome =
        run(&mut site.launch("--num-nodes 1 --launcher-args=--gpus-per-node=3")).success();
    let line =
        |label, mask| format!("[node0:{label}] {mask} cat: /dev/nvidia0: Operation not permitted");
    assert_eq!(outcome.sorted_lines(), [line("a:0", "0"), line("b:0", "1,2"), line("b:1", "1,2")]);
    other.close_stdin();
    other.finish().success();
}
