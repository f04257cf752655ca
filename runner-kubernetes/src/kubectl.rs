//! Running `kubectl` against one cluster and one namespace.

use std::io::{self, Seek, Write};
use std::path::PathBuf;
use std::process::{Output, Stdio};

use launch_runner_core::{Command, Error, options};
use serde_json::Value;

use crate::arguments::Arguments;
use crate::messages;

/// Makes kubectl print each object as one line of JSON.
pub(crate) const AS_LINES: &str = r#"--output=jsonpath={@}{"\n"}"#;
/// An API server that cannot be reached would otherwise be tried for minutes.
const REQUEST_TIMEOUT: &str = "--request-timeout=15s";
const GET: [&str; 2] = ["get", "--output=json"];
const CREATE: [&str; 3] = ["create", "--filename=-", "--output=jsonpath={.metadata.uid}"];
const NAMESPACE: [&str; 2] = ["--namespace", "-n"];

/// kubectl, with the global options of one job.
#[derive(Clone, Debug)]
pub(crate) struct Kubectl {
    options: Vec<String>,
    /// `None` where only kubectl knows it.
    pub namespace: Option<String>,
}

impl Kubectl {
    /// With the user's options alone.
    pub fn new(arguments: &Arguments) -> Self {
        Self { options: arguments.kubectl.clone(), namespace: arguments.for_kubectl(&NAMESPACE) }
    }

    /// Also names the context and the namespace that are current now. The user may switch to others
    /// while the job runs, and its pods must still be found.
    pub fn pinned(arguments: &Arguments) -> Self {
        let mut this = Self::new(arguments);
        let fields =
            r#"--output=jsonpath={.current-context}{"\n"}{.contexts[0].context.namespace}"#;
        // This fails in a pod, where kubectl needs no context and nothing can be switched.
        let Ok(current) = run_now(&this.command(&["config", "view", "--minify", fields]), b"")
        else {
            return this;
        };
        let (context, namespace) = current.split_once('\n').unwrap_or_default();
        if arguments.for_kubectl(&["--context"]).is_none() {
            this.options.push(format!("--context={context}"));
        }
        if this.namespace.is_none() {
            let namespace = if namespace.is_empty() { "default" } else { namespace };
            this.options.push(format!("--namespace={namespace}"));
            this.namespace = Some(namespace.to_owned());
        }
        this
    }

    /// A command that may run for any length of time.
    pub fn command(&self, words: &[&str]) -> Command {
        Command::new("kubectl").args(&self.options).args(words)
    }

    /// Two commands that delete the Jobs and pods of `selector`. The first has the options in
    /// `patience`. The second is for when that fails, since a node that is down never confirms the
    /// end of its pod.
    pub fn deletions(&self, selector: &str, patience: &[&str]) -> [Command; 2] {
        let delete = self.command(&["delete", "jobs,pods", selector]);
        // In the foreground, a Job also waits for a pod that its controller is just creating.
        let patient = delete.clone().args(["--cascade=foreground"]).args(patience);
        [patient, delete.args(["--force", "--timeout=10s"])]
    }

    /// A command that makes a few requests.
    pub fn request(&self, words: &[&str]) -> Command {
        // With this option, kubectl in a pod does not fall back to the pod's service account.
        let has_context = self.options.iter().any(|option| option.starts_with("--context"));
        let timeout = has_context.then_some(REQUEST_TIMEOUT);
        Command::new("kubectl").args(timeout).args(&self.options).args(words)
    }

    /// The options by which a later command finds the same cluster, whatever its environment is.
    pub fn lasting_options(&self) -> Vec<String> {
        let mut options = self.options.clone();
        let named = options::take(&mut options, &["--kubeconfig"]).map(PathBuf::from);
        let file =
            named.or_else(|| match std::env::var_os("KUBECONFIG").filter(|it| !it.is_empty()) {
                Some(list) => Some(list.into()),
                None => Some(std::env::home_dir()?.join(".kube/config")),
            });
        // A list of several files is no file, and cannot be named by an option.
        let file = file.filter(|file| file.is_file()).and_then(|it| std::path::absolute(it).ok());
        options.extend(file.and_then(|file| Some(format!("--kubeconfig={}", file.to_str()?))));
        options
    }

    /// The objects that `kubectl get` finds with these arguments.
    pub async fn list(&self, words: &[&str]) -> Result<Vec<Value>, Error> {
        items(&run(&self.request(&GET).args(words), b"").await?)
    }

    pub fn list_now(&self, words: &[&str]) -> Result<Vec<Value>, Error> {
        items(&run_now(&self.request(&GET).args(words), b"")?)
    }

    pub async fn create(&self, objects: &[Value]) -> Result<(), Error> {
        run(&self.request(&CREATE), &as_lines(objects)).await.map(drop)
    }

    /// Gives the uids of the objects, one after another.
    pub fn create_now(&self, objects: &[Value]) -> Result<String, Error> {
        run_now(&self.request(&CREATE), &as_lines(objects))
    }

    /// Fails unless the user may apply `verb` to `resource`.
    pub async fn require_right(&self, verb: &str, resource: &str) -> Result<(), Error> {
        self.check_right(verb, resource, output(&self.asking_for_right(verb, resource), b"").await)
    }

    pub fn require_right_now(&self, verb: &str, resource: &str) -> Result<(), Error> {
        self.check_right(verb, resource, output_now(&self.asking_for_right(verb, resource), b""))
    }

    fn asking_for_right(&self, verb: &str, resource: &str) -> Command {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        self.request(&["auth", "can-i", verb, resource, &format!("--subresource={subresource}")])
    }

    fn check_right(
        &self,
        verb: &str,
        resource: &str,
        output: io::Result<Output>,
    ) -> Result<(), Error> {
        if output.as_ref().is_ok_and(|output| output.stdout.starts_with(b"no")) {
            let place = self.namespace.as_ref().map(|name| format!(" in the namespace {name}"));
            let resource = resource.trim_end_matches(".batch");
            let message = format!("you may not {verb} {resource}{}", place.unwrap_or_default());
            return Err(Error::cluster(message).hint(messages::RIGHTS_HINT));
        }
        stdout_of(output).map(drop)
    }
}

fn items(listing: &str) -> Result<Vec<Value>, Error> {
    match parse(listing)?.get_mut("items").map(Value::take) {
        Some(Value::Array(items)) => Ok(items),
        _ => Ok(Vec::new()),
    }
}

fn as_lines(objects: &[Value]) -> Vec<u8> {
    objects.iter().flat_map(|object| format!("{object}\n").into_bytes()).collect()
}

/// Runs `command` with `input`, and gives its stdout. It is killed if the future is dropped.
pub(crate) async fn run(command: &Command, input: &[u8]) -> Result<String, Error> {
    stdout_of(output(command, input).await)
}

async fn output(command: &Command, input: &[u8]) -> io::Result<Output> {
    command.to_tokio().stdin(file_with(input)?).kill_on_drop(true).output().await
}

/// [`run`], for the methods of a runner that are not asynchronous.
pub(crate) fn run_now(command: &Command, input: &[u8]) -> Result<String, Error> {
    stdout_of(output_now(command, input))
}

fn output_now(command: &Command, input: &[u8]) -> io::Result<Output> {
    command.to_std().stdin(file_with(input)?).output()
}

/// A file has no limit on what can be written before it is read, as a pipe has. This one has no
/// name, so a Secret in it cannot be opened by anyone else.
fn file_with(input: &[u8]) -> io::Result<Stdio> {
    if input.is_empty() {
        return Ok(Stdio::null());
    }
    let mut file = tempfile::tempfile()?;
    file.write_all(input)?;
    file.rewind()?;
    Ok(file.into())
}

pub(crate) fn stdout_of(output: io::Result<Output>) -> Result<String, Error> {
    let output = output.map_err(|error| {
        Error::cluster(format!("cannot run kubectl: {error}")).hint(messages::INSTALL_HINT)
    })?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(messages::failure(&String::from_utf8_lossy(&output.stderr), output.status)),
    }
}

pub(crate) fn parse(text: &str) -> Result<Value, Error> {
    serde_json::from_str(text).map_err(|error| {
        Error::cluster(format!("cannot read what kubectl printed: {error}"))
            .hint("check that no wrapper around kubectl writes to stdout")
    })
}
