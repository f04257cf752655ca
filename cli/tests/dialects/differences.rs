//! The real `deepspeed`, `torchrun` and `accelerate` beside ours.

use crate::compare::{Case, Comparison, names};
use crate::{MANUAL, write_all};

const fn one(line: &'static str, differs: &'static [&'static str]) -> Case {
    Case { on: &["node0"], line, differs }
}

const fn each(line: &'static str, differs: &'static [&'static str]) -> Case {
    Case { on: &["node0", "node1"], line, differs }
}

const DEEPSPEED_FILES: &[(&str, &str)] = &[
    ("here", "node0 slots=4\n"),
    ("uneven", "# the small one\n\nnode0 slots=1\n  node1\tslots=2 max_slots=4\n"),
    (".deepspeed_env", "WHERE=here\n SPACED = a b \nEQUALS=a=b\nGROWN=$HOME/lib\nEMPTY=\n"),
    ("other.env", "WHERE=other\n"),
    ("activate", "export ACTIVATED=yes\n"),
];

const DEEPSPEED_ALWAYS: &str = "+LOCAL_WORLD_SIZE +GROUP_RANK +GROUP_WORLD_SIZE +NODE_RANK \
    +LAUNCH_JOB_ID +LAUNCH_ATTEMPT +TORCHELASTIC_RUN_ID +TORCHELASTIC_USE_AGENT_STORE";
const ACROSS_HOSTS: &str = "+GLOO_SOCKET_IFNAME";

const DEEPSPEED_WITHOUT_FILES: &[Case] = &[
    one("deepspeed report.py", &[]),
    one("deepspeed --num_gpus 2 report.py --lr 0.1 --num_gpus=9 '' 'a b' \\$HOME", &[]),
    one("deepspeed --num_gpu=2 --master_port 29777 --no_local_rank report.py -- a", &[]),
    one("deepspeed --num_accelerators 2 --module report x", &[]),
    one("deepspeed --num_nodes 1 --num_gpus 2 -q report.py", &[]),
    one("CUDA_VISIBLE_DEVICES=0 OMP_NUM_THREADS=3 deepspeed report.py", &[]),
    one("CUDA_VISIBLE_DEVICES=5,6 deepspeed --num_gpus 2 report.py", &[]),
    one("deepspeed --num_gpus 2 --enable_each_rank_log logs report.py", &[]),
    one("deepspeed --bind_cores_to_rank --bind_core_list \"$(sh first-cpu)\" report.py", &[]),
    one("deepspeed --master_addr node0 report.py", &["~MASTER_ADDR"]),
    one("deepspeed -H here --no_python ./report report.py", &["~MASTER_ADDR"]),
    one("deepspeed -H here --include node0:3,1 report.py", &["~MASTER_ADDR"]),
    one("CUDA_VISIBLE_DEVICES=7 deepspeed -H here -e node0:0 report.py", &["~MASTER_ADDR"]),
    each(
        "deepspeed -H hostfile --no_ssh --node_rank $NODE --master_addr node0 report.py",
        &[ACROSS_HOSTS],
    ),
];

const OVER_PDSH: &str = "+LANG ~PATH -LC_CTYPE -OLDPWD -_";

const DEEPSPEED_WITH_FILES: &[Case] = &[
    one("deepspeed -H hostfile report.py --lr 0.1 'a b'", &[ACROSS_HOSTS, OVER_PDSH]),
    one(
        "deepspeed -H hostfile -i node0:1@node1 report.py",
        &[ACROSS_HOSTS, OVER_PDSH, "~LOCAL_RANK ~<command> ~<arguments>"],
    ),
    one("deepspeed -H uneven --no_local_rank report.py", &[ACROSS_HOSTS, OVER_PDSH, "~LOCAL_RANK"]),
    one(
        "deepspeed -H hostfile --num_gpus 1 --ssh_port 2222 --launcher PDSH --launcher_args '-t 60' report.py",
        &[ACROSS_HOSTS, OVER_PDSH],
    ),
    one(
        "PYTHONPATH=/lib UCX_TLS=rc DS_ENV_FILE=other.env deepspeed -H hostfile report.py",
        &[ACROSS_HOSTS, OVER_PDSH, "+DS_ENV_FILE"],
    ),
    one(
        "deepspeed -H hostfile --venv_script $PWD/activate --master_addr node0 --module report",
        &[ACROSS_HOSTS, OVER_PDSH],
    ),
    one("deepspeed -H hostfile -e node0 --force_multi report.py", &[OVER_PDSH, "~MASTER_ADDR"]),
];

const TORCHRUN_ALWAYS: &str = "+LOCAL_SIZE +NODE_RANK +CROSS_RANK +CROSS_SIZE +LAUNCH_JOB_ID \
    +LAUNCH_ATTEMPT ~TORCHELASTIC_ERROR_FILE";
const FREE_PORT: &str = "~MASTER_ADDR ~MASTER_PORT";
const RANDOM_ID: &str = "~TORCHELASTIC_RUN_ID";

const TORCHRUN: &[Case] = &[
    one("torchrun report.py", &[FREE_PORT, RANDOM_ID]),
    one("torchrun --standalone --nproc-per-node 2 report.py", &[FREE_PORT, RANDOM_ID]),
    one(
        "torchrun --rdzv-backend c10d --rdzv-endpoint localhost:0 --rdzv-id 7 report.py",
        &[FREE_PORT],
    ),
    one("torchrun --master_port 29601 --nproc_per 2 report.py --nnodes 9 '' 'a b' -- -m", &[]),
    one(
        "torchrun --master-port 29602 --nproc-per-node 2 report.py '${local_rank}x' '$local_rank' '$$' '$HOME'",
        &[],
    ),
    one(
        "OMP_NUM_THREADS=3 TORCH_NCCL_ASYNC_ERROR_HANDLING=0 torchrun --master-port 29603 --nproc-per-node 2 -m report",
        &[],
    ),
    one(
        "torchrun --master-port 29604 --role trainer --rdzv-id run --no-python ./report report.py",
        &[],
    ),
    one(
        "PET_NPROC_PER_NODE=2 PET_MASTER_PORT=29605 PET_MODULE=1 PET_ROLE=lost torchrun --role won report",
        &[],
    ),
    one(
        "PYTHON_EXEC=$PWD/report torchrun --master-port 29606 --signals-to-handle SIGTERM,SIGUSR1 report.py",
        &[],
    ),
    one(
        "CUDA_VISIBLE_DEVICES=5,3 torchrun --master-port 29607 --nproc-per-node 2 --virtual-local-rank report.py",
        &[],
    ),
    one(
        "torchrun --master-port 29608 --max-restarts 2 --monitor-interval 0.01 report.py --fail-once",
        &[],
    ),
    one(
        "torchrun --master-port 29609 --nproc-per-node 2 --log-dir logs -r 0:1 -t 1:3 report.py",
        &[],
    ),
    one(
        "torchrun --master-port 29610 --nproc-per-node 2 --log-dir logs --tee 3 --local-ranks-filter 1 report.py",
        &[],
    ),
    one(
        "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE='<${rank}>' torchrun --master-port 29611 -t 3 report.py",
        &[],
    ),
    one(
        "taskset -c \"$(sh first-cpu)\" torchrun --master-port 29612 --nproc-per-node auto report.py",
        &[],
    ),
    one("torchrun --master-port 29613 --run-path $PWD/report.py a", &["~<command>"]),
    each(
        "torchrun --nnodes 2 --node-rank $NODE --master-addr node0 --nproc-per-node 2 report.py",
        &[ACROSS_HOSTS],
    ),
    each(
        "torchrun --nnodes 2 --node_rank $((1 - NODE)) --rdzv_endpoint node1:29614 --nproc_per_node $((NODE + 1)) report.py",
        &[ACROSS_HOSTS],
    ),
    each(
        "torchrun --nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint node0 --rdzv-id 8 --nproc-per-node 2 report.py",
        &[ACROSS_HOSTS, FREE_PORT],
    ),
    each(
        "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node0:6000 --role $(hostname): --tee 3 --nproc-per-node 2 report.py",
        &[ACROSS_HOSTS, FREE_PORT],
    ),
    each(
        "torchrun --nnodes 2 --node-rank $NODE --master-addr node0 --role role$NODE --nproc-per-node $((NODE + 1)) report.py",
        &[ACROSS_HOSTS],
    ),
    one("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun report.py", &[FREE_PORT, RANDOM_ID]),
    one("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --master-port 29615 report.py", &[]),
];

const ZERO3: &str = "distributed_type: DEEPSPEED\nmixed_precision: bf16\nnum_processes: 2\n\
    deepspeed_config:\n  zero_stage: 3\n  offload_param_device: cpu\n";
const ACCELERATE_ALWAYS: &str = "+LAUNCH_JOB_ID +LAUNCH_ATTEMPT ~TORCHELASTIC_ERROR_FILE";
const JOINED: &str = "+GLOO_SOCKET_IFNAME +LOCAL_SIZE +NODE_RANK +CROSS_RANK +CROSS_SIZE";

const ACCELERATE: &[Case] = &[
    one("$LAUNCH accelerate launch --config_file zero3.yaml report.py --lr 0.1", &[]),
    each(
        "$LAUNCH accelerate launch --config_file zero3.yaml --num_machines 2 --num_processes 4 --machine_rank $NODE --main_process_ip node0 --deepspeed_multinode_launcher standard report.py",
        &[JOINED],
    ),
];

/// `report` runs Python without being it, and `first-cpu` names a CPU that the test may use.
fn with_helpers(command: &'static str, files: &[(&str, &str)]) -> Comparison {
    let comparison = Comparison::of(command, files);
    let folder = comparison.cluster.shared();
    let first_cpu = "sed -n 's/^Cpus_allowed_list:\\s*\\([0-9]*\\).*/\\1/p' /proc/self/status";
    write_all(&folder, &[("first-cpu", first_cpu)]);
    let python = "#!/bin/sh\nexec python report.py \"$@\"\n";
    write_all(&folder, &[("report", python)]);
    comparison
}

#[test]
#[ignore = "needs root and the test cluster"]
fn ranks_see_what_the_real_deepspeed_gives_them() {
    let comparison = with_helpers("deepspeed", &DEEPSPEED_FILES[..2]);
    comparison.check(DEEPSPEED_ALWAYS, DEEPSPEED_WITHOUT_FILES);
    write_all(&comparison.cluster.shared(), DEEPSPEED_FILES);
    write_all(&comparison.cluster.home(), &[(".deepspeed_env", "WHERE=home\nAT_HOME=1\n")]);
    comparison.check(DEEPSPEED_ALWAYS, DEEPSPEED_WITH_FILES);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn ranks_see_what_the_real_torchrun_gives_them() {
    with_helpers("torchrun", &[]).check(TORCHRUN_ALWAYS, TORCHRUN);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn ranks_see_what_accelerate_alone_gives_them() {
    with_helpers("accelerate", &[("zero3.yaml", ZERO3)]).check(ACCELERATE_ALWAYS, ACCELERATE);
}

#[test]
fn the_manual_lists_every_variable_that_differs() {
    for (heading, always, cases) in [
        ("deepspeed", DEEPSPEED_ALWAYS, DEEPSPEED_WITHOUT_FILES),
        ("deepspeed", DEEPSPEED_ALWAYS, DEEPSPEED_WITH_FILES),
        ("torchrun", TORCHRUN_ALWAYS, TORCHRUN),
        ("Accelerate", ACCELERATE_ALWAYS, ACCELERATE),
    ] {
        let section = MANUAL.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
        for name in cases.iter().flat_map(|case| names(always, case)).map(|name| &name[1..]) {
            let listed = name.starts_with('<') || section.contains(&format!("`{name}`"));
            assert!(listed, "{name} is not under {heading} in docs/guides/migrating.md");
        }
    }
}
