//! What can go wrong just before ranks start.

use crate::Desk;

#[test]
fn only_a_fault_of_the_file_is_blamed_on_it() {
    let desk = Desk::new();
    desk.write("crlf", "#!/bin/sh\r\n");
    desk.launch("./crlf").exits(126).says("`#!` line");

    // Linux refuses one variable over 128 KiB.
    desk.write("vars", format!("LONG={}\n", "x".repeat(200_000)));
    desk.launch("--env-file vars true").exits(125).says("hint: shorten");

    let portable = desk.with("LAUNCH_PORTABLE=1");
    portable.launch("--bind cores true").exits(125).says("hint: run it without binding");
}

#[test]
fn a_wrapper_can_open_dev_stdout() {
    let desk = Desk::new();
    desk.write("bin/enter", "#!/bin/sh -e\necho entering >/dev/stdout\nexec \"$@\"\n");
    assert_eq!(desk.launch("--wrap enter echo inside").success().stdout, "inside\n");
}

#[test]
fn showing_only_ranks_that_do_not_exist_is_refused() {
    let desk = Desk::new();
    desk.refuses("--nproc-per-node 2 --show 5 true", "--show 5 names no rank");
    assert_eq!(
        desk.launch("--nproc-per-node 2 --show 1-7 --prefix= printenv RANK").success().stdout,
        "1\n"
    );
}

#[test]
fn a_pod_whose_variables_are_wrong_can_run_alone_as_the_hint_says() {
    let desk =
        Desk::new().with("KUBERNETES_SERVICE_HOST=k MASTER_ADDR=localhost RANK=2 WORLD_SIZE=2");
    desk.refuses("true", "`--launcher local` runs alone");
    desk.launch("--launcher local true").success();
}
