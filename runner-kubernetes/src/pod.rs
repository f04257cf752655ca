//! What a pod's status, and the cluster's events, mean for a host.

use launch_runner_core::Error;
use serde_json::Value;

use crate::manifest::HOST_LABEL;

/// A container that waits for one of these would wait for ever.
const BAD_IMAGE: [&str; 4] =
    ["ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"];
const BAD_SETTINGS: [&str; 3] =
    ["CreateContainerConfigError", "CreateContainerError", "RunContainerError"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// No node has room for it, for this reason.
    Unschedulable(String),
    /// It is on its way. The text says how far it has come.
    Starting(String),
    Running,
    /// It has ended, is ending, or cannot start.
    Unusable(Error),
}

pub(crate) fn name(pod: &Value) -> &str {
    text(&pod["metadata"]["name"])
}

pub(crate) fn address(pod: &Value) -> Option<String> {
    pod["status"]["podIP"].as_str().map(str::to_owned)
}

/// The number of the host that it is.
pub(crate) fn number(pod: &Value) -> Option<usize> {
    text(&pod["metadata"]["labels"][HOST_LABEL]).parse().ok()
}

pub(crate) fn state(pod: &Value) -> State {
    if let Some(error) = start_error(pod) {
        return State::Unusable(error);
    }
    if is_ending(pod) {
        let error = Error::cluster(format!("its pod has ended: {}", reason_for_end(pod)));
        return State::Unusable(error.hint("see `kubectl get events`"));
    }
    let scheduled = condition(pod, "PodScheduled");
    if scheduled["status"] == "False" {
        // The rest repeats the same for the nodes on which other pods could be preempted.
        let message = text(&scheduled["message"]).split(" preemption: ").next().unwrap_or_default();
        return State::Unschedulable(message.trim_end_matches(',').to_owned());
    }
    if is_running(pod) {
        return State::Running;
    }
    State::Starting(match condition(pod, "Initialized")["status"] == "False" {
        _ if scheduled.is_null() => "no scheduler has looked at the pod yet".to_owned(),
        true => "the pod's init containers are running".to_owned(),
        false => "the pod is being created, and its image may have to be pulled".to_owned(),
    })
}

/// Why one of its containers cannot start.
pub(crate) fn start_error(pod: &Value) -> Option<Error> {
    items(&pod["status"]["initContainerStatuses"]).chain([main_status(pod)]).find_map(cannot_start)
}

/// Whether its container was running when its node last said, even if it is being deleted.
pub(crate) fn is_running(pod: &Value) -> bool {
    main_status(pod)["state"]["running"].is_object()
}

/// Why the pod's container has stopped, if its node has seen that happen.
pub(crate) fn certain_end(pod: &Value) -> Option<String> {
    let ended = &main_status(pod)["state"]["terminated"];
    (ended.is_object() && ended["reason"] != "ContainerStatusUnknown").then(|| reason_for_end(pod))
}

/// What a warning among the cluster's events says about a host that is not running.
pub(crate) fn state_after(warning: &Value) -> State {
    let message = text(&warning["message"]);
    let is_refused = warning["reason"] == "FailedCreate"
        && !["exceeded quota", "status unknown for quota"].iter().any(|it| message.contains(it));
    if is_refused {
        let error =
            Error::cluster(format!("the cluster refuses the pod: {}", without_pod(message)));
        return State::Unusable(error.hint("give the pod what it lacks in a --template"));
    }
    State::Starting(without_pod(message).to_owned())
}

/// Each try of the Job controller has a new name for the pod, which would make each message new.
fn without_pod(message: &str) -> &str {
    message.split_once(" is forbidden: ").map_or(message, |(_, reason)| reason)
}

fn cannot_start(container: &Value) -> Option<Error> {
    let (waiting, ended) = (&container["state"]["waiting"], &container["state"]["terminated"]);
    let reason = text(&waiting["reason"]);
    let (what, state, hint) = if BAD_IMAGE.contains(&reason) {
        let hint =
            "check the image's name; for a private one, put imagePullSecrets in a --template";
        (format!("cannot get the image {}", text(&container["image"])), waiting, hint)
    } else if BAD_SETTINGS.contains(&reason) {
        ("cannot create the container".to_owned(), waiting, "correct the template")
    } else if ended["reason"] == "StartError" {
        ("cannot start the container".to_owned(), ended, "check that the image has /bin/sh")
    } else {
        return None;
    };
    Some(Error::cluster(format!("{what}: {}", text(&state["message"]))).hint(hint))
}

fn is_ending(pod: &Value) -> bool {
    // The cluster marks the pods of a node that does not answer, and only the node would have
    // changed the second condition.
    let has_lost_node = condition(pod, "Ready")["status"] == "False"
        && condition(pod, "ContainersReady")["status"] == "True"
        && pod["spec"]["readinessGates"].is_null();
    has_lost_node
        || !pod["metadata"]["deletionTimestamp"].is_null()
        || matches!(text(&pod["status"]["phase"]), "Failed" | "Succeeded")
        || main_status(pod)["state"]["terminated"].is_object()
}

fn reason_for_end(pod: &Value) -> String {
    let given = [&condition(pod, "DisruptionTarget")["message"], &pod["status"]["message"]];
    if let Some(message) = given.into_iter().find_map(Value::as_str) {
        return message.to_owned();
    }
    if !pod["metadata"]["deletionTimestamp"].is_null() {
        return "it was deleted".to_owned();
    }
    let mut containers =
        [main_status(pod)].into_iter().chain(items(&pod["status"]["initContainerStatuses"]));
    let ended = containers.find(|container| container["state"]["terminated"].is_object());
    ended.map_or("its node does not answer".to_owned(), |container| {
        let ended = &container["state"]["terminated"];
        let (name, reason) = (text(&container["name"]), text(&ended["reason"]));
        format!("the container {name} exited with code {} ({reason})", ended["exitCode"])
    })
}

/// The status of the container that we run commands in. The cluster may have added others.
fn main_status(pod: &Value) -> &Value {
    let name = &pod["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"];
    let mut statuses = items(&pod["status"]["containerStatuses"]);
    statuses.find(|status| status["name"] == *name).unwrap_or(&Value::Null)
}

/// A condition of a pod or a Job, or null.
pub(crate) fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    items(&object["status"]["conditions"]).find(|it| it["type"] == kind).unwrap_or(&Value::Null)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(container: Value, conditions: &[(&str, &str)]) -> Value {
        let conditions =
            conditions.iter().map(|(kind, status)| json!({"type": kind, "status": status}));
        json!({
            "metadata": {"annotations": {"kubectl.kubernetes.io/default-container": "train"}},
            "status": {
                "conditions": conditions.collect::<Value>(),
                "containerStatuses": [
                    {"name": "injected", "state": {"running": {}}},
                    {"name": "train", "state": container},
                ],
            },
        })
    }

    #[test]
    fn a_pod_whose_node_is_lost_is_unusable_but_may_still_be_running() {
        let running = json!({"running": {}});
        let lost = pod(running.clone(), &[("Ready", "False"), ("ContainersReady", "True")]);
        assert!(matches!(state(&lost), State::Unusable(_)));
        assert_eq!(certain_end(&lost), None);
        let unready = pod(running, &[("Ready", "False"), ("ContainersReady", "False")]);
        assert_eq!(state(&unready), State::Running);
    }

    #[test]
    fn only_an_exit_that_the_node_has_seen_is_certain() {
        let ended = |reason| pod(json!({"terminated": {"reason": reason, "exitCode": 137}}), &[]);
        let reason = "the container train exited with code 137 (OOMKilled)";
        assert_eq!(certain_end(&ended("OOMKilled")).as_deref(), Some(reason));
        assert_eq!(certain_end(&ended("ContainerStatusUnknown")), None);
    }
}
