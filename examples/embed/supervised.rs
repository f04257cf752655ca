//! Supervises a job whose last rank fails, on the hosts named on the command line, and reads its
//! events. Depends on `launch-runner-ssh`, `launch-supervisor` and `tokio`.

use std::process::ExitCode;
use std::sync::Arc;

use launch_runner_ssh::{Host, Job, Ssh};
use launch_supervisor::{Event, Supervisor, agent};

const RANK: &str = r#"
    [ $((RANK + 1)) = "$WORLD_SIZE" ] || exec sleep 600
    echo "out of memory" >&2
    exit 7
"#;

fn main() -> std::io::Result<ExitCode> {
    // What the backend starts on each host is this same executable.
    if let Some(code) = agent::serve_if_asked(|_, _, _| Ok(())) {
        return Ok(code);
    }
    let hosts = std::env::args().skip(1).map(|name| Host::new(name, 2));
    let job = Job::new("sh", hosts).args(["-c", RANK]);
    let supervisor = Supervisor::new(Arc::new(Ssh), job).capture_output();
    let running = supervisor.run(|event| match event {
        Event::Started { ranks, hosts, .. } => println!("{ranks} ranks run on {hosts}"),
        Event::Output { rank: Some(rank), bytes, .. } => {
            println!("rank {rank} wrote {:?}", String::from_utf8_lossy(&bytes));
        }
        _ => {}
    });
    let report =
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(running);
    if let Some(culprit) = report.attempts.last().and_then(|attempt| attempt.culprit.as_ref()) {
        println!("{} is at fault, with code {}", culprit.host, culprit.code);
    }
    // The failure in a few lines, as `launch` prints it.
    eprintln!("{report}");
    Ok(report.exit_code.into())
}
