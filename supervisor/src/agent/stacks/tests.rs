//! A thread that serves fixed answers stands in for a rank.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;

use serde_json::json;

use super::*;
use crate::protocol::Record;

const NOT_FOUND: &str = "HTTP/1.1 404 Not Found\r\n\r\n";

fn ok(body: impl std::fmt::Display) -> String {
    format!("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{body}")
}

fn entry(group: &str, number: u64, state: &str) -> serde_json::Value {
    json!({"process_group": [group, ""], "collective_seq_id": number, "is_p2p": false,
        "profiling_name": "nccl:all_reduce", "input_sizes": [[2, 3]], "input_dtypes": ["Float"],
        "retired": false, "state": state, "time_created_ns": 1000 + number})
}

fn dump(entries: &[serde_json::Value]) -> String {
    ok(json!({"entries": entries, "pg_config": {"split": {"ranks": "[3, 1]"}}}))
}

/// A folder in which rank 1 has joined a world, and the socket that it would serve.
fn joined() -> (tempfile::TempDir, UnixListener) {
    let folder = tempfile::tempdir().unwrap();
    let id = json!({"name": "0", "first": 0, "size": 4, "generation": 1});
    let note = json!({"pid": 7, "ns": 1000, "id": id});
    fs::write(folder.path().join("rank1.groups"), note.to_string()).unwrap();
    let listener = UnixListener::bind(folder.path().join("rank1.socket")).unwrap();
    (folder, listener)
}

/// What the agent makes of a rank that gives these answers for Gloo and for NCCL.
fn read(gloo: &str, nccl: &str) -> Option<Record> {
    let ((folder, listener), answers) = (joined(), [gloo, nccl].map(str::to_owned));
    std::thread::spawn(move || {
        for mut client in listener.incoming().take(2).map(Result::unwrap) {
            let lines = BufReader::new(&client).lines().map(Result::unwrap);
            let request: String = lines.take_while(|line| !line.is_empty()).collect();
            client.write_all(answers[usize::from(request.contains("nccl"))].as_bytes()).ok();
        }
    });
    let trace = RankFiles::new(folder.path(), 1).read(Instant::now() + Duration::from_secs(60));
    trace.entries.map(|entries| excerpts::record(&entries, 5000))
}

#[test]
fn both_libraries_are_read_and_nccl_lists_a_split_group() {
    let nccl = dump(&[entry("0", 1, "completed"), entry("split", 2, "started")]);
    let record = read(&dump(&[entry("0", 9, "scheduled")]), &nccl).unwrap();
    let found = record.collectives.iter();
    let found = found.map(|it| (it.series.group, it.series.is_nccl, it.pending_for.is_some()));
    assert_eq!(Vec::from_iter(found), [(0, true, false), (1, true, true), (0, false, true)]);
    assert_eq!((&*record.collectives[0].kind, record.collectives[0].elements), ("all_reduce", 6));
    assert!(read(NOT_FOUND, &nccl).is_some());
}

#[test]
fn only_the_collectives_around_the_first_pending_one_and_the_last_are_sent() {
    let state = |number| if number < 50 { "completed" } else { "scheduled" };
    let entries: Vec<_> = (1..=99).map(|number| entry("0", number, state(number))).collect();
    let record = read(NOT_FOUND, &dump(&entries)).unwrap();
    let numbers = Vec::from_iter(record.collectives.iter().map(|it| it.number));
    assert_eq!(numbers, Vec::from_iter((44..54).chain([99])));
}

#[test]
fn junk_or_an_enormous_answer_is_no_answer() {
    let good = dump(&[entry("0", 1, "started")]);
    let enormous = good.clone() + &" ".repeat(33 << 20);
    let failed = "HTTP/1.1 500 Error\r\n\r\n";
    for junk in ["", "\u{0}junk", failed, &ok("{}"), &ok("[".repeat(9999)), &enormous] {
        assert_eq!(read(&good, junk), None);
    }
    assert_eq!(read(NOT_FOUND, NOT_FOUND), None);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..50 {
        assert_eq!(read(&good[..random.usize(..good.len())], NOT_FOUND), None);
    }
}

#[test]
fn a_rank_that_accepts_nothing_is_given_up_but_keeps_its_groups() {
    let (folder, _listener) = joined();
    let trace = RankFiles::new(folder.path(), 1).read(Instant::now() + Duration::from_millis(20));
    assert_eq!((trace.groups.len(), trace.entries.is_none()), (1, true));
}
