//! Jobs that are submitted as an Indexed Job.

use std::fs;

use launch_fixtures::{Running, run, wait_until, write};
use serde_json::{Value, json};

use super::{IMAGE, Pods, guide};
use crate::manual::root;

/// It prints the code and the variable that were submitted, and saves on SIGTERM.
const SCRIPT: &str = "import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: (print('saved', flush=True), os._exit(0)))
text = 'attempt {LAUNCH_ATTEMPT} of {LAUNCH_JOB_ID} has {} bytes and {MY_TOKEN}'
print(text.format(os.path.getsize('data'), **os.environ))
time.sleep(1000)
";

impl Pods {
    fn submitting(&self, line: &str) -> std::process::Command {
        let arguments =
            format!("{IMAGE} --template {}/image.yaml", self.cluster.shared().display());
        self.bare(&format!(
            "--launcher kubernetes --submit -N 2 --launcher-args '{arguments}' {line}"
        ))
    }

    fn status(&self, job: &str) -> Value {
        let status = run(&mut self.bare(&format!("status --json {job}"))).success();
        serde_json::from_str(&status.stdout).unwrap()
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        assert_eq!(self.cluster.objects("ml"), [""; 0]);
        assert_eq!(self.admin("-n ml get secrets -o name"), "");
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_job_outlives_its_caller_and_a_deleted_pod_and_stop_leaves_nothing() {
    let pods = Pods::up();
    let project = pods.cluster.shared().join("project");
    fs::create_dir(&project).unwrap();
    fs::copy(pods.cluster.shared().join("image.yaml"), project.join("pod.yaml")).unwrap();
    pods.advertise_gpus("node0 node1", 8);
    let [_, attached, submit, follow, stop] = guide();
    fs::copy(root().join("examples/allreduce.py"), project.join("train.py")).unwrap();
    let outcome = pods.run(pods.bare(&attached).current_dir(&project)).success();
    assert_eq!(outcome.stdout.matches("of 2: the sum is 3").count(), 2, "{outcome}");
    pods.wait_until_idle();

    write(project.join("train.py"), SCRIPT);
    // This takes two Secrets.
    write(project.join("data"), vec![0; 1_500_000]);
    let mut submit = pods.bare(&submit);
    let id = run(submit.current_dir(&project).env("MY_TOKEN", "a secret")).success().stdout;
    let id = id.trim();
    assert_eq!(pods.cluster.processes("login"), []);
    fs::remove_dir_all(project).unwrap();
    pods.use_namespace("default");

    let mut logs = Running::start(&mut pods.bare(&follow));
    let line = |attempt| format!("attempt {attempt} of {id} has 1500000 bytes and a secret");
    logs.wait_for_count(&line(0), 2);
    assert!(!pods.admin("-n ml get jobs,pods,services -o yaml").contains("a secret"));
    pods.admin("-n ml delete pod --wait=false -l batch.kubernetes.io/job-completion-index=1");
    logs.wait_for_count(&line(1), 2);
    let status = pods.status("ft");
    assert_eq!(status["attempts"][0]["outcome"], "host_lost", "{status}");
    assert_eq!(status["ranks"][1]["host"], format!("ft-{id}-1"), "{status}");

    run(&mut pods.bare(&stop)).success();
    pods.assert_nothing_is_left();
    logs.finish().success().says("stopped by launch stop");
    let status = pods.status("ft");
    assert_eq!(
        [&status["exit_code"], &status["attempts"][1]["reason"]],
        [&json!(143), &json!("stop")]
    );
    let last = run(&mut pods.bare("logs --attempt 1 --show 1 ft")).success().stdout;
    assert_eq!(last, format!("[ft-{id}-1:1] {}\n[ft-{id}-1:1] saved\n", line(1)));
    pods.use_namespace("ml");

    let mut submit = pods.submitting("--name fails sh -c");
    run(submit.arg("[ $RANK = 0 ] && exec sleep 1000; echo no data; exit 7")).success();
    run(&mut pods.submitting("--name queued --launcher-args '--gpus 9' true")).success();
    run(&mut pods.submitting("--launcher-args '--template pod.yaml' true"))
        .exits(125)
        .says("the image has no launch")
        .says("COPY launch");
    let status = pods.status("queued");
    assert!(status["queue_reason"].as_str().unwrap().contains("Insufficient nvidia.com/gpu"));
    run(&mut pods.bare("stop queued")).success();
    wait_until("the job to fail", || pods.status("fails")["exit_code"] == 7);
    assert!(run(&mut pods.bare("logs fails")).success().stdout.ends_with(":1] no data\n"));
    pods.assert_nothing_is_left();
}
