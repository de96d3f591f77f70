//! The variables that tell a task where it is.

use berth_sched::agent::Launch;

use super::tasks::Place;

/// A job that submits a job must not pass these on.
pub(super) const NOT_INHERITED: [&str; 6] = [
    "BERTH_SSD",
    "BERTH_SSD_BYTES",
    "BERTH_ARRAY_ID",
    "BERTH_ARRAY_INDEX",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
];

/// On a node with GPUs, the submitter's would hide the job's own, or name another's.
pub(super) const GPU_FILTERS: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];

/// Slurm's names for berth's variables.
const SLURM: [(&str, &[&str]); 11] = [
    ("JOB_ID", &["JOB_ID", "JOBID"]),
    ("NODELIST", &["JOB_NODELIST", "NODELIST"]),
    ("NODE_COUNT", &["JOB_NUM_NODES", "NNODES"]),
    ("NODE_INDEX", &["NODEID"]),
    ("TASK_COUNT", &["NTASKS", "NPROCS"]),
    ("TASK_RANK", &["PROCID"]),
    ("LOCAL_RANK", &["LOCALID"]),
    ("ARRAY_ID", &["ARRAY_JOB_ID"]),
    ("ARRAY_INDEX", &["ARRAY_TASK_ID"]),
    ("JOB_NAME", &["JOB_NAME"]),
    ("QUEUE", &["JOB_PARTITION"]),
];

/// Adds a task's own to those of its job on this node.
pub(super) fn of_task(launch: &Launch, of_job: &[(String, String)], place: Place) -> Vec<(String, String)> {
    let numbers = [
        ("TASK_RANK", place.rank),
        ("LOCAL_RANK", place.local_rank),
        ("TASK_COUNT", place.tasks),
        ("NODE_INDEX", launch.node_index),
        ("NODE_COUNT", launch.nodes),
    ];
    let words = [("JOB_NAME", launch.spec.name.replace('\0', "")), ("QUEUE", launch.spec.queue.clone())];
    let own = numbers.map(|(name, number)| (name, number.to_string())).into_iter().chain(words);
    let mut all: Vec<_> =
        of_job.iter().cloned().chain(own.map(|(name, value)| (format!("BERTH_{name}"), value))).collect();
    for (ours, theirs) in SLURM.into_iter().filter(|_| launch.spec.speaks_slurm) {
        let known = all
            .iter()
            .find(|(name, _)| name.strip_prefix("BERTH_") == Some(ours))
            .map(|(_, value)| value.clone());
        all.extend(
            known.iter().flat_map(|value| theirs.iter().map(|name| (format!("SLURM_{name}"), value.clone()))),
        );
    }
    all
}
