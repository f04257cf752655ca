//! The `kubernetes` backend on a real cluster of two nodes.

mod faults;
mod starting;
mod submitted;

use std::fs;
use std::path::Path;
use std::process::Command;

use launch_fixtures::testbed::{Cluster, Process, Python};
use launch_fixtures::{Outcome, Running, program, wait_until};
use serde_json::json;

use crate::LAUNCH;
use crate::manual::Page;
use crate::site::words;

const MANUAL: &str = include_str!("../../../docs/reference/kubernetes.md");
const IMAGE: &str = "--image localhost/job:1";

/// The arguments of the guide's commands, with the name of the test image filled in.
fn guide() -> [String; 5] {
    let steps = Page::read("docs/guides/kubernetes.md").steps();
    steps.map(|step| step.arguments().replace("--image IMAGE", IMAGE))
}

/// A cluster whose user has only the manual's rights, in the namespace `ml`.
struct Pods {
    cluster: Cluster,
}

impl Pods {
    fn up() -> Self {
        let this = Self { cluster: Cluster::up(2).with_kubernetes() };
        this.admin("create namespace ml");
        this.admin("-n ml create serviceaccount user");
        let mut blocks = MANUAL.split("```").filter_map(|block| block.strip_prefix("yaml"));
        let role = blocks.find(|block| block.contains("kind: Role")).unwrap();
        this.cluster.kubectl(&["-n", "ml", "create", "-f", "-"], role).success();
        this.admin("-n ml create rolebinding launch --role launch --serviceaccount ml:user");
        this.use_namespace("ml");

        // Mounting `launch` at its own path saves sending a large debug build to every pod.
        let (shared, programs) = (this.cluster.shared(), program(""));
        let folders = [&shared, Path::new(LAUNCH), &programs];
        this.write_template("pod.yaml", &folders.map(|path| (path, path)));
        let python = Python::Torch.bin().with_file_name("");
        this.write_template("torch.yaml", &[(&python, &python)]);
        // This stands in for an image that has `launch` and a Python on its PATH.
        let image = [(Path::new(LAUNCH), "/usr/bin/launch"), (&python, "/usr/local")];
        this.write_template("image.yaml", &image.map(|(path, inside)| (path, Path::new(inside))));
        this
    }

    /// Writes the user's kubeconfig.
    fn use_namespace(&self, namespace: &str) {
        let authority = self.cluster.state().join("kubernetes/pki/ca.crt");
        let server =
            json!({"server": "https://10.77.0.1:6443", "certificate-authority": authority});
        let token = self.admin("-n ml create token user");
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "own",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "user", "user": {"token": token.trim()}}],
            "contexts": [
                {"name": "own", "context": {"cluster": "test", "user": "user", "namespace": namespace}},
            ],
        });
        fs::write(self.cluster.home().join("user.conf"), config.to_string()).unwrap();
    }

    /// Each of `paths` is one of this machine, and where the pod has it.
    fn write_template(&self, name: &str, paths: &[(&Path, &Path)]) {
        let (mut mounts, mut volumes) = (String::new(), String::new());
        for (number, (path, inside)) in paths.iter().enumerate() {
            let (path, inside) = (path.display(), inside.display());
            mounts += &format!("        - {{name: v{number}, mountPath: '{inside}'}}\n");
            volumes += &format!("    - {{name: v{number}, hostPath: {{path: '{path}'}}}}\n");
        }
        let text = format!(
            "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n    - name: train\n      \
             volumeMounts:\n{mounts}  volumes:\n{volumes}"
        );
        fs::write(self.cluster.shared().join(name), text).unwrap();
    }

    #[track_caller]
    fn admin(&self, line: &str) -> String {
        let words = words(line);
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        self.cluster.kubectl(&words, "").success().stdout
    }

    /// `launch` with the words of `line`, as the user.
    fn bare(&self, line: &str) -> Command {
        let mut command = self.cluster.on("login");
        command.arg(LAUNCH).args(words(line));
        command.env("KUBECONFIG", self.cluster.home().join("user.conf"));
        command
    }

    /// The same on two pods, which have the shared folder.
    fn launch(&self, line: &str) -> Command {
        self.bare(&format!(
            "--launcher kubernetes --launcher-args '{IMAGE} --template pod.yaml' -N 2 {line}"
        ))
    }

    /// The names of the pods that run, by the numbers of their hosts.
    fn names(&self) -> Vec<String> {
        let names = self.admin("-n ml get pods --field-selector status.phase=Running -o name");
        names.lines().map(|name| name.trim_start_matches("pod/").to_owned()).collect()
    }

    fn advertise_gpus(&self, nodes: &str, count: u32) {
        let change = json!({"status": {"capacity": {"nvidia.com/gpu": count}}});
        self.admin(&format!("patch node {nodes} --subresource status --type merge -p '{change}'"));
    }

    fn node_of(&self, pod: &str) -> String {
        self.admin(&format!("-n ml get pod {pod} -o jsonpath={{.spec.nodeName}}"))
    }

    fn processes_in(&self, pod: &str) -> Vec<Process> {
        let all = self.cluster.pod_processes().into_iter();
        all.filter(|(name, _)| name == pod).map(|(_, process)| process).collect()
    }

    /// Waits for `job`, after which nothing of it may be left.
    #[track_caller]
    fn finish(&self, job: Running) -> Outcome {
        let outcome = job.finish();
        assert_eq!(self.cluster.objects("ml"), [""; 0], "{outcome}");
        outcome
    }

    #[track_caller]
    fn run(&self, command: &mut Command) -> Outcome {
        self.finish(Running::start(command))
    }

    #[track_caller]
    fn wait_until_idle(&self) {
        wait_until("every pod to end", || self.cluster.pod_processes().is_empty());
        wait_until("kubectl to end", || self.cluster.processes("login").is_empty());
    }
}
