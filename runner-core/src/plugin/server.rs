//! The plug-in's side.

use std::io::{self, BufRead, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};
use std::{env, mem};

use serde::Serialize;

use super::PROTOCOL;
use super::wire::{
    self, Accepted, Answer, Classified, Commands, Description, Done, Found, Manifests, Progress,
    Request, States,
};
use crate::acquire::Updates;
use crate::{Availability, Error, Invocation, Runner};

/// The whole `main` of a plug-in: answers the requests on stdin until it ends.
///
/// The runner must print nothing on stdout, which carries the answers.
///
/// ```no_run
/// # use launch_runner_core::Local as MyRunner;
/// fn main() -> std::process::ExitCode {
///     launch_runner_core::plugin::serve(MyRunner)
/// }
/// ```
pub fn serve(runner: impl Runner) -> ExitCode {
    let name = runner.name();
    if env::args_os().len() > 1 || io::stdin().is_terminal() {
        let advice = format!("hint: put it on PATH and run `launch --launcher {name} PROGRAM`");
        let _ = writeln!(io::stderr(), "this is a plug-in, which launch runs\n{advice}");
        return ExitCode::from(2);
    }
    match answer_all(&runner, io::stdin().lock(), io::stdout()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "launch-runner-{name}: {error}");
            ExitCode::FAILURE
        }
    }
}

fn answer_all(
    runner: &dyn Runner,
    input: impl BufRead,
    output: impl Write + Send,
) -> io::Result<()> {
    let output = Mutex::new(output);
    let write = |line: Result<Vec<u8>, Error>| {
        let mut output = output.lock().unwrap_or_else(PoisonError::into_inner);
        output.write_all(&line.map_err(io::Error::other)?)?;
        output.flush()
    };
    // If an update cannot be written, neither can the answer, and that is reported.
    let updates = |number, update| drop(write(wire::encode(Progress { number, update })));
    for line in input.split(b'\n') {
        let refuse = |error| wire::encode(Answer::<()> { result: None, error: Some(error) });
        write(answer(runner, &line?, &updates).or_else(refuse))?;
    }
    Ok(())
}

fn answer(runner: &dyn Runner, line: &[u8], updates: &Updates<'_>) -> Result<Vec<u8>, Error> {
    match read(line).map_err(|error| error.at(format!("launch-runner-{}", runner.name())))? {
        Request::Describe => result(Description {
            capabilities: runner.capabilities(),
            classify: true,
            replace: true,
            manifests: true,
            claims: runner.claims(&env::vars_os().collect()),
            task_variables: runner.task_variables(),
            current_job: runner.current_job(&env::vars_os().collect()),
        }),
        Request::Exists => match block_on(runner.backend_exists())? {
            Availability::Found { version } => result(Found { version }),
            Availability::Missing(error) => Err(error),
        },
        Request::Validate { job } => {
            let job = job.into();
            runner.validate_args(&job)?;
            result(Accepted {
                uses_image: runner.uses_image(&job),
                shares_allocation: runner.shares_allocation(&job),
            })
        }
        Request::Command { job } => commands(runner.get_cmd(&job.into())?),
        Request::Classify { line } => result(Classified { remark: runner.classify(&line) }),
        Request::Acquire { job } => {
            block_on(runner.acquire(&job.into(), updates))??;
            result(Done {})
        }
        Request::Replace { job, number, previous } => {
            block_on(runner.replace(&job.into(), number, previous.as_deref(), updates))??;
            result(Done {})
        }
        Request::Release { job } => commands(runner.release_cmd(&job.into())?),
        Request::Manifests { job } => {
            result(Manifests { manifests: runner.manifests(&job.into())? })
        }
        Request::PlanSubmission { submission } => {
            result(runner.plan_submission(&submission.into())?)
        }
        Request::Submit { submission } => result(runner.submit(&submission.into())?),
        Request::JobStates { jobs } => result(States { states: runner.job_states(&jobs)? }),
        Request::Cancel { job } => runner.cancel(&job).and_then(|()| result(Done {})),
        Request::FirstHostCommand { job, argv } => {
            let argv: Vec<_> = argv.into_iter().map(wire::Bytes::value).collect();
            result(wire::WireCommand::from(runner.first_host_cmd(&job, &argv)?))
        }
        Request::OutputCommand { job, since_seconds } => {
            let since = since_seconds.map(std::time::Duration::from_secs);
            result(wire::WireCommand::from(runner.output_cmd(&job, since)?))
        }
        Request::Requeue { job, is_ending } => {
            runner.requeue(&job, is_ending).and_then(|()| result(Done {}))
        }
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> Result<T, Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    Ok(runtime.map_err(|error| Error::cluster(error.to_string()))?.block_on(future))
}

fn commands(mut invocation: Invocation) -> Result<Vec<u8>, Error> {
    let commands = invocation.commands.drain(..).map(Into::into).collect();
    // Its files must outlive this process. They are in TMPDIR, which the caller removes.
    mem::forget(invocation);
    result(Commands { commands })
}

fn read(line: &[u8]) -> Result<Request, Error> {
    let unreadable = |error| Error::cluster(format!("cannot read the request: {error}"));
    let wire::Version { protocol } = serde_json::from_slice(line).map_err(unreadable)?;
    if protocol != PROTOCOL {
        return Err(Error::cluster(format!("it speaks protocol {PROTOCOL}, not {protocol}")));
    }
    serde_json::from_slice(line).map_err(unreadable)
}

fn result(result: impl Serialize) -> Result<Vec<u8>, Error> {
    wire::encode(Answer { result: Some(result), error: None })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::Local;
    use crate::submit::{SchedulerJob, Submission};

    fn answers(input: &str) -> Vec<Value> {
        let mut output = Vec::new();
        answer_all(&Local, input.as_bytes(), &mut output).unwrap();
        output.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
    }

    #[test]
    fn unknown_fields_are_ignored_and_absent_ones_have_defaults() {
        let placement = json!({"hosts": [{"name": "localhost", "rack": 4}]});
        let job = json!({"placement": placement, "program": "true", "priority": "high"});
        let request = json!({"protocol": 1, "call": "validate", "job": job, "trace": true});
        let expected = json!({"protocol": 1, "result": {"uses_image": false}});
        assert_eq!(answers(&request.to_string()), [expected]);
    }

    /// A runner that keeps its hosts has no `replace` of its own.
    #[test]
    fn updates_come_before_the_answer() {
        let job = json!({"placement": {"anywhere": {"nodes": 2}}, "program": "true"});
        let request =
            json!({"protocol": 1, "call": "replace", "job": job, "number": 1, "previous": "vm1"});
        let update = json!({"state": "ready", "name": "vm1", "address": null});
        let expected = [
            json!({"protocol": 1, "number": 1, "update": update}),
            json!({"protocol": 1, "result": {}}),
        ];
        assert_eq!(answers(&request.to_string()), expected);
    }

    /// Shows what it has been asked, in its answers.
    struct Scheduler;

    #[async_trait::async_trait]
    impl Runner for Scheduler {
        fn name(&self) -> &str {
            "scheduler"
        }

        async fn backend_exists(&self) -> Availability {
            Local.backend_exists().await
        }

        fn validate_args(&self, _job: &crate::Job) -> Result<(), Error> {
            Ok(())
        }

        fn get_cmd(&self, job: &crate::Job) -> Result<Invocation, Error> {
            Local.get_cmd(job)
        }

        fn submit(&self, it: &Submission) -> Result<SchedulerJob, Error> {
            let id = format!("{:?} {} {}", it.name, it.may_requeue, it.dispensable_hosts);
            Ok(SchedulerJob::new(id, it.job.launcher_args.clone()))
        }

        fn requeue(&self, job: &SchedulerJob, is_ending: bool) -> Result<(), Error> {
            Err(Error::cluster(format!("{} {is_ending}", job.id)))
        }
    }

    #[test]
    fn the_calls_for_submitting_reach_the_runner() {
        let job = json!({"placement": {"hosts": []}, "program": "x", "launcher_args": ["-q"]});
        let submission =
            json!({"job": job, "name": "ft", "may_requeue": true, "dispensable_hosts": 2});
        let ask = |request: Value| {
            let line = answer(&Scheduler, request.to_string().as_bytes(), &|_, _| ());
            line.map(|line| serde_json::from_slice::<Value>(&line).unwrap()["result"].take())
        };
        assert_eq!(
            ask(json!({"protocol": 1, "call": "submit", "submission": submission})),
            Ok(json!({"id": "Some(\"ft\") true 2", "launcher_args": ["-q"]}))
        );
        let requeue =
            json!({"protocol": 1, "call": "requeue", "job": {"id": "7"}, "is_ending": true});
        assert_eq!(ask(requeue).unwrap_err().message, "7 true");
        let cancel = json!({"protocol": 1, "call": "cancel", "job": {"id": "7"}});
        assert!(ask(cancel).unwrap_err().message.contains("with the scheduler launcher"));
    }

    #[test]
    fn a_bad_request_is_refused_and_the_next_is_served() {
        let answers = answers(concat!(
            "junk\n",
            "{\"protocol\": 2, \"call\": \"describe\"}\n",
            "{\"protocol\": 1, \"call\": \"dance\"}\n",
            "{\"protocol\": 1, \"call\": \"describe\"}\n",
        ));
        let message = |index: usize| answers[index]["error"]["message"].as_str().unwrap();
        assert!(message(0).contains("cannot read the request"));
        assert_eq!(message(1), "launch-runner-local: it speaks protocol 1, not 2");
        assert!(message(2).contains("dance"));
        assert_eq!(answers[3]["result"]["capabilities"]["local_only"], true);
    }
}
