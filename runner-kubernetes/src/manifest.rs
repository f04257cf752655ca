//! The Job of each host, from the user's template and arguments.
//!
//! A manifest holds nothing of what the job runs. The program, its arguments and its variables all
//! come later, through `kubectl exec`.

use launch_runner_core::Error;
use serde_json::{Map, Value, json};

use crate::arguments::Arguments;

pub(crate) const JOB_LABEL: &str = "launch/job";
pub(crate) const HOST_LABEL: &str = "launch/host";

/// Every command that is run in a pod starts with this. It leaves its process id for [`MAIN`], and
/// finds a place for `launch` where the image has no home folder that can be written to.
pub(crate) const PRELUDE: &str = r#"true >/.launch/process.$$; mkdir -p "${XDG_CACHE_HOME:-$HOME/.cache}/launch" 2>/dev/null || export XDG_CACHE_HOME=/.launch/cache"#;

/// The container's own process. It exits once nothing of ours has run for a minute, so that the
/// cluster deletes the Job even if the caller's machine has lost power. When the pod is evicted, it
/// passes SIGTERM on and waits, so that the ranks can save their work.
const MAIN: &str = r#"find() { p=; for f in /.launch/process.*; do [ -d "/proc/${f##*.}" ] && p="$p ${f##*.}"; done; [ "$p" ]; }; trap 'find && kill $p; while find; do sleep 0.1; done; exit 143' TERM; i=0; while [ $i -lt 60 ]; do sleep 1 & wait $!; find && i=0; i=$((i+1)); done"#;

/// How long a pod that has ended can still be asked why.
const SECONDS_KEPT: u32 = 30;
/// This is longer than the default `--grace`, so that an agent can confirm the end of its ranks.
const GRACE_SECONDS: u32 = 45;

/// The name of the Job of the host with this number.
pub(crate) fn name(id: &str, number: usize) -> String {
    format!("launch-{id}-{number}")
}

/// The pod that every host of one job has.
#[derive(Debug)]
pub(crate) struct Pod {
    id: String,
    metadata: Value,
    spec: Value,
}

impl Pod {
    /// `template` is a Pod manifest. kubectl works in `namespace`, if that is known.
    pub fn new(
        id: &str,
        arguments: &Arguments,
        template: Option<Value>,
        namespace: Option<&str>,
    ) -> Result<Self, Error> {
        let mut template = template.unwrap_or_else(|| json!({"kind": "Pod"}));
        let built = Self::build(id, arguments, &mut template, namespace);
        built.map_err(|error| match &arguments.template {
            Some(path) => error.at(path),
            None => error,
        })
    }

    fn build(
        id: &str,
        arguments: &Arguments,
        template: &mut Value,
        namespace: Option<&str>,
    ) -> Result<Self, Error> {
        if template["kind"] != "Pod" {
            return Err(Error::usage(format!("the template's kind is {}", template["kind"]))
                .hint("give a manifest with `kind: Pod`"));
        }
        if let Some(own) = template["metadata"]["namespace"].as_str()
            && namespace != Some(own)
        {
            return Err(Error::usage(format!("the template names the namespace {own}"))
                .hint(format!("add `--namespace {own}` to --launcher-args, or remove that line")));
        }
        let template = object(template, "the template")?;
        let mut spec = Value::take(field(template, "spec"));
        let container = complete_spec(object(&mut spec, "spec")?, id, arguments)?;

        let own = object(field(template, "metadata"), "metadata")?;
        let mut labels = Value::take(field(own, "labels"));
        object(&mut labels, "labels")?.extend([
            ("app.kubernetes.io/managed-by".to_owned(), "launch".into()),
            (JOB_LABEL.to_owned(), id.into()),
        ]);
        let mut annotations = Value::take(field(own, "annotations"));
        object(&mut annotations, "annotations")?
            .insert("kubectl.kubernetes.io/default-container".to_owned(), container);
        let metadata = json!({"labels": labels, "annotations": annotations});
        Ok(Self { id: id.to_owned(), metadata, spec })
    }

    /// The pod, as a Job's `template`.
    pub fn template(&self) -> Value {
        json!({"metadata": self.metadata, "spec": self.spec})
    }

    /// The Job of the host with this number. The Job controller would wait ten seconds or more before
    /// it replaced a pod, so each host has a Job of its own, which gives up with its pod.
    pub fn job(&self, number: usize) -> Value {
        let mut template = self.template();
        template["metadata"]["labels"][HOST_LABEL] = number.to_string().into();
        json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            // A queueing system such as Kueue looks for its label on the Job.
            "metadata": {"name": name(&self.id, number), "labels": template["metadata"]["labels"]},
            "spec": {
                "backoffLimit": 0,
                "ttlSecondsAfterFinished": SECONDS_KEPT,
                "template": template,
            },
        })
    }
}

/// Makes `spec` that of a host, and gives the name of its container.
fn complete_spec(spec: &mut Fields, id: &str, arguments: &Arguments) -> Result<Value, Error> {
    let mut containers =
        std::mem::take(array(field(spec, "containers"), "containers")?).into_iter();
    let mut first = containers.next().unwrap_or_default();
    // A Job lasts as long as any ordinary container runs, but a sidecar is stopped with the first.
    for mut other in containers {
        object(&mut other, "a container")?.insert("restartPolicy".to_owned(), "Always".into());
        array(field(spec, "initContainers"), "initContainers")?.push(other);
    }

    let container = object(&mut first, "a container")?;
    let name = container.entry("name").or_insert("launch".into()).clone();
    set_resources(container, arguments)?;
    container.insert("command".to_owned(), json!(["/bin/sh", "-c", MAIN]));
    container.remove("args");
    container.get_mut("env").map(|variables| array(variables, "env")).transpose()?;
    let mounts = array(field(container, "volumeMounts"), "volumeMounts")?;
    let volumes = array(field(spec, "volumes"), "volumes")?;
    // Without a volume, `/dev/shm` has 64 MiB, which NCCL and data loaders soon use up.
    for (name, path, source) in
        [("launch", "/.launch", json!({})), ("launch-shm", "/dev/shm", json!({"medium": "Memory"}))]
    {
        let is_at_path = |mount: &Value| {
            mount["mountPath"].as_str().map(|it| it.trim_end_matches('/')) == Some(path)
        };
        if !mounts.iter().any(is_at_path) {
            let mut name = name.to_owned();
            while volumes.iter().any(|volume| volume["name"] == *name) {
                name += "-own";
            }
            mounts.push(json!({"name": name, "mountPath": path}));
            volumes.push(json!({"name": name, "emptyDir": source}));
        }
    }

    spec.insert("containers".to_owned(), json!([first]));
    spec.insert("restartPolicy".to_owned(), "Never".into());
    spec.entry("terminationGracePeriodSeconds").or_insert(GRACE_SECONDS.into());
    // A spare is of little use on the node of the pod that it is to replace.
    let apart = json!({
        "labelSelector": {"matchLabels": {JOB_LABEL: id}},
        "topologyKey": "kubernetes.io/hostname",
    });
    spec.entry("affinity").or_insert(json!({"podAntiAffinity": {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}],
    }}));
    Ok(name)
}

/// Sets the image and the GPUs. The arguments win over the template.
fn set_resources(container: &mut Fields, arguments: &Arguments) -> Result<(), Error> {
    if let Some(image) = &arguments.image {
        container.insert("image".to_owned(), image.as_str().into());
    } else if !container.get("image").is_some_and(Value::is_string) {
        return Err(no_image());
    }
    if let Some((resource, count)) = &arguments.gpus {
        let resources = object(field(container, "resources"), "resources")?;
        // Kubernetes refuses a request for devices that differs from their limit.
        for kind in ["limits", "requests"] {
            object(field(resources, kind), kind)?.insert(resource.clone(), (*count).into());
        }
    }
    Ok(())
}

pub(crate) fn no_image() -> Error {
    Error::usage("the pods have no image").hint("add --launcher-args '--image IMAGE'")
}

type Fields = Map<String, Value>;

/// The field `name`, which is null if it was absent.
fn field<'a>(fields: &'a mut Fields, name: &str) -> &'a mut Value {
    fields.entry(name).or_insert(Value::Null)
}

fn object<'a>(value: &'a mut Value, name: &str) -> Result<&'a mut Fields, Error> {
    if value.is_null() {
        *value = json!({});
    }
    value.as_object_mut().ok_or_else(|| misshapen(name, "a mapping"))
}

fn array<'a>(value: &'a mut Value, name: &str) -> Result<&'a mut Vec<Value>, Error> {
    if value.is_null() {
        *value = json!([]);
    }
    value.as_array_mut().ok_or_else(|| misshapen(name, "a list"))
}

fn misshapen(name: &str, shape: &str) -> Error {
    Error::usage(format!("{name} must be {shape}")).hint("see `kubectl explain pod.spec`")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn build(template: Value) -> Result<Value, Error> {
        let arguments = Arguments {
            image: Some("new".into()),
            gpus: Some(("nvidia.com/gpu".into(), 8)),
            template: Some("pod.yaml".into()),
            ..Arguments::default()
        };
        Pod::new("j1", &arguments, Some(template), Some("ml")).map(|pod| pod.job(3))
    }

    #[test]
    fn a_template_keeps_all_that_we_do_not_need() {
        let shm = json!({"name": "own", "mountPath": "/dev/shm/"});
        let job = build(json!({
            "kind": "Pod",
            "metadata": {"name": "mine", "namespace": "ml", "labels": {"queue": "a"}},
            "spec": {
                "affinity": {"nodeAffinity": {}},
                "terminationGracePeriodSeconds": 600,
                "tolerations": [{"key": "gpu"}],
                "volumes": [{"name": "launch"}],
                "containers": [
                    {"name": "train", "image": "old", "args": ["x"], "volumeMounts": [shm],
                     "resources": {"requests": {"cpu": 4, "nvidia.com/gpu": 1}}},
                    {"name": "proxy", "image": "proxy"},
                ],
            },
        }))
        .unwrap();
        assert_eq!(job["metadata"]["name"], "launch-j1-3");
        assert_eq!(job["metadata"]["labels"]["queue"], "a");
        let spec = &job["spec"]["template"]["spec"];
        assert_eq!(spec["affinity"], json!({"nodeAffinity": {}}));
        assert_eq!(spec["terminationGracePeriodSeconds"], 600);
        assert_eq!(spec["tolerations"], json!([{"key": "gpu"}]));
        assert_eq!(
            spec["volumes"],
            json!([{"name": "launch"}, {"name": "launch-own", "emptyDir": {}}])
        );
        let sidecar = json!({"name": "proxy", "image": "proxy", "restartPolicy": "Always"});
        assert_eq!(spec["initContainers"], json!([sidecar]));
        let expected = json!([{
            "name": "train", "image": "new", "command": ["/bin/sh", "-c", MAIN],
            "volumeMounts": [shm, {"name": "launch-own", "mountPath": "/.launch"}],
            "resources": {
                "limits": {"nvidia.com/gpu": 8}, "requests": {"cpu": 4, "nvidia.com/gpu": 8},
            },
        }]);
        assert_eq!(spec["containers"], expected);
    }

    #[test]
    fn a_template_that_cannot_serve_is_refused_by_its_path() {
        for (template, message) in [
            (json!({"kind": "Job"}), r#"the template's kind is "Job""#),
            (json!({"kind": "Pod", "spec": {"containers": {}}}), "containers must be a list"),
            (
                json!({"kind": "Pod", "metadata": {"namespace": "web"}}),
                "the template names the namespace web",
            ),
        ] {
            assert_eq!(build(template).unwrap_err().message, format!("pod.yaml: {message}"));
        }
    }

    /// JSON of any shape, with the keys that we look at.
    fn any_value() -> impl Strategy<Value = Value> {
        let keys =
            "containers|initContainers|volumes|volumeMounts|resources|limits|labels|annotations";
        let leaf = prop_oneof![Just(Value::Null), Just(json!(1)), Just(json!("text"))];
        leaf.prop_recursive(4, 24, 3, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                prop::collection::vec((keys, inner), 0..3).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 256, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn any_template_gives_a_host_or_a_usage_error(metadata in any_value(), spec in any_value()) {
            match build(json!({"kind": "Pod", "metadata": metadata, "spec": spec})) {
                Ok(job) => {
                    let pod = &job["spec"]["template"];
                    prop_assert_eq!(&pod["spec"]["containers"][0]["command"][2], MAIN);
                    prop_assert_eq!(&pod["metadata"]["labels"][HOST_LABEL], "3");
                }
                Err(error) => prop_assert_eq!(error.exit_code(), 2),
            }
        }
    }
}
