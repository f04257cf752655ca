//! Reads the commands of the manual's pages, and runs them as they are written there.

mod guides;
mod links;
mod options;
mod troubleshooting;
mod tutorial;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use launch_fixtures::testbed::Python;
use launch_fixtures::{Outcome, run, wait_until, write};

use crate::LAUNCH;
use crate::site::Site;

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

#[track_caller]
fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

/// The files under `folder` that have `extension`, less what is hidden, built or installed.
fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (path, name) = (entry.path(), entry.file_name().into_string().unwrap());
        if !entry.file_type().unwrap().is_dir() {
            found.extend(path.extension().is_some_and(|it| it == extension).then_some(path));
        } else if !name.starts_with('.') && name != "target" && !path.join("pyvenv.cfg").exists() {
            found.extend(files(&path, extension));
        }
    }
    found
}

/// The text of a Markdown file.
pub struct Page(String);

/// A command on a page, and the lines of output that the page shows for it.
#[derive(Debug)]
pub struct Step {
    pub command: String,
    shown: Vec<String>,
}

impl Page {
    #[track_caller]
    pub fn read(path: &str) -> Self {
        Self(read(path))
    }

    /// The language and the text of each fenced block.
    fn fenced(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
    }

    /// The blocks in `language`. A test names each, so it fails if the page gains one.
    #[track_caller]
    pub fn blocks<const N: usize>(&self, language: &str) -> [&str; N] {
        let blocks = self.fenced().filter(|block| block.0 == language).map(|block| block.1);
        Vec::from_iter(blocks).try_into().expect("the test knows each block of the page")
    }

    /// The commands of the `sh` and `console` blocks. A test names each of these too.
    #[track_caller]
    pub fn steps<const N: usize>(&self) -> [Step; N] {
        let mut steps = Vec::new();
        for (language, text) in self.fenced() {
            for line in text.replace("\\\n", "").lines() {
                match (language, line.strip_prefix("$ ")) {
                    ("sh", _) => steps.push(Step { command: line.into(), shown: Vec::new() }),
                    ("console", Some(command)) => {
                        steps.push(Step { command: command.into(), shown: Vec::new() });
                    }
                    ("console", None) => steps.last_mut().unwrap().shown.push(line.into()),
                    _ => {}
                }
            }
        }
        steps.try_into().expect("the test knows each command of the page")
    }
}

impl Step {
    /// What follows `launch` in the command.
    #[track_caller]
    pub fn arguments(&self) -> &str {
        self.command.strip_prefix("launch ").unwrap()
    }

    /// The lines that the page shows, and that the command has not printed. Ranks print in any order.
    fn missing_from(&self, outcome: &Outcome) -> Vec<&String> {
        let printed = outcome.stdout.lines().chain(outcome.stderr.lines());
        let printed = Vec::from_iter(printed.map(stable_words));
        let shown = self.shown.iter().filter(|line| !["...", ""].contains(&line.as_str()));
        shown.filter(|line| !printed.contains(&stable_words(line))).collect()
    }
}

/// The words of `line`, less what differs between runs: folders, job ids, losses and durations.
fn stable_words(line: &str) -> Vec<&str> {
    let is_id = |word: &str| word.len() == 8 && word.chars().all(|it| it.is_ascii_hexdigit());
    let is_measured = |word: &str| {
        word.starts_with(|it: char| it.is_ascii_digit()) && word.contains(['.', 's', 'm'])
    };
    // A peer of the culprit may be stopped before it has failed.
    let line = line.trim_end_matches(" failed after it").trim_end_matches(" stopped");
    let words = line.split_whitespace().map(|word| match word.strip_prefix('"') {
        Some(path) => path.rsplit('/').next().unwrap(),
        None if is_id(word) || is_measured(word) => "",
        None => word,
    });
    words.collect()
}

/// Asserts that a page's `code` is a part of the file at `path`.
#[track_caller]
pub fn assert_is_part_of(code: &str, path: &str) {
    assert!(read(path).contains(code), "{path} does not have this code of the manual:\n{code}");
}

/// A shell on the login host, in a folder of its own, with `launch` and a Python on `PATH`.
struct Shell<'a> {
    site: &'a Site,
    folder: PathBuf,
    /// The folder of its Python.
    python: PathBuf,
}

impl<'a> Shell<'a> {
    /// A shell in a new folder that has the Python files of the repository's folder `source`.
    fn in_copy_of(site: &'a Site, source: &str) -> Self {
        let folder = site.path(source);
        for file in files(&root().join(source), "py") {
            write(folder.join(file.file_name().unwrap()), read(&file));
        }
        Self { site, folder, python: Python::Transformers.bin() }
    }

    /// A shell in the site's own folder, with a Python that has no framework.
    fn with_system_python(site: &'a Site) -> Self {
        Self { site, folder: site.path(""), python: "/usr/bin".into() }
    }

    #[track_caller]
    fn run(&self, line: &str) -> Outcome {
        self.run_on("login", line)
    }

    #[track_caller]
    fn run_on(&self, host: &str, line: &str) -> Outcome {
        let (cluster, own) = (self.site.cluster(), Path::new(LAUNCH).parent().unwrap());
        let mut shell = cluster.on(host);
        shell.env("PATH", cluster.path_with([own, &self.python]));
        run(shell.current_dir(&self.folder).args(["sh", "-c", line]))
    }

    /// Runs a step, which must print all that the page shows.
    #[track_caller]
    fn follow(&self, step: &Step) -> Outcome {
        let outcome = self.run(&step.command);
        let missing = step.missing_from(&outcome);
        assert!(missing.is_empty(), "`{}` has not printed {missing:#?}\n{outcome}", step.command);
        outcome
    }

    /// Runs `line` until its outcome is right. It starts processes, so there is a pause each time.
    #[track_caller]
    fn repeat(&self, line: &str, is_right: impl Fn(&Outcome) -> bool) {
        wait_until(&format!("the right output of `{line}`"), || {
            let is_met = is_right(&self.run(line).success());
            std::thread::sleep(Duration::from_millis(if is_met { 0 } else { 500 }));
            is_met
        });
    }

    /// Repeats a step until it prints all that the page shows.
    #[track_caller]
    fn wait_for(&self, step: &Step) {
        self.repeat(&step.command, |outcome| step.missing_from(outcome).is_empty());
    }
}

#[test]
fn output_may_differ_from_a_page_in_times_and_folders_but_not_in_ranks() {
    let page = Page("```console\n$ x\n...\nrank 1 took 2.5s in \"a.py\"\n```\n".into());
    let [step] = page.steps();
    let missing =
        |text: &str| step.missing_from(&run(std::process::Command::new("echo").arg(text))).len();
    assert_eq!(missing("rank 1  took 1m3s in \"/home/a.py\""), 0);
    assert_eq!(missing("rank 2 took 2.5s in \"a.py\""), 1);
    assert_eq!(missing("rank 1 took 2.5s in \"b.py\""), 1);
}
