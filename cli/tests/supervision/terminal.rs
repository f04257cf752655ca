//! Progress bars on a pseudo-terminal, as a terminal emulator shows them.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{FromRawFd, OwnedFd};
use std::process::{Child, Command, Stdio};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use launch_fixtures::{DEADLINE, Signal, run, wait_until};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, kill_process};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::site::Site;

const ROWS: u16 = 24;

pub struct Terminal {
    emulator: Arc<Mutex<vt100::Parser>>,
    device: OwnedFd,
    child: Child,
}

impl Terminal {
    pub fn start(mut command: Command, columns: u16) -> Self {
        let (mut ours, mut theirs) = (0, 0);
        // SAFETY: it writes two new descriptors, which nothing else owns.
        let (mut output, device) = unsafe {
            assert_eq!(
                libc::openpty(&mut ours, &mut theirs, null_mut(), null_mut(), null_mut()),
                0
            );
            (File::from_raw_fd(ours), OwnedFd::from_raw_fd(theirs))
        };
        fcntl_setfd(&output, FdFlags::CLOEXEC).unwrap();
        fcntl_setfd(&device, FdFlags::CLOEXEC).unwrap();
        let emulator = Arc::<Mutex<vt100::Parser>>::default();
        resize(&emulator, &device, columns);
        let shared = Arc::clone(&emulator);
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut buffer) {
                shared.lock().unwrap().process(&buffer[..count]);
            }
        });
        command.stdin(Stdio::null());
        command.stdout(device.try_clone().unwrap()).stderr(device.try_clone().unwrap());
        Self { emulator, device, child: command.spawn().unwrap() }
    }

    pub fn text(&self) -> String {
        self.emulator.lock().unwrap().screen().contents()
    }

    /// Waits until the screen is `expected`, and nothing else.
    #[track_caller]
    fn shows(&self, expected: &[String]) {
        let began = Instant::now();
        loop {
            let screen = self.text();
            let rows: Vec<_> = screen.trim_end().lines().map(str::trim_end).collect();
            if rows == expected || began.elapsed() > DEADLINE {
                return assert_eq!(rows, expected);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn resize(&self, columns: u16) {
        resize(&self.emulator, &self.device, columns);
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn resize(emulator: &Mutex<vt100::Parser>, device: &OwnedFd, columns: u16) {
    let mut emulator = emulator.lock().unwrap();
    emulator.screen_mut().set_size(ROWS.try_into().unwrap(), columns.try_into().unwrap());
    let size = Winsize { ws_row: ROWS, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    tcsetwinsize(device, size).unwrap();
}

#[test]
fn bars_are_redrawn_in_place_and_give_way_to_the_shell_and_the_report() {
    let site = Site::here();
    let script = r"for step in 1 2 3; do
            printf '\r 50%%|█████     | %s/9' $step >&2
            until [ -e after$step ]; do sleep 0.02; done
            [ $RANK$step != 01 ] || echo loss
        done";
    let mut launch = site.launch("--name it --nproc-per-node 3 --prefix '{rank}:' --log-dir logs");
    launch.args(["sh", "-c", script]);
    let terminal = Terminal::start(launch, 33);
    let bars = |cells: usize, step: u32| {
        let gauge = "█".repeat(cells) + &" ".repeat(cells);
        [0, 1, 2].map(|rank| format!("{rank}: 50%|{gauge}| {step}/9")).to_vec()
    };
    wait_until("the logs", || {
        fs::read_dir(site.path("logs")).is_ok_and(|mut it| it.next().is_some())
    });
    let logs = fs::read_dir(site.path("logs")).unwrap().next().unwrap().unwrap().path();
    let note = format!("launch: logs are in {}", logs.display());
    let mut lines = vec![note];
    terminal.shows(&[lines.clone(), bars(10, 1)].concat());
    site.write("after1", "");
    lines.push("0:loss".to_owned());
    terminal.shows(&[lines.clone(), bars(10, 2)].concat());
    resize(&terminal.emulator, &terminal.device, 43);
    let wider = bars(15, 2);
    wait_until("wider bars", || terminal.text().trim_end().ends_with(&wider.join("\n")));

    let follower = Terminal::start(site.bare("logs -f --show 2 it"), 43);
    follower.shows(&["[localhost:2]  50%|█████████         | 2/9".to_owned()]);
    follower.signal(Signal::TERM);
    follower.shows(&[]);

    terminal.signal(Signal::TSTP);
    wait_until("the bars to go", || terminal.text().trim_end().ends_with("0:loss"));
    run(&mut site.bare("stop it")).success();
    wait_until("the report", || terminal.text().trim_end().ends_with("stopped by launch stop"));
    assert!(
        wider.iter().all(|bar| terminal.text().matches(bar).count() == 1),
        "{}",
        terminal.text()
    );
    assert_eq!(terminal.text().matches('%').count(), 3, "{}", terminal.text());
    let log = fs::read_to_string(logs.join("attempt-0/rank-1.log")).unwrap();
    assert!(log.starts_with("\r 50%|█████     | 1/9\r 50%|█████     | 2/9"), "{log:?}");
}
