//! The verdict on a hang, and the slow rank.
//!
//! `HANG_TRIALS=10` plants every fault 10 times, and makes twice as many healthy runs.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use launch_fixtures::testbed::{Backend, Python};
use launch_fixtures::{Running, program, run, run_within, wait_until};
use serde_json::Value;

use crate::site::{Site, report};

/// Each fault of `stuck.py`, and what the sentence about its rank has.
const FAULTS: [(&str, &[&str]); 10] = [
    ("subgroup", &["never entered all_reduce 6 of the group of ranks ", "`load_shard`"]),
    ("skip", &["entered broadcast as collective 11, but ranks ", " entered all_reduce"]),
    ("larger", &["entered all_reduce 11 with shape [200, 10], but ranks "]),
    ("exit", &["exited with code 0 while its peers still needed it"]),
    ("sleep", &["never entered all_reduce 11; it is in `load_shard` (stuck.py:"]),
    ("gil", &["never entered all_reduce 11; it is in `hold_the_gil` (stuck.py:"]),
    ("stop", &["is stopped"]),
    ("kernel", &["is stuck in the kernel", "never entered all_reduce 11"]),
    ("smaller", &["entered a"]),
    ("type", &["entered all_reduce 11 with type Double, but ranks "]),
];
/// Without `HANG_TRIALS`, only the first few are planted.
const SAMPLED_FAULTS: usize = 4;
const SLOW: &str = " slow: ";

fn trials() -> Option<usize> {
    std::env::var("HANG_TRIALS").ok().map(|count| count.parse().unwrap())
}

fn random_rank() -> u64 {
    RandomState::new().hash_one(0) % 4
}

/// Two ranks on each of two hosts, with one of `faults` for each attempt.
fn stuck(site: &Site, options: &str, faults: &[String]) -> std::process::Command {
    let mut launch =
        site.launch(&format!("--hosts node0:2,node1:2 --progress ^progress --json {options}"));
    launch.env("PATH", site.cluster().path_with([Python::Torch.bin()]));
    launch.arg(program("supervision/stuck.py")).args(faults);
    launch
}

#[test]
#[ignore = "needs root and the test cluster"]
fn the_pytorch_rank_with_a_planted_fault_is_named() {
    let site = Site::up(Backend::Ssh, 2);
    let kinds = if trials().is_some() { &FAULTS[..] } else { &FAULTS[..SAMPLED_FAULTS] };
    let mut misses = Vec::new();
    for _ in 0..trials().unwrap_or(1) {
        let ranks: Vec<_> = kinds.iter().map(|_| random_rank()).collect();
        let faults = kinds.iter().zip(&ranks).map(|((kind, _), rank)| format!("{kind}:{rank}"));
        let faults: Vec<_> = faults.collect();
        let options = format!(
            "--warm --hang-timeout 3 --restart-backoff 0 --max-restarts {}",
            kinds.len() - 1
        );
        let outcome = run_within(&mut stuck(&site, &options, &faults), Duration::from_secs(900));
        let report = report(&outcome);
        for (at, (_, words)) in kinds.iter().enumerate() {
            let (attempt, rank) = (&report["attempts"][at], ranks[at]);
            let culprit = &attempt["culprit"];
            let problem = culprit["problem"].as_str().unwrap_or_default();
            println!("{}: rank {} {problem}", faults[at], culprit["rank"]);
            let is_named = culprit["rank"] == rank
                && culprit["host"] == format!("node{}", rank / 2)
                && words.iter().all(|it| problem.contains(it));
            if !is_named || attempt["exit_code"] == 0 {
                misses.push(format!("{}: {attempt}", faults[at]));
            }
        }
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
    site.assert_idle();
}

/// Lets the ranks finish, and checks that they succeeded with no verdict.
fn finish(site: &Site, job: Running) -> String {
    site.write("done", "");
    let outcome = job.finish().success();
    std::fs::remove_file(site.path("done")).unwrap();
    assert_eq!(report(&outcome)["attempts"][0]["verdict"], Value::Null);
    outcome.stderr
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_rank_twice_as_slow_gets_one_warning() {
    let site = Site::up(Backend::Ssh, 2);
    for _ in 0..trials().unwrap_or(1) {
        let rank = random_rank();
        let mut job = Running::start(&mut stuck(&site, "", &[format!("slow:{rank}")]));
        job.wait_for(SLOW);
        let said = finish(&site, job);
        println!("slow:{rank}: {}", said.lines().find(|it| it.contains(SLOW)).unwrap());
        assert!(said.contains(&format!("rank {rank} on node{} is slow: ", rank / 2)), "{said}");
        assert_eq!(said.matches(SLOW).count(), 1, "{said}");
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn uneven_steps_and_a_long_checkpoint_get_no_verdict_and_no_warning() {
    let site = Site::up(Backend::Ssh, 2);
    for _ in 0..trials().map_or(1, |count| 2 * count) {
        let mut job = Running::start(&mut stuck(&site, "--hang-timeout 1m", &["healthy:0".into()]));
        // These take longer than a slow rank needs to get its warning.
        job.wait_for_count("[node0:0] progress: a step", 140);
        let said = finish(&site, job);
        assert!(!said.contains("warning:") && !said.contains("WorkerServer"), "{said}");
        assert!(!said.contains("BUFFER_SIZE") && said.contains("goodput "), "{said}");
    }
}

/// A package that has PyTorch's names, and in which `server` is the body of `_WorkerServer`.
fn write_stand_in(site: &Site, server: &str) {
    let native = format!(
        "import socket, threading\nclass _C:\n class _distributed_c10d:\n  \
         def _WorkerServer(path):\n   {server}\n\
         def junk(listener):\n while True:\n  client = listener.accept()[0]\n  \
         client.recv(999)\n  client.sendall(b'HTTP/1.1 200 OK\\r\\n\\r\\n[junk')\n  client.close()\n"
    );
    site.write("torch/__init__.py", &native);
    site.write(
        "torch/distributed/distributed_c10d.py",
        "import inspect\n\
         def _new_process_group_helper(group_size, group_rank, global_ranks_in_group, group_name):\n \
         return 'joined'\n",
    );
    site.write(
        "train.py",
        "import os, time, torch.distributed.distributed_c10d as dist\n\
         rank = int(os.environ['RANK'])\n\
         def astray(): time.sleep(1000)\n\
         print(dist._new_process_group_helper(2, rank, [], '0'))\n\
         astray() if rank else time.sleep(1000)\n",
    );
}

/// Runs `train.py` in two ranks. They go silent once `wait` has returned.
fn hang(site: &Site, wait: impl FnOnce(&mut Running)) -> Value {
    let script =
        "(until [ -e all-up ]; do echo starting; sleep 0.1; done) & exec python3 -u train.py";
    let mut launch = site.launch("--name stuck --nproc-per-node 2 --hang-timeout 2 --json sh -c");
    let mut job = Running::start(launch.arg(script).env("PATH", std::env::var_os("PATH").unwrap()));
    wait(&mut job);
    site.write("all-up", "");
    report(&job.finish().exits(124))["attempts"][0].take()
}

#[test]
fn without_the_private_api_or_with_junk_there_are_stacks() {
    let serves_junk = "s = socket.socket(socket.AF_UNIX); s.bind(path); s.listen(); \
        threading.Thread(target=junk, args=[s], daemon=True).start(); print('serving')";
    for (server, line) in [("raise AttributeError", "] joined"), (serves_junk, "] serving")] {
        let site = Site::here();
        write_stand_in(&site, server);
        let attempt = hang(&site, |job| {
            job.wait_for_count(line, 2);
            job.wait_for_count("] joined", 2);
        });
        assert_eq!((&attempt["verdict"], &attempt["culprit"]), (&Value::Null, &Value::Null));
        assert!(attempt["stacks"][1]["stack"].as_str().unwrap().contains("astray"), "{attempt}");
    }
}

#[test]
fn a_stopped_rank_of_any_program_is_the_culprit() {
    let site = Site::here();
    site.write(
        "train.py",
        "import os, signal, time\n\
         if os.environ['RANK'] == '1':\n \
         open('stopping', 'w').close(); os.kill(os.getpid(), signal.SIGSTOP)\n\
         time.sleep(1000)\n",
    );
    let attempt = hang(&site, |_| {
        wait_until("the stop", || site.path("stopping").exists());
        wait_until("a verdict", || {
            let stacks = run(&mut site.bare("stacks stuck")).success().stdout;
            stacks.contains("rank 1 on localhost is stopped")
        });
    });
    assert_eq!(
        (&attempt["culprit"]["rank"], &attempt["culprit"]["code"]),
        (&1.into(), &124.into())
    );
    assert!(attempt["verdict"].as_str().unwrap().starts_with("rank 1 on localhost is stopped"));
}

#[test]
fn the_size_of_the_record_is_set_unless_the_user_has() {
    let site = Site::here();
    let script = "echo $TORCH_FR_BUFFER_SIZE/$TORCH_NCCL_TRACE_BUFFER_SIZE";
    let sizes =
        |options: &str| run(site.launch(options).args(["sh", "-c", script])).success().stdout;
    assert_eq!(sizes("--hang-timeout 1m"), "256/\n");
    assert_eq!(sizes("--hang-timeout 1m --env TORCH_NCCL_TRACE_BUFFER_SIZE=9"), "/9\n");
    assert_eq!(sizes(""), "/\n");
}
