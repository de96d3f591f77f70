//! What a job's processes inherit from the command that submitted the job, besides environment variables.

use serde::{Deserialize, Serialize};

/// The Unix group and the resource limits of the process that submitted a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Inherited {
    /// The submitter's current Unix group id. A node uses it only if the user belongs to that group there.
    pub group: Option<u32>,
    /// The submitter's soft resource limits. A value of `None` means unlimited.
    pub limits: Vec<(Rlimit, Option<u64>)>,
}

/// A resource limit (`ulimit`) that a job inherits. Limits are sent by name, because their numbers differ
/// between architectures.
///
/// The limit on locked memory is left out, so jobs get the node's: a login host's limit would break RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Rlimit {
    AddressSpace,
    CoreFileSize,
    CpuTime,
    DataSize,
    FileSize,
    OpenFiles,
    Processes,
    ResidentSize,
    StackSize,
}

impl Rlimit {
    pub const ALL: [Self; 9] = [
        Self::AddressSpace,
        Self::CoreFileSize,
        Self::CpuTime,
        Self::DataSize,
        Self::FileSize,
        Self::OpenFiles,
        Self::Processes,
        Self::ResidentSize,
        Self::StackSize,
    ];

    /// The option of the shell's `ulimit` command that sets this limit.
    pub fn option(self) -> &'static str {
        match self {
            Self::AddressSpace => "-v",
            Self::CoreFileSize => "-c",
            Self::CpuTime => "-t",
            Self::DataSize => "-d",
            Self::FileSize => "-f",
            Self::OpenFiles => "-n",
            Self::Processes => "-u",
            Self::ResidentSize => "-m",
            Self::StackSize => "-s",
        }
    }
}
