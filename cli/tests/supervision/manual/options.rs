//! The guides that show options and dialects. Their `train.py` only says that it has started, since
//! other tests run the frameworks themselves.

use std::fs;

use launch_fixtures::testbed::{self, Backend};
use launch_fixtures::{Outcome, Running, Signal, wait_until, write};

use super::{Page, Shell, Step};
use crate::containers::make_root;
use crate::site::Site;

const STARTED: &str = "print('started')\n";
/// It stays until the file `go` exists.
const STAYING: &str = "import os, time\nprint('step 1')\n\
    while not os.path.exists('go'):\n    time.sleep(0.05)\n";
/// It prints what is posted to it.
const WEBHOOK: &str = "from http.server import *
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers['Content-Length'])).decode())
        self.send_response(200)
        self.end_headers()
server = HTTPServer(('127.0.0.1', 8080), Handler)
print('ready')
server.serve_forever()
";

fn steps<const N: usize>(guide: &str) -> [Step; N] {
    Page::read(&format!("docs/guides/{guide}.md")).steps()
}

#[track_caller]
fn assert_started(outcome: Outcome, processes: usize) {
    let outcome = outcome.success();
    assert_eq!(outcome.stdout.matches("started\n").count(), processes, "{outcome}");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn their_commands_run() {
    let site = Site::up(Backend::Ssh, 32);
    let shell = Shell::with_system_python(&site);
    site.write("hostfile", "node0 slots=2\nnode1 slots=2\n");
    site.write("train.py", STARTED);

    // The page's output is that of a cluster with GPUs, and one host that differs.
    let [check] = steps("check");
    let outcome = shell.run(&check.command).success();
    assert!(outcome.stdout.contains("32 hosts checked: "), "{outcome}");
    for step in steps::<2>("jax") {
        assert_started(shell.run(&step.command), 4);
    }
    mindspore(&shell);
    migrating(&shell);
    environments(&shell);
    monitoring(&shell);
    site.assert_idle();
}

/// Runs `line` on node0, and with `second` in place of `first` on node1.
fn on_two_hosts(shell: &Shell, line: &str, [first, second]: [&str; 2]) -> [Outcome; 2] {
    std::thread::scope(|scope| {
        let other = scope.spawn(|| shell.run_on("node1", &line.replace(first, second)));
        [shell.run_on("node0", line), other.join().unwrap()]
    })
}

fn mindspore(shell: &Shell) {
    let [from_one_host, _comment, msrun] = steps("mindspore");
    let outcome = shell.run(&from_one_host.command).success();
    assert_eq!(outcome.stdout.matches("started\n").count(), 32 + 1, "{outcome}");

    shell.run_on("node0", "ip address add 10.0.0.1/32 dev net0").success();
    shell.run_on("node1", "ip route add 10.0.0.1 dev net0").success();
    for outcome in on_two_hosts(shell, &msrun.command, ["--node_rank=0", "--node_rank=1"]) {
        outcome.success();
    }
    assert_eq!(fs::read_to_string(shell.folder.join("logs/worker_15.log")).unwrap(), "started\n");
}

fn migrating(shell: &Shell) {
    // The `dialects` tests run the commands for Accelerate.
    let [deepspeed, torchrun, link, again, _, _, _] = steps("migrating");
    for step in [deepspeed, again] {
        assert_started(shell.run(&step.command), 4);
    }
    shell.run(&format!("mkdir ~/bin && {}", link.command)).success();
    let through_the_link = torchrun.command.replace("launch torchrun", "~/bin/torchrun");
    for line in [torchrun.command, through_the_link] {
        for outcome in on_two_hosts(shell, &line, ["--node-rank 0", "--node-rank 1"]) {
            assert_started(outcome, 8);
        }
    }
}

fn environments(shell: &Shell) {
    let [setup, wrap, sync] = steps("environments");
    let (site, home) = (shell.site, shell.site.cluster().home());
    write(home.join("bin/module"), "#!/bin/sh\n[ \"$*\" = 'load cuda' ]\n");
    write(home.join("venv/bin/activate"), "echo active >>~/activated\n");
    // The image is a folder and needs no setuid, as in `containers`.
    let apptainer = testbed::apptainer().with_file_name("");
    let profile = "export APPTAINER_USERNS=1 APPTAINER_BIND=/usr";
    write(home.join(".bashrc"), format!("{profile} PATH=~/bin:{}:$PATH\n", apptainer.display()));
    make_root(site);
    fs::rename(site.path("image"), site.path("image.sif")).unwrap();

    assert_started(shell.run(&format!("PATH=~/bin:$PATH {}", setup.command)), 4);
    assert_eq!(fs::read_to_string(home.join("activated")).unwrap(), "active\n".repeat(2));
    assert_started(shell.run(&wrap.command), 4);
    fs::remove_dir_all(site.path("image.sif")).unwrap();
    assert_started(shell.run(&sync.command), 4);
}

fn monitoring(shell: &Shell) {
    let [detach, watch, serve, scrape, notify] = steps("monitoring");
    let site = shell.site;
    site.write("train.py", STAYING);
    shell.run(&detach.command).success();
    std::thread::scope(|scope| {
        let watching = scope.spawn(|| shell.run(&format!("{} >watched", watch.command)));
        let serving = scope.spawn(|| shell.run(&serve.command));
        let has = |text| fs::read_to_string(site.path("watched")).is_ok_and(|it| it.contains(text));
        wait_until("the table of ranks", || has("RANKS"));
        shell.repeat(&format!("{} || true", scrape.command), |it| {
            it.stdout.contains("launch_ranks 1")
        });
        site.write("go", "");
        for thread in [watching, serving] {
            thread.join().unwrap().success();
        }
        assert!(has("exited 0"));
    });

    site.write("webhook.py", WEBHOOK);
    let mut webhook = Running::start(site.command("python3").args(["-u", "webhook.py"]));
    webhook.wait_for("ready");
    shell.run(&format!("WEBHOOK=http://127.0.0.1:8080 {}", notify.command)).success();
    webhook.wait_for("\"exit_code\":0");
    webhook.signal(Signal::TERM);
    webhook.finish();
}
