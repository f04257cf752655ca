//! Jobs that start, wait or are refused.

use std::fs;

use launch_fixtures::testbed::Python;
use launch_fixtures::{Running, Signal, all_reduced, program, run, write};

use super::{IMAGE, Pods, guide};
use crate::readme;

#[test]
#[ignore = "needs root and the test cluster"]
fn pytorch_runs_warm_across_two_nodes_with_nothing_of_ours_in_the_pods() {
    let pods = Pods::up();
    let project = pods.cluster.shared().join("project");
    fs::create_dir(&project).unwrap();
    let script = fs::read_to_string(program("clients/torch_allreduce.py")).unwrap();
    let checks = "import os, shutil\n\
        assert shutil.disk_usage('/dev/shm').total > 1 << 30\n\
        assert os.environ['MY_TOKEN'] == 'a secret'\n\
        print('waiting', file=sys.stderr, flush=True)\n\
        sys.stdin.readline()\n";
    fs::write(project.join("train.py"), script + checks).unwrap();

    fs::copy(pods.cluster.shared().join("torch.yaml"), project.join("pod.yaml")).unwrap();
    pods.advertise_gpus("node0 node1", 8);
    let [_, run_a_job, ..] = guide();
    let mut launch = pods.bare(&format!(
        "--nproc-per-node 2 --warm -v --name job --prefix '' --stdin all --python {} {run_a_job}",
        Python::Torch.path().display()
    ));
    let mut job = Running::start(launch.current_dir(&project).env("MY_TOKEN", "a secret"));
    job.wait_for_count("waiting\n", 4);
    let names = pods.names();
    assert_ne!(pods.node_of(&names[0]), pods.node_of(&names[1]));
    assert!(!pods.admin("-n ml get jobs,pods -o yaml").contains("a secret"));
    let status = run(&mut pods.bare("status job --json")).success().stdout;
    let status: serde_json::Value = serde_json::from_str(&status).unwrap();
    assert_eq!(
        (&status["state"], &status["ranks"][3]["host"]),
        (&"running".into(), &names[1].as_str().into())
    );

    job.close_stdin();
    let outcome = pods.finish(job).success().says("imported once for all ranks: torch");
    assert_eq!(outcome.sorted_lines(), all_reduced(4));
    pods.wait_until_idle();

    // These share the cluster, since one takes longer to boot than they take to run.
    a_role_reaches_another_in_its_own_pod(&pods);
    the_readmes_command_runs(&pods);
}

fn the_readmes_command_runs(pods: &Pods) {
    let line = readme::commands("launch ").into_iter().find(|it| it.contains("IMAGE")).unwrap();
    let project = pods.cluster.shared().join("readme");
    // The command has no template that could mount a Python, so the image's shell stands in for one.
    write(project.join("train.py"), "echo one of $WORLD_SIZE");
    let mut launch = pods.bare(&line.replace("--image IMAGE", IMAGE));
    let outcome = pods.run(launch.current_dir(project).env("LAUNCH_PYTHON", "/bin/sh")).success();
    assert_eq!(outcome.stdout.matches("one of 2").count(), 2, "{outcome}");
}

fn a_role_reaches_another_in_its_own_pod(pods: &Pods) {
    let roles = r#"
        [role.server]
        command = "httpd -f -p ${port}"
        num-nodes = 1
        service = true
        ready = "port"

        [role.client]
        command = "wget -q -O - http://${server.addr}:${server.port}/answer"
        num-nodes = 1
        after = ["server"]
    "#;
    fs::write(pods.cluster.shared().join("launch.toml"), roles).unwrap();
    fs::write(pods.cluster.shared().join("answer"), "42\n").unwrap();
    let outcome = pods.run(&mut pods.launch("--show client --prefix '{rank} '")).success();
    assert_eq!(outcome.stdout, "client:0 42\n");
    pods.wait_until_idle();
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_job_that_cannot_start_says_why() {
    let pods = Pods::up();
    let with = |arguments: &str| pods.launch(&format!("--launcher-args '{arguments}' true"));

    // No registry listens in the cluster, which has no route out.
    pods.run(&mut with("--image localhost/absent:1"))
        .exits(125)
        .says("cannot get the image localhost/absent:1");
    pods.run(&mut with("-n default"))
        .exits(125)
        .says("may not delete jobs in the namespace default");
    fs::write(
        pods.cluster.shared().join("typo.yaml"),
        "\u{feff}apiVersion: v1\r\nkind: Pod\r\nspec:\r\n  tolleration: []\r\n",
    )
    .unwrap();
    pods.run(&mut with("--template typo.yaml")).exits(2).says("tolleration");

    pods.admin("label namespace ml pod-security.kubernetes.io/enforce=baseline");
    pods.run(&mut with("")).exits(125).says("the cluster refuses the pod: violates PodSecurity");
    pods.admin("label namespace ml pod-security.kubernetes.io/enforce-");

    // SIGKILL leaves no pending pod behind.
    let mut job = Running::start(&mut with("--gpus 8"));
    job.wait_for("waiting for hosts: 0/2 nodes are available: 2 Insufficient nvidia.com/gpu");
    job.signal(Signal::KILL);
    pods.wait_until_idle();
    assert_eq!(pods.cluster.objects("ml"), [""; 0]);

    let mut job = Running::start(&mut with("--gpus 8"));
    job.wait_for("the job is queued");
    pods.advertise_gpus("node0 node1", 8);
    pods.finish(job).success();

    let [check, ..] = guide();
    let outcome = pods.run(&mut pods.bare(&check)).success();
    assert!(outcome.stdout.contains("2 hosts checked: 0 errors"), "{outcome}");

    pods.admin(
        r#"-n ml patch role launch --type json -p '[{"op": "remove", "path": "/rules/2"}]'"#,
    );
    pods.run(&mut with("--gpus 9")).exits(125).says("may not create pods/exec in the namespace ml");
    pods.wait_until_idle();
}
