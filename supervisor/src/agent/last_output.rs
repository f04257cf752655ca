//! Keeping the end of a job whose head the scheduler has killed.
//!
//! When Slurm cancels a batch job, it kills all that the batch shell has started as soon as that
//! shell dies. That includes the head, unless the script ran it with `exec`. The ranks are in a step
//! of their own and still have time to save. So their agents write what is left of their output to
//! the head's output file, and leave the exit code for the job's record. Both need a shared disk.

use std::fs::{self, File};
use std::io::Write;
use std::sync::{Arc, OnceLock};

use super::disk;
use crate::model::{ProcessName, Signal};
use crate::os::{self, OrLog};
use crate::protocol::SchedulerSettings;

pub struct LastOutput {
    /// It is empty until the file has been opened, and if it cannot be.
    file: Arc<OnceLock<File>>,
    hostname: String,
}

impl LastOutput {
    /// Records that `signal` cancelled the job. The agent of rank 0 also tells the user.
    pub fn open(settings: &SchedulerSettings, signal: Signal, has_rank_0: bool) -> Self {
        let mut this = Self { file: Arc::default(), hostname: os::hostname() };
        let (settings, output) = (settings.clone(), Arc::clone(&this.file));
        disk::queue(0, move || {
            if let Some(path) = &settings.exit_code_file {
                // The file is written and never truncated, since every agent writes the same digits.
                let file =
                    fs::OpenOptions::new().write(true).create(true).truncate(false).open(path);
                let code = signal.exit_code().to_string();
                file.and_then(|mut file| file.write_all(code.as_bytes()))
                    .or_log("save the exit code");
            }
            let append =
                |path| File::options().append(true).open(path).or_log("open the job's output");
            if let Some(file) = settings.output_file.as_ref().and_then(append) {
                output.get_or_init(|| file);
            }
        });
        if has_rank_0 {
            let note = format!(
                "launch: stopped by {}; the scheduler killed launch too, so there is no report\n\
                 hint: in a batch script, start it with `exec launch`\n",
                signal.name()
            );
            this.append(note.as_bytes());
        }
        this
    }

    pub fn write(&mut self, process: &ProcessName, bytes: &[u8]) {
        let label = format!("[{}:{}] ", self.hostname, process.label());
        let labelled = |line: &[u8]| {
            [label.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat()
        };
        let lines = bytes.split_inclusive(|&byte| byte == b'\n');
        self.append(&lines.flat_map(labelled).collect::<Vec<_>>());
    }

    fn append(&mut self, bytes: &[u8]) {
        let (file, bytes) = (Arc::clone(&self.file), bytes.to_vec());
        disk::queue(bytes.len(), move || {
            if let Some(mut file) = file.get() {
                file.write_all(&bytes).or_log("append to the job's output");
            }
        });
    }
}
