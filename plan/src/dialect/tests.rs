//! What all dialects have in common.

use std::ffi::OsString;

use launch_runner_core::Error;

use super::*;
use crate::{Caller, Program, Request, Translation};

type Translate = fn(&[OsString], &Caller) -> Result<Translation, Error>;

#[test]
fn the_kill_is_left_to_the_scheduler_unless_a_grace_period_is_given() {
    let cases: [(Translate, &str, Option<&str>, bool); 7] = [
        (deepspeed::translate, "--hostfile /dev/null x.py", None, true),
        (mlx::translate, "x.py", None, true),
        (msrun::translate, "x.py", None, true),
        (torchrun::translate, "x.py", None, true),
        (torchrun::translate, "--shutdown-timeout 30 x.py", None, false),
        (torchrun::translate, "x.py", Some("PET_SHUTDOWN_TIMEOUT"), false),
        (torchrun::translate, "x.py", Some("TORCH_ELASTIC_SHUTDOWN_TIMEOUT"), false),
    ];
    for (translate, line, variable, expected) in cases {
        let mut caller = Caller::new("here", "/");
        caller.env.extend(variable.map(|name| (name.into(), "30".into())));
        let args: Vec<OsString> = line.split(' ').map(Into::into).collect();
        let Translation::Run(request) = translate(&args, &caller).unwrap() else {
            panic!("{line} is not a job")
        };
        assert_eq!(request.supervision.leave_kill_to_scheduler, expected, "{line} {variable:?}");
    }
}

fn request(translate: Translate, line: &str) -> Result<Request, Error> {
    let args: Vec<OsString> = line.split(' ').map(Into::into).collect();
    match translate(&args, &Caller::new("here", "/"))? {
        Translation::Run(request) => Ok(*request),
        Translation::Print(_) => panic!("{line} is not a job"),
    }
}

#[test]
fn every_dialect_takes_the_flags_for_warm_starts_progress_and_hangs() {
    let all: [Translate; 4] =
        [deepspeed::translate, mlx::translate, msrun::translate, torchrun::translate];
    for translate in all {
        let given = request(translate, r"--warm --progress s(\d+) --hang_timeout auto x.py --warm");
        let Request { warm, supervision, args, .. } = given.unwrap();
        assert!(warm && supervision.learn_hang_timeout);
        assert_eq!(supervision.progress.as_deref(), Some(r"s(\d+)"));
        assert_eq!(args.last().unwrap(), "--warm");
        let limit = request(translate, "--hang-timeout=2m x.py").unwrap().supervision.hang_timeout;
        assert_eq!(limit.unwrap().as_secs(), 120);
        assert_eq!(request(translate, "--requeue 3 x.py").unwrap().requeue, 3);
        let error = request(translate, "--progress ( x.py").unwrap_err();
        assert!(error.message.ends_with("a regular expression: unclosed group"), "{error}");
    }
}

#[test]
fn an_abbreviation_never_means_a_flag_that_we_add() {
    let caller = Caller::new("here", "/");
    let printed = mlx::translate(&["--python=/bin/sh".into(), "--pr".into()], &caller).unwrap();
    assert!(matches!(printed, Translation::Print(_)));
    assert!(request(torchrun::translate, "--war x.py").is_err());
}

#[test]
fn accelerate_gives_up_our_flags_and_cannot_start_warm() {
    let adapted = |line: &str| {
        let mut request = Request {
            program: Program::classify("accelerate"),
            args: line.split(' ').map(Into::into).collect(),
            ..Request::default()
        };
        accelerate::adapt(&mut request, &Caller::new("here", "/")).map(|()| request)
    };
    let request =
        adapted("launch --progress step --cpu --hang-timeout auto --requeue 2 x.py").unwrap();
    assert_eq!(request.requeue, 2);
    assert_eq!(request.args, ["launch", "--cpu", "x.py"]);
    assert!(request.supervision.learn_hang_timeout && request.supervision.progress.is_some());
    assert!(adapted("launch --warm x.py").unwrap_err().message.ends_with("support --warm"));
}
