//! What ends a submitted job for good, and what is left when its head is killed.

use std::fs;

use launch_fixtures::testbed::Backend;
use launch_fixtures::{Running, Signal, program, wait_until};

use super::{Job, together};
use crate::site::Site;

/// How a job is ended, and the reason that its status then gives.
#[derive(Clone, Copy)]
enum By {
    Scancel,
    Stop,
}

impl By {
    fn reason(self) -> &'static str {
        match self {
            Self::Scancel => "scheduler",
            Self::Stop => "stop",
        }
    }

    fn end(self, job: &Job) {
        match self {
            Self::Scancel => drop(job.slurm("scancel ID")),
            Self::Stop => drop(job.ask("stop").success()),
        }
    }
}

fn when_queued(site: &Site, by: By) {
    let job = Job::submit(site, &format!("queued-{}", by.reason()), "--launcher-args=--hold");
    let status = job.status();
    assert_eq!((&status["state"], &status["attempts"]), (&"queued".into(), &[(); 0][..].into()));
    assert!(status["queue_reason"].as_str().unwrap().starts_with("JobHeld"), "{status}");
    assert_eq!(job.slurm("squeue -h -o %j -j ID"), job.name);
    job.ask("stacks").exits(2).says("is queued");
    let following = Running::start(&mut site.bare(&format!("logs -f {}", job.name)));
    by.end(&job);
    job.ends(143, &format!("cancelled/{}", by.reason()));
    following.finish().success();
}

fn when_running(site: &Site, by: By) {
    let job = Job::submit(site, &format!("running-{}", by.reason()), "");
    job.wait_for_attempt(0);
    by.end(&job);
    job.ends(143, &format!("cancelled/{}", by.reason()));
    assert_eq!((job.requeues(), job.notes().matches("saved 0").count()), (0, 2));
}

fn during_the_warning(site: &Site, by: By) {
    let job = Job::submit(site, &format!("warned-{}", by.reason()), "");
    job.touch("slow");
    job.wait_for_attempt(0);
    job.near_the_limit();
    job.wait_for_notes("saving 0 after SIGUSR1", 2);
    let stop = job.folder().join("stop");
    std::thread::scope(|scope| {
        let ending = scope.spawn(|| by.end(&job));
        wait_until("the order to arrive", || ending.is_finished() || stop.exists());
        job.remove("slow");
    });
    let status = job.ask("status").success().stdout;
    // A head that finds the request only as it leaves has ended its attempt for the time limit.
    let is_late = matches!(by, By::Stop) && status.contains("time limit");
    let earlier = if is_late { "cancelled/time_limit " } else { "" };
    job.ends(143, &format!("{earlier}cancelled/{}", by.reason()));
    assert_eq!(job.requeues(), 0);
}

fn between_allocations(site: &Site, by: By) {
    let job = Job::submit(site, &format!("between-{}", by.reason()), "");
    job.wait_for_attempt(0);
    job.near_the_limit();
    job.wait_for_slurm("PENDING");
    super::wait_slowly("the job to show as queued", || job.status()["state"] == "queued");
    by.end(&job);
    job.ends(143, &format!("cancelled/time_limit cancelled/{}", by.reason()));
}

#[test]
#[ignore = "needs root and the test cluster"]
fn scancel_and_stop_end_a_job_on_slurm_for_good_at_any_time() {
    let site = Site::up(Backend::Slurm, 2);
    std::thread::scope(|scope| {
        for when in [when_queued, when_running, during_the_warning, between_allocations] {
            for by in [By::Scancel, By::Stop] {
                let site = &site;
                scope.spawn(move || when(site, by));
            }
        }
    });
    site.assert_idle();
}

/// A job whose head is killed at `point` of its requeue. See `kill-head`.
fn killed_at<'a>(site: &'a Site, point: &str) -> Job<'a> {
    let name = point.replace(' ', "-");
    let point_file = site.path(&format!("{name}.kill"));
    fs::write(&point_file, point).unwrap();
    let mut launch = Job::command(site, &name, "", "rank.py");
    launch.env("KILL_AT", &point_file).env("PATH", site.cluster().path_with([site.path("bin")]));
    let job = Job::of(site, &name, &mut launch);
    job.wait_for_attempt(0);
    job.near_the_limit();
    wait_until("the head to be killed", || !point_file.exists());
    job
}

fn kill_the_head(job: &Job) {
    let id = job.status()["id"].as_str().unwrap().to_owned();
    let is_head = |command: &str| command.contains("--run-submitted") && command.contains(&id);
    job.site.processes().iter().find(|it| is_head(&it.command)).unwrap().signal(Signal::KILL);
}

fn goes_on_once(job: &Job) {
    job.start_again();
    job.wait_for_attempt(1);
    job.touch("done");
    job.ends(0, "cancelled/time_limit succeeded");
    assert_eq!(job.requeues(), 1);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_head_that_is_killed_in_a_requeue_on_slurm_leaves_one_copy_and_a_record() {
    let site = Site::up(Backend::Slurm, 2);
    fs::create_dir(site.path("bin")).unwrap();
    for name in ["bin/squeue", "bin/scontrol"] {
        std::os::unix::fs::symlink(program("submit/kill-head"), site.path(name)).unwrap();
    }
    let while_saving = |site: &Site| {
        let job = Job::submit(site, "saving", "");
        job.touch("slow");
        job.wait_for_attempt(0);
        job.near_the_limit();
        job.wait_for_notes("saving 0", 2);
        kill_the_head(&job);
        job.remove("slow");
        job.ends(137, "error");
        assert!(job.ask("status").stdout.contains("the job's head was killed"));
    };
    // The old ranks are still saving when the next allocation could start.
    let while_slurm_requeues = |site: &Site| {
        let job = Job::submit(site, "completing", "");
        job.touch("slow");
        job.wait_for_attempt(0);
        job.near_the_limit();
        job.wait_for_notes("saving 0", 2);
        job.slurm("scontrol requeue ID");
        kill_the_head(&job);
        job.remove("slow");
        goes_on_once(&job);
    };
    together(
        &site,
        &[
            &while_saving,
            &while_slurm_requeues,
            &|site| drop(killed_at(site, "after squeue").ends(137, "cancelled/time_limit error")),
            &|site| {
                drop(killed_at(site, "before scontrol").ends(137, "cancelled/time_limit error"))
            },
            &|site| goes_on_once(&killed_at(site, "after scontrol")),
        ],
    );
    site.assert_idle();
}
