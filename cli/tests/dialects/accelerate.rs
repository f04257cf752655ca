//! `launch accelerate launch`.

use launch_fixtures::run;
use launch_fixtures::testbed::{Backend, Cluster};

use crate::{MANUAL, Workdir, assert_all_reduced, in_the_guide, install, on, write_all};

const ONE_MACHINE: &str = "distributed_type: MULTI_GPU\nnum_machines: 1\nnum_processes: 8\n";
const FILES: &[(&str, &str)] = &[
    ("one.yaml", ONE_MACHINE),
    (
        "two.json",
        r#"{"num_machines": 2, "num_processes": "4", "machine_rank": 1, "main_process_ip": "a"}"#,
    ),
    (
        "zero3.yaml",
        "\u{feff}distributed_type: DEEPSPEED\r\nnum_machines: 2\r\nnum_processes: 1\r\nnum_processes: 4\r\n\
         deepspeed_config:\r\n  deepspeed_hostfile: hosts\r\n  deepspeed_multinode_launcher: pdsh\r\n",
    ),
    ("hosts", "a slots=1\nb slots=3\n"),
    ("bad.yaml", "num_machines: 1\n  num_processes: [\n"),
    ("word.yaml", "num_machines: two\n"),
];

/// What each host would run after `accelerate launch`.
fn commands(workdir: &Workdir, line: &str) -> Vec<String> {
    let arguments = |rank: &serde_json::Value| {
        let words = rank["argv"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
        words.skip_while(|word| *word != "launch").skip(1).collect::<Vec<_>>().join(" ")
    };
    let line = line.replace("accelerate launch", "accelerate launch --dry-run --json");
    workdir.ranks(&line).iter().map(arguments).collect()
}

#[test]
fn on_one_machine_the_command_its_environment_and_its_input_stay_as_they_are() {
    let script =
        "#!/bin/sh\necho \"$*\" ${RANK-} ${WORLD_SIZE-} ${OMP_NUM_THREADS-} $(cat); exit 7";
    let workdir = Workdir::with(&[FILES[0], ("accelerate", script)]);
    let line = "chmod +x accelerate; echo in | launch accelerate launch --config_file one.yaml t.py --json";
    assert_eq!(workdir.run(line).exits(7).stdout, "launch --config_file one.yaml t.py --json in\n");
}

#[test]
fn each_host_is_told_its_place_and_where_the_hosts_meet() {
    let workdir = Workdir::with(FILES);
    let line = "launch --hosts a,b uv run accelerate launch --machine-rank=0 --config_file one.yaml \
        t.py --machine_rank 9";
    let expected = [0, 1].map(|rank| {
        format!(
            "--num_machines 2 --num_processes 16 --main_process_port <a:port> --main_process_ip \
             <a:addr> --machine_rank {rank} --rdzv_backend static --config_file one.yaml t.py \
             --machine_rank 9"
        )
    });
    assert_eq!(commands(&workdir, line), expected);
}

#[test]
fn processes_are_counted_by_a_flag_then_by_the_file_and_the_slots() {
    let workdir = Workdir::with(FILES);
    let default =
        "mkdir -p hf/accelerate; cp one.yaml hf/accelerate/default_config.yaml; HF_HOME=hf";
    let allocation = "SLURM_JOB_ID=1 SLURM_JOB_NODELIST=a,b,c SLURM_JOB_NUM_NODES=3";
    for (line, totals) in [
        ("launch -H hosts accelerate launch --num_processes 6 t.py", &[6, 6][..]),
        ("launch -H hosts accelerate launch t.py", &[2, 6]),
        ("launch -H hosts accelerate launch --config_file one.yaml t.py", &[2, 6]),
        ("launch -H hosts accelerate launch --config_file two.json t.py", &[4, 4]),
        ("launch --hosts a,b,c accelerate launch --config_file two.json t.py", &[6, 6, 6]),
        (
            "launch --hosts a,b,c accelerate launch --config_file one.yaml --num_machines 2 t.py",
            &[8, 8],
        ),
        ("launch --launcher openmpi --hosts a:2 accelerate launch t.py", &[2]),
        (&format!("{default} launch --hosts a,b accelerate launch t.py"), &[16, 16]),
        (&format!("{allocation} launch accelerate launch --config_file two.json t.py"), &[6, 6, 6]),
        ("launch accelerate launch --config_file zero3.yaml t.py", &[4, 4]),
    ] {
        let total = |command: &String| command.split(' ').nth(3).unwrap().parse().unwrap();
        assert_eq!(
            Vec::<u32>::from_iter(commands(&workdir, line).iter().map(total)),
            totals,
            "{line}"
        );
    }
}

#[test]
fn a_command_that_is_started_on_each_host_joins_the_others() {
    let workdir = Workdir::with(FILES);
    let line = "launch accelerate launch --config_file two.json t.py";
    let [own] = &commands(&workdir, line)[..] else { panic!("it plans other hosts") };
    assert!(
        own.contains("--main_process_port 29500 --main_process_ip a --machine_rank 1"),
        "{own}"
    );

    // Otherwise each Accelerate would have DeepSpeed start all the hosts.
    let deepspeed = commands(&workdir, "launch accelerate launch --config_file zero3.yaml t.py");
    assert!(deepspeed[1].contains("--deepspeed_multinode_launcher standard"), "{deepspeed:?}");
}

#[test]
fn mistakes_are_refused_by_name() {
    let two = "launch accelerate launch --num_machines 2";
    Workdir::with(FILES).refuses(&[
        ("launch accelerate launch --config_file none.yaml t.py", "none.yaml is not a file"),
        ("launch accelerate launch --config_file bad.yaml t.py", "line 2"),
        ("launch accelerate launch --config_file word.yaml t.py", "word.yaml: num_machines"),
        (&format!("{two} --dry-run t.py"), "--main_process_ip"),
        (&format!("{two} --main_process_ip a --machine_rank 2 t.py"), "--machine_rank"),
        (&format!("{two} --main_process_ip a --main_process_port 0 t.py"), "--main_process_port"),
        ("launch --dry-run -H hosts accelerate launch --num_processes 1 t.py", "among 2 hosts"),
        ("launch -H hosts accelerate launch --mpirun_hostfile h t.py", "mpirun_hostfile"),
        (
            "launch --direct accelerate launch t.py",
            "accelerate launch cannot be used with --direct",
        ),
        ("launch --store accelerate launch t.py", "--store"),
    ]);
}

/// What `accelerate config` writes for one machine of one GPU.
const CONFIG: &str = "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\n\
    mixed_precision: bf16\nmachine_rank: 0\nnum_machines: 1\nnum_processes: 1\n\
    rdzv_backend: static\nsame_network: true\nuse_cpu: false\n";

#[test]
#[ignore = "needs root and the test cluster"]
fn the_manuals_commands_train_across_hosts() {
    let section = MANUAL.split("\n## ").find(|section| section.starts_with("Accelerate")).unwrap();
    let block = section.split("```").find_map(|block| block.strip_prefix("sh\n")).unwrap();
    let cluster = Cluster::up(2).with_slurm();
    install(&cluster, "dialects/accelerate_train.py");
    write_all(&cluster.shared(), &[("config.yaml", CONFIG)]);

    let across_hosts: Vec<_> = block.lines().skip(1).collect();
    assert_eq!(across_hosts.len(), 2);
    assert!(across_hosts.contains(&in_the_guide("accelerate launch")));
    for line in across_hosts {
        let outcome = run(&mut on(&cluster, "login", Backend::Slurm, line));
        let as_configured = "precision=bf16 args=['--lr', '0.1']";
        assert_eq!(outcome.stdout.matches(as_configured).count(), 2, "{outcome}");
        assert_all_reduced(&[outcome], 2);
    }
    cluster.assert_idle();
}
