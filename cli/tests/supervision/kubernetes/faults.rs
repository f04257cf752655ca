//! Every way in which a job or a pod can end.

use std::fs;

use launch_fixtures::testbed::Process;
use launch_fixtures::{Running, Signal, program, run, wait_until};

use super::Pods;
use crate::site::report;

/// Writes its attempt's number to a shared file all the time, and takes a moment to save on SIGTERM.
const COUNTS: &str = r#"
    trap 'sleep 0.3; echo $LAUNCH_ATTEMPT >>attempts; echo saved $LAUNCH_ATTEMPT; exit 0' TERM
    echo attempt $LAUNCH_ATTEMPT runs
    until [ -e finish ]; do echo $LAUNCH_ATTEMPT >>attempts; sleep 0.1; done"#;

impl Pods {
    fn family(&self, options: &str) -> Running {
        let mut launch =
            self.launch(&format!("--nproc-per-node 2 --grace 1 --stdin all {options}"));
        let mut job = Running::start(launch.arg(program("supervision/family.sh")));
        job.wait_for_count("] up", 4);
        job
    }

    fn counting(&self, options: &str) -> Running {
        let options = format!("--json --max-restarts 9 --restart-backoff 0 {options} sh -c");
        let mut job = Running::start(self.launch(&options).arg(COUNTS));
        job.wait_for_count("attempt 0 runs", 2);
        job
    }

    /// Ends a [`counting`](Self::counting) job, and gives its attempts.
    fn finish_counting(&self, job: Running) -> Vec<serde_json::Value> {
        let [finish, attempts] = ["finish", "attempts"].map(|it| self.cluster.shared().join(it));
        fs::write(&finish, "").unwrap();
        let outcome = self.finish(job).success();
        let written = fs::read_to_string(&attempts).unwrap();
        let written: Vec<u32> = written.lines().map(|line| line.parse().unwrap()).collect();
        assert!(written.is_sorted(), "two attempts ran at once: {outcome}");
        [finish, attempts].into_iter().try_for_each(fs::remove_file).unwrap();
        report(&outcome)["attempts"].as_array().unwrap().clone()
    }

    /// The guardian and the worker in `pod`.
    fn agent_in(&self, pod: &str) -> [Process; 2] {
        let mut agent = self.processes_in(pod);
        agent.retain(|it| it.command.split(' ').nth(1) == Some("--launch-agent"));
        let worker = agent.iter().find(|it| agent.iter().any(|up| up.pid == it.parent)).unwrap();
        [agent.iter().find(|it| it.pid == worker.parent).unwrap().clone(), worker.clone()]
    }

    fn children_of(&self, job: &Running) -> Vec<Process> {
        let all = self.cluster.processes("login").into_iter();
        all.filter(|it| it.parent == job.pid()).collect()
    }
}

/// The pod in which `rank` of `attempt` runs.
fn pod_of(job: &Running, attempt: u32, rank: u32) -> String {
    let (stdout, ending) = (job.stdout(), format!(":{rank}] attempt {attempt} runs"));
    stdout.lines().find_map(|line| line.strip_suffix(&ending)).unwrap()[1..].to_owned()
}

#[test]
#[ignore = "needs root and the test cluster"]
fn nothing_is_left_however_a_job_ends() {
    let pods = Pods::up();
    let end = |code: i32, fault: &dyn Fn(&mut Running)| {
        let mut job = pods.family("");
        fault(&mut job);
        let outcome = pods.finish(job).exits(code);
        assert_eq!(pods.cluster.pod_processes(), [], "{outcome}");
        pods.wait_until_idle();
    };
    end(0, &|job| job.write("exit 0\n"));
    end(7, &|job| job.write("[ $RANK = 3 ] && exit 7; wait\n"));
    end(139, &|job| job.write("[ $RANK = 3 ] && kill -SEGV $$; wait\n"));
    for (signal, code) in [(Signal::INT, 130), (Signal::TERM, 143), (Signal::HUP, 129)] {
        end(code, &|job| job.signal(signal));
    }
    for process in [0, 1] {
        end(125, &|_| pods.agent_in(&pods.names()[1])[process].signal(Signal::KILL));
    }
    end(125, &|job| {
        let children = pods.children_of(job);
        children.iter().find(|it| it.name == "kubectl").unwrap().signal(Signal::KILL);
    });

    // The user has meanwhile switched to a namespace in which the pods are not.
    let job = pods.family("");
    pods.use_namespace("default");
    job.signal(Signal::KILL);
    pods.wait_until_idle();
    assert_eq!(pods.cluster.objects("ml"), [""; 0]);
    pods.use_namespace("ml");

    let job = pods.family("--host-timeout 5");
    let pod = &pods.names()[1];
    pods.cluster.crash(&pods.node_of(pod));
    pods.finish(job).exits(125).says(&format!("{pod}: the host has not answered for 5s"));
    pods.wait_until_idle();
}

#[test]
#[ignore = "needs root and the test cluster"]
fn lost_pods_are_replaced_and_abandoned_ones_go_by_themselves() {
    let pods = Pods::up();

    // This is what a loss of power does to the caller's processes. The pods take 90 s to go, and
    // the rest of the test uses that time.
    let mut launch = pods.launch("--launcher-args '-n default' sh -c 'echo up; exec sleep 1000'");
    let mut abandoned = Running::start(launch.env_remove("KUBECONFIG"));
    abandoned.wait_for_count("] up", 2);
    abandoned.signal(Signal::STOP);
    pods.children_of(&abandoned).iter().for_each(|child| child.signal(Signal::KILL));
    abandoned.signal(Signal::KILL);

    // No restart waits for a lease here, or the test would pass its deadline.
    let mut job = pods.counting("--name job --host-timeout 10m");
    let deleted = pod_of(&job, 0, 1);
    pods.admin(&format!("-n ml delete pod {deleted} --wait=false"));
    job.wait_for_count("attempt 1 runs", 2);
    job.wait_for_count("saved 0", 2);
    assert_eq!(pod_of(&job, 1, 0), pod_of(&job, 0, 0));
    assert_ne!(pod_of(&job, 1, 1), deleted);

    let evicted = pod_of(&job, 1, 0);
    let eviction = format!(
        r#"{{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {{"name": "{evicted}"}}}}"#
    );
    let path = format!("/api/v1/namespaces/ml/pods/{evicted}/eviction");
    pods.cluster.kubectl(&["create", "--raw", &path, "-f", "-"], &eviction).success();
    job.wait_for_count("attempt 2 runs", 2);
    job.wait_for_count("saved 1", 2);

    // The kernel ends all of a container along with its first process, as when it is out of memory.
    let killed = pod_of(&job, 2, 1);
    let first = pods.processes_in(&killed).into_iter().find(|it| it.command.contains("find()"));
    first.unwrap().signal(Signal::KILL);
    job.wait_for_count("attempt 3 runs", 2);
    job.wait_for(&format!("{killed} has stopped: the container train exited with code 137"));

    let kept = pod_of(&job, 3, 1);
    let agent = pods.agent_in(&kept);
    for signal in [Signal::STOP, Signal::KILL] {
        agent.iter().rev().for_each(|process| process.signal(signal));
    }
    job.wait_for_count("attempt 4 runs", 2);
    run(&mut pods.bare("restart job")).success();
    job.wait_for_count("attempt 5 runs", 2);
    assert_eq!(pod_of(&job, 5, 1), kept);
    let attempts = pods.finish_counting(job);
    assert!(
        attempts[0]["error"]["message"].as_str().unwrap().starts_with(&deleted),
        "{attempts:?}"
    );
    assert!(attempts.iter().all(|attempt| attempt["unconfirmed"] == serde_json::json!([])));

    wait_until("the abandoned pods to go", || {
        pods.cluster.pod_processes().is_empty() && pods.cluster.objects("default").is_empty()
    });
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_spare_takes_the_place_of_a_pod_whose_node_is_cut_off() {
    let pods = Pods::up();
    // The first two pods take one GPU on each node, and the spare the one that is added later.
    pods.advertise_gpus("node0 node1", 1);
    let mut job = pods.counting("--launcher-args '--gpus 1' --spares 1 --host-timeout 5 --grace 1");
    let active = pods.names();
    pods.advertise_gpus("node0", 2);
    wait_until("the spare", || pods.names().len() == 3);
    let spare = pods.names().into_iter().find(|pod| !active.contains(pod)).unwrap();
    pods.cluster.cut("node1");
    job.wait_for_count("attempt 1 runs", 2);
    assert!([0, 1].map(|rank| pod_of(&job, 1, rank)).contains(&spare));
    pods.cluster.mend("node1");
    pods.finish_counting(job);
    pods.wait_until_idle();
}
