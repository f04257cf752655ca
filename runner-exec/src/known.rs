//! What we know about particular commands. One that is not named here still works.

use launch_runner_core::{Error, Job, Remark};

use crate::template::TWO_SHELLS;

/// These pass stdin on only with `-i`, and take `-t` for a terminal.
const DOCKER_LIKE: [&str; 6] = ["kubectl", "oc", "docker", "podman", "nerdctl", "crictl"];
/// Of those, these read options up to a `--`.
const KUBECTL_LIKE: [&str; 2] = ["kubectl", "oc"];
/// The other commands that enter a container.
const OTHER_CONTAINERS: [&str; 5] = ["lxc", "incus", "apptainer", "singularity", "enroot"];
/// These copy their own environment to the process that they start.
const COPY_ENVIRONMENT: [&str; 6] =
    ["blaunch", "lsrun", "srun", "flux", "apptainer", "singularity"];
/// These ask PBS to start a task, which has no connection to their own stdin.
const WITHOUT_STREAMS: [&str; 2] = ["pbs_tmrsh", "pbsdsh"];

/// The words after the first of `programs` in the command. It need not be the first word, since it
/// may follow `sudo` or `ssh {host}`.
fn after<'a>(job: &'a Job, programs: &[&str]) -> Option<(&'a str, &'a [String])> {
    job.launcher_args.iter().enumerate().find_map(|(at, word)| {
        let name = word.rsplit('/').next().filter(|name| programs.contains(name))?;
        Some((name, &job.launcher_args[at + 1..]))
    })
}

/// The name of a program like Docker, and the words after its `exec` or `run`.
fn docker_like(job: &Job) -> Option<(&str, &[String])> {
    let (name, words) = after(job, &DOCKER_LIKE)?;
    let verb = words.iter().position(|word| word == "exec" || word == "run")?;
    Some((name, &words[verb + 1..]))
}

pub(crate) fn enters_container(job: &Job) -> bool {
    docker_like(job).or_else(|| after(job, &OTHER_CONTAINERS)).is_some()
}

pub(crate) fn copies_environment(job: &Job) -> bool {
    after(job, &COPY_ENVIRONMENT).is_some()
        || after(job, &["qrsh"]).is_some_and(|(_, words)| words.iter().any(|word| word == "-V"))
}

/// Refuses the usual slips, whose own errors would not point to them.
pub(crate) fn validate(job: &Job) -> Result<(), Error> {
    if let Some((name, _)) = after(job, &WITHOUT_STREAMS).filter(|_| job.feed_stdin) {
        return Err(Error::usage(format!("{name} does not pass stdin on, which the job needs"))
            .hint("use --launcher-args \"ssh {host} pbs_attach -j $PBS_JOBID\", or add --direct"));
    }
    let Some((name, words)) = docker_like(job) else { return Ok(()) };
    let own = words.split(|word| word == "--").next().unwrap_or_default();
    if KUBECTL_LIKE.contains(&name) && own.len() == words.len() {
        return Err(Error::usage(format!(
            "{name} would take the job's command for its own options"
        ))
        .hint("end the launcher arguments with --"));
    }
    if !job.feed_stdin {
        return Ok(());
    }
    // `docker compose exec` passes stdin on without being asked.
    let is_compose = job.launcher_args.iter().any(|word| word == "compose");
    if !is_compose && !has_flag(own, 'i', &["--stdin", "--interactive"]) {
        return Err(Error::usage(format!("{name} would not pass stdin on, which the job needs"))
            .hint("add -i before {host}"));
    }
    let before_host = own.split(|word| word.contains("{host}")).next().unwrap_or_default();
    if has_flag(before_host, 't', &["--tty"]) {
        return Err(Error::usage(format!("{name} would open a terminal, which changes bytes"))
            .hint("leave out -t"));
    }
    Ok(())
}

/// Whether `words` turn on a flag, by a long name or by a letter as in `-it`.
fn has_flag(words: &[String], letter: char, names: &[&str]) -> bool {
    words.iter().map(|word| word.strip_suffix("=true").unwrap_or(word)).any(|word| {
        // Any other letter may take the rest of the word as its value, as in `-ntraining`.
        let letters = word.strip_prefix('-').unwrap_or_default().chars();
        names.contains(&word) || letters.take_while(|it| "itq".contains(*it)).any(|it| it == letter)
    })
}

/// What a line of one of these commands means.
pub(crate) fn classify(line: &str) -> Option<Remark> {
    let line = line.trim_end();
    let starts = |texts: &[&str]| texts.iter().any(|text| line.starts_with(text));
    let hint = if starts(&["command terminated with exit code ", "Defaulted container "]) {
        return Some(Remark::Noise);
    } else if line.ends_with(TWO_SHELLS) {
        "the command passes through two shells: reach the host in one step, as `ssh -J` does"
    } else if starts(&["Error from server (NotFound): pods "]) {
        "check the pod's name and namespace with `kubectl get pods`"
    } else if starts(&["Error from server (Forbidden): pods "]) {
        "ask for the rights to get pods and to create pods/exec in that namespace"
    } else if starts(&[
        "Error: no container with name or ID ",
        "Error: can only create exec sessions on running containers",
        "Error response from daemon: No such container",
    ]) {
        "check that a container of that name is running"
    } else if starts(&["error: executing task of job "]) {
        "the job needs a free slot on that host, and a parallel environment with control_slaves TRUE"
    } else {
        return None;
    };
    Some(Remark::Unreachable { host: None, hint: hint.to_owned() })
}
