//! The command lines and manifests, and the conformance suite on a real cluster.

use insta::assert_snapshot;
use launch_fixtures::conformance::{self, Suite};
use launch_fixtures::run;
use launch_fixtures::snapshot::{job_with, options};
use launch_fixtures::testbed::Cluster;
use launch_runner_kubernetes::*;

/// A job of two pods that have not been created yet.
fn unplaced(launcher_args: &[&str]) -> Job {
    let mut job = job_with(launcher_args);
    job.placement = Placement::Anywhere { nodes: 2, slots: Some(2) };
    job
}

#[test]
fn common_jobs() {
    assert_snapshot!(launch_fixtures::snapshot::common_jobs(&Kubernetes::default()));
}

#[test]
fn a_manifest() {
    let job = unplaced(&["--image", "registry.example/train:1", "--gpus", "8"]);
    assert_snapshot!(Kubernetes::default().manifests(&job).unwrap()[1]);
}

#[test]
fn a_manifest_holds_nothing_of_what_the_job_runs() {
    let plain = unplaced(&["--image=i"]);
    let other = plain.clone().args(["--key", "secret"]).env("TOKEN", "secret").cwd("/secret");
    let runner = Kubernetes::default();
    assert_eq!(runner.manifests(&other), runner.manifests(&plain));
}

#[test]
fn other_options_are_kubectls() {
    let job = unplaced(&["-n", "ml", "--image=i", "--gpus", "amd.com/gpu=4", "--context=a b"]);
    assert_snapshot!(options(&Kubernetes::default(), &job), @r#"
    kubectl -n ml "--context=a b" exec -i job/launch-j1-0 -- /bin/sh -c
    kubectl -n ml "--context=a b" exec -i job/launch-j1-1 -- /bin/sh -c
    "#);
}

#[test]
fn bad_arguments_are_refused() {
    let cases: [&[&str]; 6] = [
        &[],
        &["--image", "--gpus", "8"],
        &["--image=i", "--gpus=all"],
        &["--image=i", "--namespace"],
        &["--image=i", "delete"],
        &["--image=i", "--token=abc"],
    ];
    let refusals = cases.map(|words| options(&Kubernetes::default(), &unplaced(words)));
    assert_snapshot!(refusals.concat());
}

#[test]
#[ignore = "needs root and the test cluster"]
fn conforms() {
    let check = || {
        let folder = std::env::current_dir().unwrap();
        let pod = serde_json::json!({"apiVersion": "v1", "kind": "Pod", "spec": {
            "containers": [{"name": "job", "volumeMounts": [{"name": "shared", "mountPath": folder}]}],
            "volumes": [{"name": "shared", "hostPath": {"path": folder}}],
        }});
        let template = folder.join("pod.json");
        std::fs::write(&template, pod.to_string()).unwrap();
        let arguments = ["--image=localhost/job:1", "--template", template.to_str().unwrap()];
        let runner = Kubernetes::default();
        let ran = Suite::new(&runner).folder(folder).launcher_args(arguments).supervised().run();
        assert!(ran.contains(&"released hosts") && ran.contains(&"lost connection"), "{ran:?}");
    };
    let Some(cluster) = conformance::from_login(|| Cluster::up(2).with_kubernetes(), check) else {
        return;
    };
    // The last case has killed `launch`, so its pods are being deleted now. The cluster would delete
    // them too, but only after a minute and a half.
    let kubectl = |line: &str| run(cluster.on("login").arg("kubectl").args(line.split(' ')));
    kubectl("wait --for=delete --timeout=45s jobs,pods --all");
    assert_eq!(kubectl("get all --output=name").success().stdout, "service/kubernetes\n");
}

#[test]
fn a_submission_shows_nothing_of_its_contents() {
    let mut job = unplaced(&["--image=i", "--context=test", "--namespace=ml"]);
    (job.program, job.args) = ("launch".into(), vec!["--run".into()]);
    let mut submission = launch_runner_core::submit::Submission::new(job);
    (submission.name, submission.replacements) = (Some("Fine tune".into()), 3);
    submission.contents = b"secret".to_vec();
    let plan = Kubernetes::default().plan_submission(&submission).unwrap();
    assert_snapshot!(format!("{}\n{}", plan.command, plan.script));
}
