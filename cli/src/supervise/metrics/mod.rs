//! `--metrics`: the job's status over HTTP, for Prometheus.

mod server;
mod text;

use std::net::TcpListener;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use launch_plan::Request;
use launch_runner_core::{Error, hostlist};
use launch_supervisor::jobs::Details;
use launch_supervisor::{Control, Event, Supervisor};

use crate::console;

/// The head is asked no more often than this, however many clients there are.
const MAX_AGE: Duration = Duration::from_millis(500);

/// Serves the metrics of `supervisor`'s job until this process exits, if `request` asks for them.
pub fn add_to(supervisor: Supervisor, request: &Request) -> Result<Supervisor, Error> {
    let Some(address) = request.metrics.clone() else { return Ok(supervisor) };
    let (id, control) = (supervisor.id().to_owned(), supervisor.control());
    let is_quiet = request.verbosity < 0;
    let metrics = Metrics { address, id, name: request.name.clone(), control, is_quiet };
    if request.supervision.join.is_none() {
        return metrics.start().map(|()| supervisor);
    }
    // Instances may share a host, and which of them is the head is known only once they have met.
    let mut waiting = Some(metrics);
    Ok(supervisor.subscribe(move |event| {
        let Event::Joined(id) = event else { return };
        let Some(metrics) = waiting.take_if(|metrics| metrics.id == id) else { return };
        let control = metrics.control.clone();
        if let Err(error) = metrics.start() {
            control.finish(error.exit_code());
            console::error(&error);
        }
    }))
}

struct Metrics {
    address: (String, u16),
    id: String,
    name: Option<String>,
    control: Control,
    is_quiet: bool,
}

impl Metrics {
    fn start(self) -> Result<(), Error> {
        let Self { address: (host, port), id, name, control, is_quiet } = self;
        let cannot = |error: std::io::Error| {
            let address = hostlist::endpoint(&host, port);
            Error::usage(format!("cannot serve --metrics at {address}: {error}"))
                .hint("give an address of this host and a free port; port 0 chooses one")
        };
        let listener = TcpListener::bind((&*host, port)).map_err(cannot)?;
        let address = listener.local_addr().map_err(cannot)?;
        let latest = Mutex::new(None::<(Instant, server::Body)>);
        let body = move || {
            let mut latest = latest.lock().unwrap_or_else(PoisonError::into_inner);
            latest.take_if(|(at, _)| at.elapsed() > MAX_AGE);
            let ask = || {
                let body = text::of(&id, name.as_deref(), &Details::of(&control));
                (Instant::now(), body.into())
            };
            latest.get_or_insert_with(ask).1.clone()
        };
        std::thread::Builder::new()
            .spawn(move || server::serve(&listener, body))
            .map_err(cannot)?;
        if !is_quiet {
            console::note(format_args!("metrics are at http://{address}/metrics"));
        }
        Ok(())
    }
}
