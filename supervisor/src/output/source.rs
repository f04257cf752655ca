//! A process, as the source of output: its labels and its log file.

use launch_runner_core::process::{ProcessSpec, Route};
use launch_runner_core::role::Replica;
use launch_runner_core::supervision::Supervision;

use crate::model::{ProcessName, Stream};

const DEFAULT_TEMPLATE: &str = "[{host}:{rank}] ";
/// ANSI colours that show on both dark and light terminals.
const COLORS: [u8; 6] = [36, 32, 33, 35, 34, 31];

#[derive(Debug, Default)]
pub struct OutputSource {
    pub rank: Option<u32>,
    pub host: String,
    pub attempt: u32,
    /// The path of its log in the job's folder.
    pub file: String,
    /// The label of stdout and of stderr, where they are shown.
    labels: [Option<String>; 2],
    /// It is the job's only process and has no label, so its bytes pass as they are.
    pub is_raw: bool,
}

impl OutputSource {
    /// Also sets which of the process's streams its agent sends.
    pub fn of(
        process: &mut ProcessSpec,
        host: &str,
        attempt: u32,
        is_alone: bool,
        settings: &Supervision,
    ) -> Self {
        let (name, rank) =
            (ProcessName::of(process).label(), process.replica_rank.or(process.rank));
        let template =
            settings.prefix.as_deref().unwrap_or(if is_alone { "" } else { DEFAULT_TEMPLATE });
        let label = (template.replace("{local_rank}", &process.local_rank.to_string()))
            .replace("{attempt}", &attempt.to_string())
            .replace("{rank}", &name)
            .replace("{host}", host);
        let is_chosen = settings.shows(process.replica.as_ref(), rank);
        let color = COLORS[process.rank.unwrap_or(u32::MAX) as usize % COLORS.len()];
        let route = |route: &mut Route| {
            let is_shown = is_chosen && !route.hidden;
            route.hidden = !is_shown && settings.log_dir.is_none();
            let label = route.prefix.take().unwrap_or_else(|| label.clone());
            is_shown.then(|| match settings.color && !label.is_empty() {
                true => format!("\x1b[{color}m{label}\x1b[0m"),
                false => label,
            })
        };
        let labels = [route(&mut process.stdout), route(&mut process.stderr)];
        let plain =
            |text: String| text.replace(|it: char| !it.is_ascii_alphanumeric() && it != '-', "_");
        let stem = match rank {
            Some(rank) => format!("rank-{rank}"),
            None => plain(format!("{}-{host}", process.name.as_deref().unwrap_or_default())),
        };
        let folder =
            process.replica.as_ref().map(|it| Replica::new(plain(it.role.clone()), it.number));
        let folder = folder.map(|replica| format!("{replica}/")).unwrap_or_default();
        Self {
            rank: process.rank,
            host: host.to_owned(),
            attempt,
            file: format!("attempt-{attempt}/{folder}{stem}.log"),
            is_raw: is_alone && labels.iter().flatten().all(String::is_empty),
            labels,
        }
    }

    /// The same process with empty labels, for output that has its labels in it already.
    pub fn without_labels(&self) -> Self {
        Self {
            rank: self.rank,
            host: self.host.clone(),
            attempt: self.attempt,
            file: self.file.clone(),
            labels: [Some(String::new()), Some(String::new())],
            is_raw: false,
        }
    }

    pub fn shows(&self, stream: Stream) -> bool {
        self.labels[stream as usize].is_some()
    }

    pub fn label(&self, stream: Stream) -> &[u8] {
        self.labels[stream as usize].as_deref().unwrap_or_default().as_bytes()
    }
}
