//! The environment variables that tell a task about its job and its rank, under berth's names and Slurm's.

use berth_sched::agent::Launch;

/// A task's position among the tasks of its job or step.
#[derive(Clone, Copy)]
pub(super) struct TaskRank {
    /// The rank among the tasks on all nodes.
    pub(super) global: u32,
    /// The rank among the tasks on this node.
    pub(super) local: u32,
    /// The number of tasks on all nodes.
    pub(super) tasks: u32,
}

/// Variables that are removed from the submitter's environment. Not every job sets them, so a job that was
/// submitted from another job would otherwise see that job's values.
pub(super) const NOT_INHERITED: [&str; 6] = [
    "BERTH_SSD",
    "BERTH_SSD_BYTES",
    "BERTH_ARRAY_ID",
    "BERTH_ARRAY_INDEX",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
];

/// Variables that are removed from the submitter's environment on a node with GPUs. The submitter's values
/// could hide this job's GPUs, or name another job's.
pub(super) const GPU_FILTERS: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];

/// Each of berth's variables without its `BERTH_`, and Slurm's names for it without their `SLURM_`.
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

/// All of berth's variables for one task: `of_job`, which the job's tasks on this node have in common, then
/// the task's own, then Slurm's names if the job asks for them.
pub(super) fn of_task(launch: &Launch, of_job: &[(String, String)], rank: TaskRank) -> Vec<(String, String)> {
    let of_task = [
        ("TASK_RANK", rank.global.to_string()),
        ("LOCAL_RANK", rank.local.to_string()),
        ("TASK_COUNT", rank.tasks.to_string()),
        ("NODE_INDEX", launch.node_index.to_string()),
        ("NODE_COUNT", launch.nodes.to_string()),
        ("JOB_NAME", launch.spec.name.replace('\0', "")),
        ("QUEUE", launch.spec.queue.clone()),
    ];
    let of_task = of_task.map(|(name, value)| (format!("BERTH_{name}"), value));
    let mut variables: Vec<_> = of_job.iter().cloned().chain(of_task).collect();
    if launch.spec.speaks_slurm {
        for (berth_name, slurm_names) in SLURM {
            let found = variables.iter().find(|(name, _)| name.strip_prefix("BERTH_") == Some(berth_name));
            let Some(value) = found.map(|(_, value)| value.clone()) else { continue };
            for name in slurm_names {
                variables.push((format!("SLURM_{name}"), value.clone()));
            }
        }
    }
    variables
}
