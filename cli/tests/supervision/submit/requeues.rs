//! The ways into a new allocation, and what carries over.

use std::fs;

use launch_fixtures::testbed::Backend;
use launch_fixtures::{Running, program, run};
use serde_json::Value;

use super::{Job, WARNING, ends, slurm, together, wait_slowly};
use crate::LAUNCH;
use crate::site::Site;

/// The head looks at this job's limit only every few minutes, so Slurm gets there first.
fn slurm_ends_it_at_its_limit(site: &Site) {
    let job = Job::submit(site, "late", "--checkpoint-signal USR1@15m");
    job.wait_for_attempt(0);
    job.slurm("scontrol update job ID EndTime=now+1");
    job.wait_for_notes("saving 0 after SIGUSR1", 2);
    job.start_again();
    job.wait_for_attempt(1);
    job.touch("done");
    job.ends(0, "cancelled/time_limit succeeded");
    job.ask("logs").says("DUE TO TIME LIMIT");
}

fn without_requeue_the_limit_is_the_end(site: &Site) {
    let mut launch =
        site.launch("--submit --json --name once --num-nodes 2 --launcher-args '-t 9'");
    let job = Job::of(site, "once", launch.arg(program("submit/rank.py")).arg("once"));
    job.wait_for_attempt(0);
    job.slurm("scontrol update job ID EndTime=now+1");
    job.ends(143, "cancelled/time_limit");
    job.ask("logs").says("not requeued: the job has no --requeue");
}

/// Its ranks never exit by themselves either, so they are killed when the time is nearly out.
fn a_job_without_progress_stops_being_requeued(site: &Site) {
    let job = Job::submit(site, "idle", "--progress 'step (\\d+)'");
    job.touch("slow");
    job.wait_for_attempt(0);
    job.near_the_limit();
    job.start_again();
    job.remove("slow");
    job.wait_for_attempt(1);
    job.near_the_limit();
    job.ends(143, "cancelled/time_limit cancelled/time_limit");
    let logs = job.ask("logs").says("killed at the end of the grace period: ranks 0-1");
    logs.says("not requeued: 2 allocations in a row made no progress");
}

fn the_history_and_the_submission_carry_over(site: &Site) {
    let folder = site.path("project");
    fs::create_dir(&folder).unwrap();
    let write = |name, text: &str| fs::write(folder.join(name), text).unwrap();
    write("launch.toml", "max-restarts = 1\nenv-file = 'words.env'\n");
    write("words.env", "WORDS=\"filed ${SECRET}\"\n");
    fs::copy(program("submit/rank.py"), folder.join("rank.py")).unwrap();
    fs::copy(LAUNCH, site.path("launch")).unwrap();
    let (events, path) = (site.path("events"), site.path("kept"));
    let mut launch = site.command(site.path("launch").to_str().unwrap());
    launch.args([
        "--launcher=slurm",
        "--submit",
        "--json",
        "--name=kept",
        "--num-nodes=2",
        "--sync",
    ]);
    launch.args(["--requeue=1", &format!("--checkpoint-signal=TERM@{WARNING}s")]);
    launch.args(["--launcher-args=-t 30 --hold", "--on-event", r#"cat >> "$EVENTS""#, "rank.py"]);
    launch.arg(path).env("SECRET", "hunter2").env("EVENTS", &events).current_dir(&folder);
    let job = Job::of(site, "kept", &mut launch);

    // The secret is neither with Slurm nor in any file but the private one.
    let slurms = site.cluster().state().join("slurm/state");
    let holders = run(site.command("grep").args(["-rl", "hunter2"]).arg(slurms).arg(job.folder()));
    assert_eq!(holders.stdout.trim(), job.folder().join("submission/contents").to_str().unwrap());
    for name in ["launch.toml", "words.env", "rank.py", "../launch"] {
        write(name, "changed since");
    }
    job.slurm("scontrol release ID");
    let following = Running::start(&mut site.bare("logs -f kept"));

    job.wait_for_attempt(0);
    assert_eq!(job.status()["ranks"].as_array().unwrap().len(), 2);
    assert!(job.ask("stacks").success().stdout.contains("rank.py"));
    job.touch("crash");
    job.wait_for_attempt(1);
    job.near_the_limit();
    job.start_again();
    job.wait_for_attempt(2);
    job.ask("restart").success().says("attempt 3 runs");
    job.wait_for_attempt(3);
    job.touch("crash");
    let attempts = "failed cancelled/time_limit cancelled/restart failed";
    let status = job.ends(7, attempts);

    let followed = following.finish().success();
    for attempt in 0..4 {
        let line = format!("up {attempt} filed hunter2\n");
        assert_eq!(followed.stdout.matches(&line).count(), 2, "{followed}");
        assert_eq!(status["attempts"][attempt]["scheduler_job"], *job.slurm_id);
    }
    let record: Value = read_json(&fs::read_to_string(job.folder().join("record.json")).unwrap());
    let report = fs::read_to_string(format!("{}/report.json", record["logs"].as_str().unwrap()));
    assert_eq!(ends(&read_json(&report.unwrap())), attempts);
    let events = fs::read_to_string(events).unwrap();
    let events = Vec::from_iter(events.lines().map(|line| read_json(line)["event"].to_string()));
    assert_eq!(
        events.join(" ").replace('"', ""),
        "start failure restart start requeue start restart start failure end"
    );
}

fn read_json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// Submits a batch script of the user's own, in which `command` starts the ranks.
fn own_script<'a>(site: &'a Site, name: &str, command: &str) -> Job<'a> {
    let rank = program("submit/rank.py");
    let script = format!("#!/bin/sh\n{command} {} {name}\ntouch {name}.after\n", rank.display());
    site.write(&format!("{name}.sh"), &script);
    let options = "--parsable -N2 --ntasks-per-node=1 -t 30 --requeue -o /dev/null";
    let slurm_id = slurm(site, &format!("sbatch {options} {name}.sh"));
    Job { site, name: name.into(), slurm_id }
}

fn it_works_in_a_batch_script(site: &Site) {
    let options = format!("--name own --requeue 1 --checkpoint-signal USR1@{WARNING}s");
    let job = own_script(site, "own", &format!("{LAUNCH} {options}"));
    job.wait_for_attempt(0);
    job.near_the_limit();
    job.start_again();
    job.wait_for_attempt(1);
    assert!(!site.path("own.after").exists());
    job.near_the_limit();
    job.ends(143, "cancelled/time_limit cancelled/time_limit");
    job.ask("logs").says("not requeued: --requeue 1 is used up");
}

fn it_works_in_a_dialect_under_srun(site: &Site) {
    let options = "--requeue 2 --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node1:29400";
    let mut job = own_script(site, "tasks", &format!("exec srun {LAUNCH} torchrun {options}"));
    job.wait_for_notes("up 0", 2);
    let listed = read_json(&run(&mut site.bare("ps --json")).success().stdout);
    let is_head = |record: &&Value| record["scheduler_job"] == *job.slurm_id;
    let id = listed.as_array().unwrap().iter().find(is_head).unwrap()["id"].clone();
    job.slurm("scontrol requeue ID");
    job.start_again();
    job.wait_for_notes("up 1", 2);
    job.slurm("scontrol update job ID EndTime=now+100");
    job.start_again();
    job.wait_for_notes("up 2", 2);
    job.touch("done");
    job.name = id.as_str().unwrap().into();
    job.ends(0, "cancelled/scheduler cancelled/time_limit succeeded");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_job_goes_on_after_slurms_time_limit() {
    let site = Site::up(Backend::Slurm, 2);
    together(
        &site,
        &[
            &slurm_ends_it_at_its_limit,
            &without_requeue_the_limit_is_the_end,
            &a_job_without_progress_stops_being_requeued,
            &the_history_and_the_submission_carry_over,
            &it_works_in_a_batch_script,
            &it_works_in_a_dialect_under_srun,
        ],
    );
    site.assert_idle();
}

/// The site cancels what it preempts, so it is `launch` that requeues.
fn preempted(site: &Site, name: &str, node: &str, grace: u32) {
    let nodes = format!("Nodes={node}");
    slurm(
        site,
        &format!("scontrol create partition={name} {nodes} PreemptMode=CANCEL GraceTime={grace}"),
    );
    let options = format!("--num-nodes 1 --nproc-per-node 2 --launcher-args '-p {name}'");
    let job = Job::submit(site, name, &options);
    job.wait_for_attempt(0);
    slurm(site, &format!("sbatch -p urgent -w {node} --exclusive -o /dev/null --wrap true"));
    job.start_again();
    job.wait_for_attempt(1);
    job.slurm("scancel ID");
    job.ends(143, "cancelled/preempted cancelled/scheduler");
    for note in ["saving 0 after SIGUSR1", "saved 0", "saving 1 after SIGTERM"] {
        assert_eq!(job.notes().matches(note).count(), 2, "{}", job.notes());
    }
}

/// Slurm would find the node down by itself, after `SlurmdTimeout`.
fn fail(site: &Site, node: &str) {
    site.cluster().crash(node);
    slurm(site, &format!("scontrol update node={node} state=down reason=crashed"));
}

fn is_requeued(job: &Job, attempts: &str) {
    job.wait_for_slurm("PENDING");
    wait_slowly("the job to show as queued", || job.status()["state"] == "queued");
    assert_eq!((&*ends(&job.status()), job.requeues()), (attempts, 1), "{}", job.ask("logs"));
    job.ask("stop").success();
    job.ends(143, &format!("{attempts} cancelled/stop"));
}

fn a_node_fails(site: &Site) {
    let job = Job::submit(site, "node", "--hosts node2,node3");
    job.wait_for_attempt(0);
    fail(site, "node3");
    is_requeued(&job, "host_lost/node_failure");
    // The head has not waited for the lost node until Slurm killed it.
    job.ask("logs").says("requeueing: ");
}

/// The spare keeps the job in its allocation, but cannot take the place of the head.
fn nodes_fail_beside_a_spare(site: &Site) {
    let options = "--spares 1 --max-restarts 5 --host-timeout 6s --launcher-args '-x node[0-3]'";
    let job = Job::submit(site, "spare", options);
    job.wait_for_attempt(0);
    fail(site, "node5");
    job.wait_for_attempt(1);
    assert_eq!(job.requeues(), 0);
    fail(site, "node4");
    is_requeued(&job, "host_lost host_lost/node_failure");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_job_goes_on_after_slurm_has_taken_its_nodes() {
    let site = Site::up(Backend::Slurm, 7);
    slurm(&site, "scontrol create partition=urgent Nodes=ALL PriorityTier=10");
    together(
        &site,
        &[
            &|site| preempted(site, "sudden", "node0", 0),
            &|site| preempted(site, "gentle", "node1", 300),
            &a_node_fails,
            &nodes_fail_beside_a_spare,
        ],
    );
}
