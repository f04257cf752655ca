//! Jobs inside real containers.

use std::fs;
use std::os::unix::fs::symlink;

use launch_fixtures::testbed::{self, Backend, Cluster};
use launch_fixtures::{Running, Signal, program, run};

use crate::LAUNCH;
use crate::site::Site;

const IMAGE_PATH: &str = "/opt/python/bin:/usr/bin";

/// Makes a root that has a Python of its own and no `launch`, and expects the system's `/usr`.
pub fn make_root(site: &Site) {
    site.write(
        "image/opt/python/bin/python3",
        "#!/bin/sh\nWHOSE=image exec /usr/bin/python3 \"$@\"\n",
    );
    site.write("image/work/where.py", "import os, sys\nprint(os.environ.get('WHOSE'), os.getcwd(), os.path.exists(sys.argv[1]))\n");
    fs::copy(program("supervision/family.sh"), site.path("image/work/family.sh")).unwrap();
    for folder in ["usr", "etc", "proc", "dev", "sys", "tmp"] {
        fs::create_dir(site.path("image").join(folder)).unwrap();
    }
    for link in ["bin", "lib", "lib64"] {
        symlink(format!("usr/{link}"), site.path("image").join(link)).unwrap();
    }
}

crate::on_each_backend!(in_bubblewrap: ssh Ssh, slurm Slurm);
fn in_bubblewrap(backend: Backend) {
    let site = Site::up(backend, 2);
    make_root(&site);
    let wrap = format!(
        "bwrap --bind {} / --ro-bind /usr /usr --proc /proc --dev /dev --tmpfs /tmp --setenv PATH {IMAGE_PATH}",
        site.path("image").display()
    );
    a_job_runs_and_ends(&site, &wrap);
}

crate::on_each_backend!(in_apptainer: ssh Ssh, slurm Slurm, mpich Mpich);
fn in_apptainer(backend: Backend) {
    let site = Site::up(backend, 2);
    make_root(&site);
    site.write(
        "image/.singularity.d/env/90-environment.sh",
        &format!("export PATH={IMAGE_PATH}\n"),
    );
    // In a user namespace, as an installation without setuid runs for everybody. From a folder,
    // since in a SIF file this build's FUSE driver hangs even `stat`.
    let wrap = format!(
        "{} --silent exec --userns --contain --bind /usr {}",
        testbed::apptainer().display(),
        site.path("image").display()
    );
    a_job_runs_and_ends(&site, &wrap);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn in_podman_the_agent_comes_through_stdin_or_the_hint_gives_the_mount() {
    let site = Site::Cluster(Cluster::up(2).with_podman(), Backend::Ssh);
    let launch = |backend: &str, options: &str| {
        let wrap = format!("podman run --rm {options} localhost/job:1");
        let mut launch = site.bare("--hosts node[0-1]:1 --cwd / --prefix ''");
        run(launch.args(["--launcher", backend, "--wrap", &wrap, "sh", "-c", "ls /bin/busybox"]))
    };
    assert_eq!(launch("ssh", "-i").success().sorted_lines(), ["/bin/busybox"; 2]);
    let mount = format!("-v {LAUNCH}:{LAUNCH}:ro");
    launch("pdsh", "-i").exits(125).says(&mount);
    assert_eq!(launch("pdsh", &mount).success().sorted_lines(), ["/bin/busybox"; 2]);
    site.assert_idle();
}

fn a_job_runs_and_ends(site: &Site, wrap: &str) {
    let options = format!("--hosts node[0-1]:2 --wrap '{wrap}' --cwd /work --grace 1 --stdin all");
    let outcome = run(site.launch(&options).args(["--prefix", "", "where.py", LAUNCH])).success();
    assert_eq!(outcome.sorted_lines(), ["image /work False"; 4]);

    type Fault<'a> = &'a dyn Fn(&mut Running);
    let kill_agent = |is_worker: bool| {
        let mut agents = site.cluster().processes("node1");
        agents.retain(|it| it.command.starts_with("/proc/self/fd/"));
        let has_agent_parent = |parent| agents.iter().any(|it| it.pid == parent);
        let victim = agents.iter().find(|it| has_agent_parent(it.parent) == is_worker);
        victim.unwrap().signal(Signal::KILL);
    };
    let faults: [(Fault<'_>, i32); 5] = [
        (&|job| job.write("[ $RANK = 3 ] && exit 7; wait\n"), 7),
        (&|job| job.signal(Signal::INT), 130),
        (&|job| job.signal(Signal::KILL), 137),
        (&|_| kill_agent(false), 125),
        (&|_| kill_agent(true), 125),
    ];
    for (fault, code) in faults {
        let mut job = Running::start(site.launch(&options).arg("./family.sh"));
        job.wait_for_count("] up", 4);
        fault(&mut job);
        job.finish().exits(code);
        site.assert_idle();
    }
}
