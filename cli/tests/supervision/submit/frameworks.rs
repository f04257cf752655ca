//! Real training across allocations.

use launch_fixtures::testbed::{Backend, Python};
use launch_fixtures::{program, wait_until};

use super::{Job, WARNING, slurm, together};
use crate::site::Site;

fn submit<'a>(site: &'a Site, name: &str, options: &str, script: &str) -> Job<'a> {
    let mut words = script.split(' ');
    let mut launch = Job::command(site, name, options, words.next().unwrap());
    launch.args(words).env("PATH", site.cluster().path_with([Python::Transformers.bin()]));
    Job::of(site, name, launch.env("OMP_NUM_THREADS", "1"))
}

/// Waits until `attempt` has made some steps.
fn wait_for_steps(job: &Job, attempt: u32) {
    wait_until(&format!("steps of attempt {attempt} of {}", job.name), || {
        let notes = job.notes();
        let since = notes.split_once(&format!("resumed {attempt} ")).unwrap_or_default().1;
        since.matches("step ").count() >= 3
    });
}

/// Checks that each attempt began at the last checkpoint, and gives the steps that each lost.
fn lost_steps(job: &Job) -> Vec<u64> {
    let (notes, mut lost, mut step, mut saved) = (job.notes(), Vec::new(), 0, 0);
    for line in notes.lines() {
        let number: u64 = line.rsplit(' ').next().unwrap().parse().unwrap();
        match line.split(' ').next().unwrap() {
            "step" => step = number,
            "saved" => saved = number,
            "resumed" if step > 0 => {
                // A rank may be killed between writing a checkpoint and noting that.
                assert!(number == saved || number == step, "{notes}");
                lost.push(step.saturating_sub(number));
            }
            _ => {}
        }
    }
    lost
}

/// Takes a job through its time limit, and to its end.
fn resumes_after_the_limit(job: &Job) {
    wait_for_steps(job, 0);
    job.near_the_limit();
    job.start_again();
    wait_for_steps(job, 1);
    job.touch("done");
    job.ends(0, "cancelled/time_limit succeeded");
    assert_eq!(job.requeues(), 1);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_pytorch_run_on_slurm_outlasts_a_time_limit_a_preemption_and_two_crashes() {
    let site = Site::up(Backend::Slurm, 2);
    slurm(&site, "scontrol create partition=urgent Nodes=ALL PriorityTier=10");
    let job = submit(&site, "ft", "--max-restarts 1 --progress 'step (\\d+)'", "train.py");
    // There is no process on the login node that could be killed.
    assert_eq!(site.cluster().processes("login"), []);

    wait_for_steps(&job, 0);
    job.near_the_limit();
    job.start_again();
    wait_for_steps(&job, 1);
    slurm(&site, "sbatch -p urgent -N2 --exclusive -o /dev/null --wrap true");
    job.start_again();
    wait_for_steps(&job, 2);
    job.touch("crash");
    wait_for_steps(&job, 3);
    site.cluster().crash("node0");
    // Slurm would do this by itself after `SlurmdTimeout`.
    slurm(&site, "scontrol update node=node0 state=down reason=crashed");
    site.cluster().reboot("node0");
    job.start_again();
    wait_for_steps(&job, 4);
    job.touch("done");

    let ends = "cancelled/time_limit cancelled/preempted failed host_lost/node_failure succeeded";
    let status = job.ends(0, ends);
    assert!(status["goodput"].as_f64().unwrap() > 0.0, "{status}");
    let page = job.ask("status").stdout;
    for cause in ["for the time limit", "preempted by", "rank 1 on node1 was killed", "node0: the"]
    {
        assert!(page.contains(cause), "{page}");
    }
    let lost = lost_steps(&job);
    assert!(lost.len() == 4 && lost[..2] == [0, 0] && lost.iter().all(|it| *it <= 5), "{lost:?}");
    // Each step adds the number of ranks to the weight, so none was left out or counted twice.
    let notes = job.notes();
    let last = notes.lines().last().unwrap().strip_prefix("finished at ").unwrap();
    let (step, weight) = last.split_once(" with ").unwrap();
    assert_eq!(2 * step.parse::<u64>().unwrap(), weight.parse::<u64>().unwrap());
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_pytorch_run_outlasts_a_time_limit_on_slurm_old() {
    let site = Site::up(Backend::SlurmOld, 2);
    let job = submit(&site, "ft", "", "train.py");
    resumes_after_the_limit(&job);
    assert_eq!(lost_steps(&job), [0]);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn lightning_and_transformers_resume_after_slurms_time_limit() {
    let site = Site::up(Backend::Slurm, 2);
    let recipe = |site: &Site, name, options: &str| {
        let job = submit(site, name, options, &format!("{name}_recipe.py"));
        resumes_after_the_limit(&job);
        assert_eq!(lost_steps(&job), [0], "{}", job.notes());
    };
    let requeued_by_lightning = |site: &Site| {
        let job = submit(site, "own", "--num-nodes 1", "lightning_recipe.py own");
        resumes_after_the_limit(&job);
        job.ask("logs").says("Requeued SLURM job");
        assert_eq!(lost_steps(&job).len(), 1);
    };
    together(
        &site,
        &[
            &|site| recipe(site, "lightning", ""),
            &|site| recipe(site, "trainer", &format!("--checkpoint-signal TERM@{WARNING}s")),
            &requeued_by_lightning,
        ],
    );
}

#[test]
fn the_manual_has_the_recipes_that_are_tested() {
    let manual = include_str!("../../../../docs/reference/submitting.md");
    for name in ["lightning", "trainer"] {
        let text = std::fs::read_to_string(program(&format!("submit/{name}_recipe.py"))).unwrap();
        let class = text.split("\n\n\n").find(|part| part.starts_with("class SaveAndExit"));
        let resume = text.lines().find(|line| line.starts_with("trainer."));
        assert!(manual.contains(class.unwrap()) && manual.contains(resume.unwrap()), "{name}");
    }
}
