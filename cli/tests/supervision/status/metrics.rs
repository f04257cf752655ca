//! `--metrics`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use launch_fixtures::{run, testbed, wait_until};

use super::second_attempt;
use crate::joining::Meeting;
use crate::site::Site;

fn address_in(stderr: &str) -> String {
    let (_, rest) = stderr.split_once("metrics are at http://").unwrap();
    rest.split_once("/metrics").unwrap().0.to_owned()
}

/// The status line of the answer to `request`, and its body.
fn ask(address: &str, request: &str) -> (String, String) {
    let (mut connection, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    connection.write_all(request.as_bytes()).unwrap();
    connection.read_to_string(&mut answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    (head.lines().next().unwrap().to_owned(), body.to_owned())
}

fn scrape(address: &str) -> String {
    let (status, body) = ask(address, "GET /metrics?a=b HTTP/1.1\r\nHost: x\r\n\r\n");
    assert_eq!(status, "HTTP/1.1 200 OK");
    body
}

#[test]
fn a_detached_job_serves_its_metrics_on_loopback_whatever_other_clients_do() {
    let site = Site::here();
    let address = address_in(&second_attempt(&site, "--metrics 0").1.stderr);
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    let mut silent = Vec::from_iter((0..40).map(|_| TcpStream::connect(&address).unwrap()));
    silent.last_mut().unwrap().write_all(b"GET /metr").unwrap();
    for (request, status) in [
        ("GET /other HTTP/1.0\r\n\r\n", "404"),
        ("DELETE /metrics HTTP/1.1\r\n\r\n", "405"),
        ("\x16\x03\x01", "400"),
    ] {
        assert!(ask(&address, request).0.contains(status), "{request}");
    }
    let page = scrape(&address);
    for expected in [
        "job_name=\"it\"} 1\n",
        "\nlaunch_phase{phase=\"running\"} 1\n",
        "\nlaunch_attempt 1\n",
        "\nlaunch_attempts_ended_total{outcome=\"failed\"} 1\n",
        "\nlaunch_goodput_ratio ",
        "\nlaunch_rank_step{rank=\"2\",host=\"",
    ] {
        assert!(page.contains(expected), "{expected}: {page}");
    }
    run(&mut site.bare("stop it")).success();
    site.assert_idle();
}

#[test]
fn a_port_in_use_is_refused_before_anything_starts() {
    let (site, taken) = (Site::here(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = taken.local_addr().unwrap();
    for detach in ["", "--detach"] {
        let outcome = site.run(&format!("{detach} --metrics {address}"), "touch ran").exits(2);
        outcome.says(&format!("cannot serve --metrics at {address}")).says("hint:");
    }
    assert!(!site.path("ran").exists() && !site.path(super::JOBS).exists());
}

#[test]
fn only_the_head_of_a_joined_job_serves_them_and_for_every_rank() {
    let (meeting, options) = (Meeting::new(), "--num-nodes 2 --metrics 0");
    let script = "until [ -e go ]; do sleep 0.05; done";
    let mut head = meeting.lead(&mut meeting.command(options, script));
    let member = meeting.start(options, script);
    head.wait_for("/metrics\n");
    let address = address_in(&head.stderr());
    wait_until("both ranks", || scrape(&address).matches("\nlaunch_rank_slow{").count() == 2);
    meeting.site.write("go", "");
    head.finish().success();
    assert!(!member.finish().success().stderr.contains("metrics"));
}

#[test]
fn a_joined_job_whose_head_cannot_have_the_port_is_stopped() {
    let (meeting, taken) = (Meeting::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let options = format!("--num-nodes 2 --metrics {}", taken.local_addr().unwrap());
    let head = meeting.start(&options, "touch ran");
    head.finish().exits(2).says("cannot serve --metrics");
    assert!(!meeting.site.path("ran").exists());
}

#[test]
#[ignore = "needs promtool, which fixtures/testbed installs"]
fn promtool_accepts_the_metrics() {
    let site = Site::here();
    let address = address_in(&second_attempt(&site, "--metrics 0").1.stderr);
    let page = scrape(&address);
    run(&mut site.bare("stop it")).success();
    assert!(page.contains("launch_rank_memory_bytes{"), "{page}");
    site.write("page", &page);
    let mut check = site.command("sh");
    let checked = run(check.args(["-c", r#""$0" check metrics <page"#]).arg(testbed::promtool()));
    assert_eq!(checked.success().stderr, "");
}
