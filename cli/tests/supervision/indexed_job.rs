//! `--join auto` in a real Indexed Job, from the manifest in the manual.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use launch_fixtures::testbed::{Cluster, Process, Python};
use launch_fixtures::{Signal, program, run, wait_until, write};
use serde_json::json;

use crate::LAUNCH;
use crate::site::words;

/// The manual's Job, in a namespace of its own.
struct Job<'a> {
    cluster: &'a Cluster,
    namespace: &'a str,
    /// Its pods' working directory.
    folder: PathBuf,
}

impl<'a> Job<'a> {
    fn apply(cluster: &'a Cluster, namespace: &'a str) -> Self {
        let job = Self { cluster, namespace, folder: cluster.shared().join(namespace) };
        for (name, source) in
            [("train.py", "supervision/in_pod.py"), ("allreduce.py", "../../examples/allreduce.py")]
        {
            write(job.folder.join(name), fs::read(program(source)).unwrap());
        }
        write(job.folder.join("launch.toml"), "host-timeout = '10s'\n");
        write(job.folder.join("job.yaml"), manifest(&job.folder));
        job.kubectl(&format!("create namespace {namespace}"));
        job.kubectl(&format!("apply -f {namespace}/job.yaml"));
        job
    }

    #[track_caller]
    fn kubectl(&self, line: &str) -> String {
        let mut command = self.cluster.on("login");
        run(command.args(["kubectl", "-n", self.namespace]).args(words(line))).success().stdout
    }

    /// Waits until the job has run for the `round`th time, and checks what both ranks reported.
    #[track_caller]
    fn assert_sums(&self, round: usize, attempt: u32) {
        let reports = || fs::read_to_string(self.folder.join("reports")).unwrap_or_default();
        wait_until("both ranks' sums", || reports().lines().count() >= 2 * round);
        let mut lines: Vec<_> = reports().lines().skip(2 * (round - 1)).map(String::from).collect();
        lines.sort();
        let expected = |it| format!("train-{it} attempt {attempt} rank {it} of 2: the sum is 3");
        assert_eq!(lines, [0, 1].map(expected));
    }

    /// The first process of the pod with this index.
    fn launch_in_pod(&self, index: u32) -> Process {
        let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
        let is_it = |process: &Process| {
            let proc = PathBuf::from(format!("/proc/{}", process.pid));
            let variables = || fs::read_to_string(proc.join("environ")).unwrap_or_default();
            process.command.starts_with("launch --join auto")
                && identity(&proc.join("cwd")) == identity(&self.folder)
                && variables().split('\0').any(|it| it == format!("JOB_COMPLETION_INDEX={index}"))
        };
        Process::all().find(is_it).expect("the pod is running")
    }

    /// Lets the ranks finish, and gives every pod's index and exit code.
    #[track_caller]
    fn finish(&self) -> Vec<String> {
        write(self.folder.join("finish"), "");
        self.kubectl("wait --for=condition=Complete --timeout=100s job/train");
        let each = "{.spec.hostname} {.status.containerStatuses[0].state.terminated.exitCode},";
        let pods =
            self.kubectl(&format!("get pods -o 'jsonpath={{range .items[*]}}{each}{{end}}'"));
        let mut exits: Vec<_> = pods.split_terminator(',').map(String::from).collect();
        exits.sort();
        exits
    }
}

/// The manifest of `docs/reference/joining.md`. Volumes stand for what the user's image would hold.
fn manifest(folder: &Path) -> String {
    let manual = fs::read_to_string(program("../../docs/reference/joining.md")).unwrap();
    let (manifest, _) = manual.split_once("```yaml\n").unwrap().1.split_once("```").unwrap();
    let python_bin = Python::Newest.bin();
    let python = python_bin.parent().unwrap();
    let (mut volumes, mut mounts) = (String::new(), String::new());
    for (name, outside, inside) in [
        ("launch", Path::new(LAUNCH), Path::new("/usr/bin/launch")),
        ("python", python, Path::new("/usr/local")),
        ("work", folder, Path::new("/work")),
    ] {
        volumes += &format!("\n        - {}", json!({"name": name, "hostPath": {"path": outside}}));
        mounts += &format!("\n            - {}", json!({"name": name, "mountPath": inside}));
    }
    manifest
        .replace("YOUR-IMAGE", "localhost/job:1\n          workingDir: /work")
        .replace("volumes:", &format!("volumes:{volumes}"))
        .replace("volumeMounts:", &format!("volumeMounts:{mounts}"))
}

#[test]
#[ignore = "needs root and the test cluster"]
fn the_manuals_indexed_job_forms_one_job_and_outlives_its_pods() {
    let cluster = Cluster::up(2).with_kubernetes();
    // Both Jobs have one name and one port, and run at the same time.
    let [killed, deleted] = ["killed", "deleted"].map(|name| Job::apply(&cluster, name));
    killed.assert_sums(1, 0);
    deleted.assert_sums(1, 0);

    killed.launch_in_pod(1).signal(Signal::KILL);
    deleted.kubectl("delete pod --wait=false -l batch.kubernetes.io/job-completion-index=0");
    killed.assert_sums(2, 1);
    deleted.assert_sums(2, 0);
    assert_eq!(killed.finish(), ["train-0 0", "train-1 0", "train-1 137"]);
    assert_eq!(deleted.finish(), ["train-0 0", "train-1 0", "train-1 143"]);
}
