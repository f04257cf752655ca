//! What kubectl's messages mean.

use std::process::ExitStatus;

use launch_runner_core::{Error, Remark};

pub(crate) const INSTALL_HINT: &str = "install kubectl, and check that `kubectl get pods` works";
pub(crate) const RIGHTS_HINT: &str = "choose a namespace with --launcher-args '--namespace NAME'; \
    there you need create, delete, get, list and watch on jobs and pods, and create on pods/exec; \
    --submit also needs get on pods/log, and create and delete on services and secrets";
const CONNECTION_HINT: &str = "check that `kubectl get pods` works with the same options";

/// The error for a run of kubectl that has failed.
pub(crate) fn failure(stderr: &str, status: ExitStatus) -> Error {
    // Each object that cannot be created has a line of its own, and the first tells enough.
    let is_message = |line: &&str| !is_log_line(line) && !line.starts_with("Warning:");
    let line = stderr.lines().map(str::trim).filter(is_message).find(|line| !line.is_empty());
    let line = line.map(|line| line.trim_start_matches("error: "));
    let message = format!("kubectl: {}", line.map_or_else(|| status.to_string(), str::to_owned));
    let has = |texts: &[&str]| texts.iter().any(|text| message.contains(text));
    if has(&["unknown flag", "unknown shorthand flag"]) {
        Error::usage(message)
            .hint("use --image, --gpus, --template, and what `kubectl options` lists")
    } else if has(&["(BadRequest)", "(Invalid)", " is invalid", "error validating data"]) {
        Error::usage(message).hint("correct the template; --dry-run shows the manifests")
    } else if has(&["cannot create resource", "cannot list resource", "cannot watch resource"]) {
        Error::cluster(message).hint(RIGHTS_HINT)
    } else {
        Error::cluster(message).hint(CONNECTION_HINT)
    }
}

/// Lines such as `E0131 10:00:00.000000 12 memcache.go:265] ...` repeat the message that follows.
fn is_log_line(line: &str) -> bool {
    matches!(line.as_bytes(), [b'E' | b'W' | b'I', b'0' | b'1', _, _, _, b' ', ..])
}

/// What a line of `kubectl exec` means.
pub(crate) fn classify(line: &str) -> Remark {
    let unreachable = |hint: &str| Remark::Unreachable { host: None, hint: hint.to_owned() };
    let has = |texts: &[&str]| texts.iter().any(|text| line.contains(text));
    if line.starts_with("Error from server (Forbidden)") {
        unreachable(RIGHTS_HINT)
    } else if has(&["Error from server (NotFound)", "container not found", "a completed pod"]) {
        unreachable("the pod has ended; with --max-restarts it is replaced")
    } else if has(&["error dialing backend"]) {
        unreachable("the API server cannot reach the pod's node: see `kubectl get nodes`")
    } else if line == "command terminated with exit code 137" {
        unreachable("the pod was killed, as when it runs out of memory: see `kubectl get events`")
    } else if line.starts_with("Unable to connect to the server") {
        unreachable(CONNECTION_HINT)
    } else {
        Remark::Other
    }
}
