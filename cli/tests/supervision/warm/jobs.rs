//! Warm ranks in a running job: edits, standbys, spares, signals and every backend.

use std::fs;

use launch_fixtures::testbed::{Backend, Process, Python};
use launch_fixtures::{Running, Signal, run, wait_until};

use super::Project;
use crate::site::Site;

/// Prints the version of each part, and waits.
const WAITS: &str = "import os, time, base, lib, own\n\
    print('attempt', os.environ['LAUNCH_ATTEMPT'], 'lib', lib.X, 'own', own.X, os.getpid(), flush=True)\n\
    time.sleep(1000)";

fn waiting_project(site: Site) -> Project {
    let project = Project::at(site, "/usr/bin/python3".into());
    project.library("lib", "X = 1");
    project.write("own.py", "X = 1");
    project.write("main.py", WAITS);
    project
}

fn restart(project: &Project, job: &mut Running, expected: &str) {
    run(&mut project.site.bare("restart job")).success();
    job.wait_for_count(expected, 2);
}

/// The job's Python processes that are not ranks.
fn waiting_interpreters(project: &Project, job: &Running) -> Vec<Process> {
    let is_rank = |it: &Process| job.stdout().contains(&format!(" {}\n", it.pid));
    let all = project.site.processes().into_iter();
    all.filter(|it| it.name.starts_with("python") && !is_rank(it)).collect()
}

fn stop(project: &Project, job: Running) -> launch_fixtures::Outcome {
    job.signal(Signal::INT);
    let outcome = job.finish().exits(130);
    project.site.assert_idle();
    outcome
}

#[test]
fn a_restart_runs_what_is_on_disk() {
    let project = waiting_project(Site::here());
    let mut job =
        Running::start(&mut project.launch("-v --warm --name job --nproc-per-node 2 main.py"));
    job.wait_for_count("attempt 0 lib 1 own 1", 2);
    project.write("own.py", "import json\nX = 22");
    restart(&project, &mut job, "attempt 1 lib 1 own 22");
    assert_eq!(project.imports_of("lib"), 1, "an edit of the user's code needs no new import");

    project.library("lib", "import os\nX = os.getenv('SETTING', 33)");
    restart(&project, &mut job, "attempt 2 lib 33 own 22");
    project.write("main.py", &format!("import os\nos.environ['SETTING'] = '44'\n{WAITS}"));
    restart(&project, &mut job, "attempt 3 lib 44 own 22");
    project.write("lib.py", "X = 55");
    restart(&project, &mut job, "attempt 4 lib 55 own 22");
    stop(&project, job).says("lib.py has changed").says("the program begins with have changed");
}

#[test]
fn a_crash_of_the_template_costs_only_speed() {
    let project = waiting_project(Site::here());
    let mut job =
        Running::start(&mut project.launch("-v --warm --name job --nproc-per-node 2 main.py"));
    job.wait_for_count("attempt 0", 2);
    let [template] = &waiting_interpreters(&project, &job)[..] else { panic!("{}", job.stderr()) };
    template.signal(Signal::KILL);
    restart(&project, &mut job, "attempt 1 lib");
    stop(&project, job).says("importing again, since the template has exited");

    let crashes_once = "import os\nif not os.path.exists('crashed'):\n    open('crashed', 'w').close(); os.abort()\nX = 1";
    project.library("lib", crashes_once);
    let mut job = Running::start(&mut project.launch("-v --warm --nproc-per-node 2 main.py"));
    job.wait_for_count("attempt 0 lib", 2);
    stop(&project, job).says("starting cold, since the template has exited");
}

#[test]
fn a_job_can_be_stopped_while_its_template_imports() {
    let project = waiting_project(Site::here());
    project.library("lib", "import time\ntime.sleep(1000)");
    let job = Running::start(&mut project.launch("--warm main.py"));
    wait_until("the import to begin", || project.imports_of("lib") == 1);
    stop(&project, job);
}

fn standbys_import_what_is_not_shared(is_portable: bool) {
    let project = waiting_project(Site::here());
    project.library("lib", "import os\nX = os.environ['RANK']\nimport rest");
    project.library("rest", "");
    let mut command = project.launch("-v --warm --name job --nproc-per-node 2 main.py");
    let mut job = Running::start(command.env("LAUNCH_PORTABLE", u8::from(is_portable).to_string()));
    job.wait_for_count("attempt 0 lib", 2);
    wait_until("the standbys to import", || project.imports_of("rest") == 4);
    let standbys = waiting_interpreters(&project, &job);
    restart(&project, &mut job, "attempt 1 lib");
    for rank in 0..2 {
        let was = |it: &Process| {
            job.stdout().contains(&format!(":{rank}] attempt 1 lib {rank} own 1 {}\n", it.pid))
        };
        assert!(standbys.iter().any(was), "{}{}", job.stdout(), job.stderr());
    }
    stop(&project, job).says("imported ahead for each rank:");
}

#[test]
fn standbys_finish_an_import_that_reads_the_rank() {
    standbys_import_what_is_not_shared(false);
}

#[test]
fn without_fork_each_ranks_next_interpreter_starts_ahead() {
    standbys_import_what_is_not_shared(true);
}

#[test]
fn a_standby_leaves_the_running_ranks_files_alone() {
    let project = waiting_project(Site::here());
    project.library(
        "lib",
        "import os\nRANK = os.environ['RANK']\nimport rest\nX = open('log' + RANK, 'w', buffering=1)",
    );
    project.library("rest", "");
    project.write(
        "main.py",
        "import os, time, lib\nprint('ran', file=lib.X)\n\
         print('attempt', os.environ['LAUNCH_ATTEMPT'], flush=True)\ntime.sleep(1000)",
    );
    let mut job =
        Running::start(&mut project.launch("-v --warm --name job --nproc-per-node 2 main.py"));
    wait_until("the standbys to import", || project.imports_of("rest") == 4);
    restart(&project, &mut job, "] attempt 1");
    assert_eq!(fs::read_to_string(project.site.path("log1")).unwrap(), "ran\n");
    stop(&project, job).says("each rank finishes importing lib itself, since that overwrites");
}

#[test]
fn a_restart_follows_a_link_to_another_release_of_the_program() {
    let project = waiting_project(Site::here());
    for (release, source) in [("first", "import lib"), ("second", "import lib, own")] {
        let ending = "import time\nprint('has', lib.X, flush=True)\ntime.sleep(1000)";
        project.write(&format!("{release}/main.py"), &format!("{source}\n{ending}"));
    }
    project.write("second/own.py", "import lib\nlib.X += 1");
    project.write("second/lib.py", "X = 10");
    let link = project.site.path("current");
    std::os::unix::fs::symlink("first", &link).unwrap();
    let mut job =
        Running::start(&mut project.launch("--warm --name job --nproc-per-node 2 current/main.py"));
    job.wait_for_count("has 1\n", 2);
    fs::remove_file(&link).unwrap();
    std::os::unix::fs::symlink("second", &link).unwrap();
    restart(&project, &mut job, "has 11\n");
    stop(&project, job);
}

#[test]
fn signals_stdin_and_stacks_reach_a_warm_rank() {
    let project = Project::new();
    project.write(
        "main.py",
        "import base, signal, sys, time\n\
         signal.signal(signal.SIGUSR1, lambda *_: print('got USR1', flush=True))\n\
         print('read', input(), flush=True)\n\
         def idle():\n    while True: time.sleep(1000)\nidle()",
    );
    let mut job =
        Running::start(&mut project.launch("--warm --name job --hang-timeout 10m main.py"));
    job.write("typed\n");
    job.wait_for("read typed");
    job.signal(Signal::USR1);
    job.wait_for("got USR1");
    let stacks = run(&mut project.site.bare("stacks job")).success();
    assert!(stacks.stdout.contains("line 5 in idle"), "{stacks}");
    job.signal(Signal::KILL);
    project.site.assert_idle();
    assert_eq!(project.imports_of("base"), 1);
}

crate::on_each_backend!(ranks_start_warm);
fn ranks_start_warm(backend: Backend) {
    let project = Project::at(Site::up(backend, 2), "/usr/bin/python3".into());
    project.write(
        "main.py",
        "import base, observe, os\nobserve.done(os.environ['FROM_SETUP'], os.environ['WRAPPED'])",
    );
    let line = "--warm --no-mpi --hosts node0:2,node1:2 --max-restarts 1 --setup 'export FROM_SETUP=a' --wrap 'env WRAPPED=b' main.py";
    let outcome = run(&mut project.launch(line)).success();
    assert_eq!(outcome.stdout.matches("attempt 1: 'a' 'b'").count(), 4, "{outcome}");
    assert_eq!(project.imports_of("base"), 2, "once on each host");
    project.site.assert_idle();
}

fn spare_takes_over(project: &Project, jobs: &mut [Running]) {
    wait_until("the spare to import too", || project.imports_of("lib") == 3);
    let printed = |jobs: &[Running], text| {
        jobs.iter().map(|it| it.stdout().matches(text).count()).sum::<usize>()
    };
    wait_until("the first attempt", || printed(jobs, "attempt 0 lib") == 4);
    project.site.cluster().crash("node1");
    wait_until("the second attempt", || printed(jobs, "attempt 1 lib") == 4);
    assert_eq!(project.imports_of("lib"), 3);
}

const WITH_A_SPARE: &str = "--warm --num-nodes 2 --max-restarts 1 --host-timeout 4 --grace 1";

crate::on_each_backend!(a_spare_is_warm: ssh Ssh);
fn a_spare_is_warm(backend: Backend) {
    let project = waiting_project(Site::up(backend, 3));
    let line = format!("{WITH_A_SPARE} --hosts node0:2,node1:2,node2:2 main.py");
    spare_takes_over(&project, &mut [Running::start(&mut project.launch(&line))]);
}

#[test]
#[ignore = "needs the test cluster"]
fn a_spare_of_a_joined_job_is_warm() {
    let project = waiting_project(Site::up(Backend::Ssh, 3));
    let start = |host| {
        let line = format!(
            "{WITH_A_SPARE} --nproc-per-node 2 --join node0:29400 --python /usr/bin/python3 main.py"
        );
        let packages = format!("PYTHONPATH={}", project.site.path("venv/site-packages").display());
        let mut command = project.site.cluster().on(host);
        Running::start(
            command.args(["env", &packages, crate::LAUNCH]).args(crate::site::words(&line)),
        )
    };
    let mut jobs = vec![start("node0"), start("node1")];
    jobs[1].wait_for_count("attempt 0", 2);
    jobs.push(start("node2"));
    spare_takes_over(&project, &mut jobs);
}

#[test]
#[ignore = "needs PyTorch"]
fn the_store_of_torchrun_is_forked_too() {
    let project = Project::new();
    project.write(
        "main.py",
        "import os, torch.distributed as dist, observe\ndist.init_process_group('gloo')\n\
         if observe.RANK == '0': print(os.popen(f'ps -o args= --ppid {os.getppid()}').read())\n\
         observe.done(dist.get_rank())",
    );
    let mut command = project
        .site
        .bare("torchrun --warm --standalone --nproc-per-node 2 --max-restarts 1 main.py");
    let path = std::env::join_paths([Python::Torch.bin(), "/usr/bin".into()]).unwrap();
    let outcome = run(command.env("PATH", path)).success();
    assert!(!outcome.stderr.contains("healthy"), "{outcome}");
    // The template, the store and two ranks, in each of two attempts.
    assert_eq!(outcome.stdout.matches("-u main.py").count(), 8, "{outcome}");
    project.site.assert_idle();
    assert!(fs::exists(project.site.path(".cache/launch/warm")).unwrap());
}
