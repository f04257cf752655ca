//! Each launcher is told from the others that go by its name.

use std::path::Path;
use std::process::Command;

use launch_fixtures::run;
use launch_fixtures::testbed::{Backend, Cluster};
use serde_json::Value;

use crate::{LAUNCH, write_script};

/// The version of each launcher that `command` finds.
fn found(command: &mut Command) -> Vec<(String, String)> {
    let listing = run(command.args(["runners", "--json"])).success().stdout;
    let entries: Vec<Value> = serde_json::from_str(&listing).unwrap_or_default();
    let text = |entry: &Value, key| Some(entry[key].as_str()?.to_owned());
    // It runs the user's command, so it is found everywhere.
    let entries = entries.iter().filter(|entry| entry["name"] != "exec");
    entries.filter_map(|entry| text(entry, "name").zip(text(entry, "version"))).collect()
}

fn with_only(folder: &Path) -> Command {
    let mut command = Command::new(LAUNCH);
    command.env_clear().env("PATH", folder).current_dir(folder);
    command
}

#[test]
fn a_missing_launcher_is_a_failure_of_the_cluster() {
    let empty = tempfile::tempdir().unwrap();
    for backend in Backend::ALL {
        let flags = ["--launcher", backend.launcher(), "--hosts", "a:1,b:1", "/bin/true"];
        run(with_only(empty.path()).args(flags)).exits(125).says("is not on PATH").says("hint: ");
    }
}

#[test]
fn srun_is_not_asked_while_its_configuration_is_missing() {
    let bin = tempfile::tempdir().unwrap();
    write_script(&bin.path().join("srun"), "echo slurm 24.05.1");
    assert_eq!(found(&mut with_only(bin.path()))[1], ("slurm".into(), "Slurm 24.05.1".into()));
    let mut command = with_only(bin.path());
    command.env("SLURM_CONF", "/no/slurm.conf").args(["--launcher", "slurm", "/bin/true"]);
    run(&mut command).exits(125).says("/no/slurm.conf");
}

#[test]
fn mvapich_is_known_by_the_tools_beside_its_launcher() {
    for (tool, banner, version) in [
        ("mpiname", "MVAPICH2-GDR 2.3.7 Wed March 02", "MVAPICH2-GDR 2.3.7"),
        ("mpichversion", "MVAPICH Version:   3.0", "MVAPICH 3.0"),
    ] {
        let bin = tempfile::tempdir().unwrap();
        write_script(&bin.path().join("mpiexec"), "echo 'HYDRA build details: Version: 3.2.1'");
        write_script(&bin.path().join(tool), &format!("echo '{banner}'"));
        assert_eq!(found(&mut with_only(bin.path()))[1..], [("mvapich".into(), version.into())]);
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn the_real_mpis_are_told_apart() {
    let cluster = Cluster::up(1);
    for (backend, name) in [
        (Backend::OpenMpi4, "Open MPI 4."),
        (Backend::OpenMpi5, "Open MPI 5."),
        (Backend::Mpich, "MPICH 5."),
        (Backend::IntelMpi, "Intel MPI 2021."),
        (Backend::Mvapich, "MVAPICH 4.1"),
    ] {
        let mut mpis = found(cluster.login(backend).arg(LAUNCH));
        let others = ["local", "ssh", "pdsh", "slurm", "kubernetes"];
        mpis.retain(|(runner, _)| !others.contains(&runner.as_str()));
        let [(runner, version)] = &mpis[..] else { panic!("{backend:?} gave {mpis:?}") };
        assert!(runner == backend.launcher() && version.starts_with(name), "{mpis:?}");

        let other = if runner == "openmpi" { "mpich" } else { "openmpi" };
        let flags = [LAUNCH, "--launcher", other, "--hosts", "node0:1", "echo", "started"];
        let outcome = run(cluster.login(backend).args(flags)).exits(125).says(name);
        assert_eq!(outcome.says(&format!("--launcher {runner}")).stdout, "");
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_wrapped_open_mpi_that_calls_itself_openrte_is_recognised() {
    let cluster = Cluster::up(1);
    let bin = cluster.shared().join("bin");
    write_script(&bin.join("mpirun"), r#"exec /usr/bin/orterun "$@""#);
    let wrapped = |words: &[&str]| {
        run(cluster.on("login").env("PATH", cluster.path_with([&bin])).args(words)).success().stdout
    };
    assert!(wrapped(&["mpirun", "--version"]).contains("OpenRTE"));
    let job = [LAUNCH, "--launcher", "openmpi", "--hosts", "node0:1", "hostname"];
    assert_eq!(wrapped(&job), "node0\n");
}
