//! `--warm`: a warm rank behaves as a cold one. The libraries here are small ones of our own.

mod hazards;
mod jobs;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use launch_fixtures::testbed::Python;
use launch_fixtures::{Outcome, program, run};

use crate::site::Site;

/// The first line of every library. It notes each time that the library's code runs.
const NOTE_IMPORT: &str = "with open(__file__.split('/site-packages/')[0] + '/imports', 'a') as _log: print(__name__, file=_log)\n";

/// A working directory, and a `site-packages` that has a harmless library called `base`.
struct Project {
    site: Site,
    python: PathBuf,
}

impl Project {
    fn new() -> Self {
        Self::at(Site::here(), "/usr/bin/python3".into())
    }

    fn at(site: Site, python: PathBuf) -> Self {
        let project = Self { site, python };
        project.library("base", "");
        project.write("observe.py", &fs::read_to_string(program("warm/observe.py")).unwrap());
        fs::create_dir(project.site.path("exchange")).unwrap();
        project
    }

    fn write(&self, name: &str, source: &str) {
        let path = self.site.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, source).unwrap();
    }

    fn library(&self, name: &str, source: &str) {
        self.write(&format!("venv/site-packages/{name}.py"), &format!("{NOTE_IMPORT}{source}"));
    }

    /// How often `library` has been imported since the count was last cleared.
    fn imports_of(&self, library: &str) -> usize {
        let log = fs::read_to_string(self.site.path("venv/imports")).unwrap_or_default();
        log.lines().filter(|line| *line == library).count()
    }

    fn launch(&self, line: &str) -> Command {
        let (packages, home) = (self.site.path("venv/site-packages"), self.site.path(""));
        self.site.launch(&format!(
            "--python {} --env PYTHONPATH={} --env HOME={} {line}",
            self.python.display(),
            packages.display(),
            home.display()
        ))
    }

    /// Runs two attempts of two ranks.
    fn run(&self, line: &str) -> Outcome {
        self.write("venv/imports", "");
        run(&mut self.launch(&format!("-v --nproc-per-node 2 --max-restarts 1 {line}")))
    }

    /// Runs `line` cold and then warm twice, and checks that the ranks print the same each time.
    /// Gives the last run, which has the first one's record.
    #[track_caller]
    fn compare(&self, line: &str) -> Outcome {
        let cold = self.run(line).success();
        assert!(cold.stdout.contains("attempt 1:"), "{cold}");
        let mut warm = [0, 1].map(|_| self.run(&format!("--warm {line}")).success()).into_iter();
        for warm in warm.as_slice() {
            let (expected, got) = (printed(&cold), printed(warm));
            let difference = expected.iter().zip(&got).find(|(a, b)| a != b);
            assert!(expected == got, "{line}: {difference:#?}\n{}", warm.stderr);
        }
        self.site.assert_idle();
        warm.next_back().unwrap()
    }
}

/// The ranks' lines, each rank's in order.
fn printed(outcome: &Outcome) -> Vec<&str> {
    let lines = outcome.stdout.lines().chain(outcome.stderr.lines());
    let mut lines: Vec<_> = lines.filter(|line| line.starts_with('[')).collect();
    lines.sort_by_key(|line| line.split(' ').next());
    lines
}

fn the_interpreter_is_the_same_on(python: PathBuf) {
    let project = Project::at(Site::here(), python);
    let source = fs::read_to_string(program("warm/interpreter.py")).unwrap();
    for name in ["main.py", "tool/train.py"] {
        project.write(name, &source);
    }
    project.write("tool/__init__.py", "");
    for line in ["main.py 'a b' é", "--bind cores --env LANG=C.UTF-8 -m tool.train --flag"] {
        project.compare(line).says("imported once for all ranks: base");
    }
}

#[test]
fn a_program_sees_the_same_interpreter() {
    the_interpreter_is_the_same_on("/usr/bin/python3".into());
}

#[test]
#[ignore = "needs the testbed's Pythons"]
fn the_oldest_python_behaves_alike() {
    the_interpreter_is_the_same_on(Python::Oldest.path());
    hazards::check_all(&Python::Oldest.path());
}

#[test]
#[ignore = "needs the testbed's Pythons"]
fn the_newest_python_behaves_alike() {
    the_interpreter_is_the_same_on(Python::Newest.path());
    hazards::check_all(&Python::Newest.path());
}

#[test]
fn tracebacks_and_exit_codes_are_the_same() {
    let project = Project::new();
    project.library("broken", "raise KeyError('in the library')");
    project.library("leaves", "raise SystemExit(6)");
    project.library("breaks_late", "import os\nraise KeyError(os.environ['MASTER_PORT'][:0])");
    let programs = [
        ("import base\ndef step():\n    1 / 0\nstep()", 1),
        ("import base, sys\nsys.exit(7)", 7),
        ("import base, os\nos.abort()", 134),
        ("import base\nimport broken", 1),
        ("import base\nimport breaks_late", 1),
        ("import base\nimport leaves", 6),
        ("import base\nimport absent", 1),
        ("import base\ndef (", 1),
    ];
    for (source, code) in programs {
        project.write("main.py", source);
        let [cold, warm] =
            ["main.py", "--warm main.py"].map(|it| run(&mut project.launch(it)).exits(code));
        assert_eq!(cold.stderr, warm.stderr);
    }
}

#[test]
fn what_cannot_start_warm_is_refused_or_explained() {
    let project = Project::new();
    let refused = |line: &str| run(&mut project.site.launch(line)).exits(2);
    refused("--warm sh -c true").says("--warm needs a Python program, and sh is not one");
    project.write("main.py", "import base\nprint('once')");
    refused("--warm --direct main.py").says("--warm");
    let on_mpi = "--warm --dry-run --launcher openmpi --hosts a:1,b:1 main.py";
    run(&mut project.site.bare(on_mpi)).exits(2).says("--warm needs --no-mpi");

    let outcome = run(&mut project.launch("-v --warm /usr/bin/python3 -c 'print(1)'")).success();
    outcome.says("starting cold, since Python is given -c");
    // A Python that ignores the hook must not run the program an extra time.
    project.site.write("bin/python", "#!/bin/sh\nexec /usr/bin/python3 -E \"$@\"");
    project.write("count.py", "print('ran', file=open('runs', 'a'))");
    run(&mut project.launch("-v --warm bin/python count.py")).success().says("starting cold");
    assert_eq!(fs::read_to_string(project.site.path("runs")).unwrap(), "ran\n");
}

#[test]
fn a_damaged_or_unwritable_record_costs_only_speed() {
    let project = Project::new();
    project.library("lazy", "");
    project.library("outer", "def use():\n    import lazy");
    project.write("main.py", "import outer, observe\nouter.use()\nobserve.done()");
    project.compare("main.py").says("outer, lazy");
    let file =
        fs::read_dir(project.site.path(".cache/launch/warm")).unwrap().next().unwrap().unwrap();
    let whole = fs::read_to_string(file.path()).unwrap();
    let wrong_types = whole.replace("[\"lazy\"", "[7");
    for damaged in ["", "[]", "\u{feff}{", &whole[..whole.len() / 2], &wrong_types] {
        fs::write(file.path(), damaged).unwrap();
        project.run("--warm main.py").success().says("outer, lazy");
    }
    project.run("--warm --env XDG_CACHE_HOME=/dev/null main.py").success().says("outer, lazy");
}
