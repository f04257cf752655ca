//! The manifests of a submitted job: an Indexed Job, its Service and its Secrets.

use std::ffi::OsString;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use launch_runner_core::Error;
use launch_runner_core::submit::{REPLACE_ME, Submission};
use serde_json::{Value, json};

use crate::manifest::{JOB_LABEL, Pod};

/// Holds the Job's name, on the Job and on its pods.
pub(crate) const NAME_LABEL: &str = "launch/submitted";

/// A Secret holds at most 1 MiB.
const BYTES_PER_SECRET: usize = 1000 << 10;
const CONTENTS_FOLDER: &str = "/.launch-job";
/// With the job's id and a pod's number, a host name then fits 63 characters.
const MAX_NAME_BYTES: usize = 16;
/// How long the cluster keeps a job that has ended, if no command of `launch` collects it first.
const SECONDS_KEPT: u32 = 7 * 24 * 60 * 60;
/// The exit code of a container that was killed, as for its memory.
const KILLED: u8 = 137;

pub(crate) struct IndexedJob<'a> {
    pub name: String,
    id: &'a str,
    submission: &'a Submission,
}

impl<'a> IndexedJob<'a> {
    pub fn new(id: &'a str, submission: &'a Submission) -> Self {
        Self { name: format!("{}-{id}", prefix(submission.name.as_deref())), id, submission }
    }

    /// The DNS name of the first pod.
    pub fn first_pod(&self) -> String {
        format!("{0}-0.{0}", self.name)
    }

    pub fn job(&self, pod: &Pod) -> Result<Value, Error> {
        let Submission { job, replacements, .. } = self.submission;
        let text = |word: &OsString| {
            let text =
                word.to_str().ok_or_else(|| Error::usage(format!("{word:?} is not UTF-8")))?;
            // Kubernetes would expand `$(NAME)`.
            Ok(text.replace('$', "$$"))
        };
        let words = [&job.program].into_iter().chain(&job.args).map(text);
        let mut command = words.collect::<Result<Vec<_>, Error>>()?;
        command.extend((0..self.parts().count()).map(|part| format!("{CONTENTS_FOLDER}/{part}")));

        let mut template = pod.template();
        template["metadata"]["labels"][NAME_LABEL] = self.name.as_str().into();
        let spec = &mut template["spec"];
        spec["subdomain"] = self.name.as_str().into();
        if spec["hostNetwork"] == true && spec["dnsPolicy"].is_null() {
            spec["dnsPolicy"] = "ClusterFirstWithHostNet".into();
        }
        let sources = (0..self.parts().count()).map(|part| {
            let items = json!([{"key": "contents", "path": part.to_string()}]);
            json!({"secret": {"name": self.secret_name(part), "items": items}})
        });
        let sources = json!({"sources": sources.collect::<Value>()});
        push(&mut spec["volumes"], json!({"name": "launch-job", "projected": sources}));
        let container = &mut spec["containers"][0];
        container["command"] = command.into();
        push(
            &mut container["volumeMounts"],
            json!({"name": "launch-job", "mountPath": CONTENTS_FOLDER}),
        );
        let token = json!({"secretKeyRef": {"name": self.name, "key": "token"}});
        push(&mut container["env"], json!({"name": "LAUNCH_TOKEN", "valueFrom": token}));
        push(&mut container["env"], json!({"name": "XDG_STATE_HOME", "value": "/.launch/state"}));

        let to_replace =
            if *replacements > 0 { vec![REPLACE_ME, KILLED] } else { vec![REPLACE_ME] };
        let is_final =
            json!({"containerName": container["name"], "operator": "NotIn", "values": to_replace});
        Ok(json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": self.name, "labels": template["metadata"]["labels"]},
            "spec": {
                "completionMode": "Indexed",
                "completions": job.host_count(),
                "parallelism": job.host_count(),
                "backoffLimitPerIndex": replacements,
                "maxFailedIndexes": 0,
                "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": is_final}]},
                // A pod that is still pending when the job ends would otherwise wait for it for ever.
                "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
                "ttlSecondsAfterFinished": SECONDS_KEPT,
                "template": template,
            },
        }))
    }

    /// The objects that the cluster deletes along with the Job whose uid is `owner`. `encode` gives
    /// the text for a Secret's bytes.
    pub fn dependents(&self, owner: &str, token: &[u8], encode: fn(&[u8]) -> String) -> Vec<Value> {
        let metadata = |name: &str| {
            let owner =
                json!({"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": owner});
            json!({"name": name, "labels": {JOB_LABEL: self.id}, "ownerReferences": [owner]})
        };
        let secrets = self.parts().enumerate().map(|(part, bytes)| {
            let mut data = json!({"contents": encode(bytes)});
            if part == 0 {
                data["token"] = encode(token).into();
            }
            let metadata = metadata(&self.secret_name(part));
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": true, "data": data})
        });
        // A headless Service gives each pod a DNS name.
        let spec = json!({
            "clusterIP": "None", "publishNotReadyAddresses": true, "selector": {NAME_LABEL: self.name},
        });
        let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata(&self.name), "spec": spec});
        secrets.chain([service]).collect()
    }

    /// There is always a first, which also holds the token.
    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let contents = self.submission.contents.as_slice();
        contents.chunks(BYTES_PER_SECRET).chain(contents.is_empty().then_some(contents))
    }

    fn secret_name(&self, part: usize) -> String {
        if part == 0 { self.name.clone() } else { format!("{}-{part}", self.name) }
    }
}

pub(crate) fn base64(bytes: &[u8]) -> String {
    STANDARD.encode(bytes)
}

/// As much of `name` as the name of a Service allows.
fn prefix(name: Option<&str>) -> String {
    let name = name.unwrap_or_default().to_ascii_lowercase();
    let name = name.trim_start_matches(|it: char| !it.is_ascii_lowercase());
    let words = name.split(|it: char| !it.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut prefix = words.collect::<Vec<_>>().join("-");
    prefix.truncate(MAX_NAME_BYTES);
    if prefix.is_empty() { "launch".to_owned() } else { prefix.trim_end_matches('-').to_owned() }
}

/// [`Pod`] has checked that each of these is a list or absent.
fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 256, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn any_name_gives_a_dns_label(name in ".{0,30}|[A-Za-z0-9_. -]{0,30}") {
            let prefix = prefix(Some(&name));
            let is_plain = |it: u8| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-';
            prop_assert!(prefix.len() <= MAX_NAME_BYTES && prefix.bytes().all(is_plain));
            prop_assert!(prefix.as_bytes()[0].is_ascii_lowercase() && !prefix.ends_with('-'));
        }
    }

    #[test]
    fn a_name_stays_recognisable() {
        assert_eq!(prefix(Some("Llama_3 ft")), "llama-3-ft");
    }
}
