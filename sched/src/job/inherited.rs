//! What a job's processes take over from the command that submitted it, beyond its variables.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Inherited {
    /// Its current group. A node uses it only if the user is a member there.
    pub group: Option<u32>,
    /// Its soft limits. `None` is unlimited.
    pub limits: Vec<(Rlimit, Option<u64>)>,
}

/// The limits of `ulimit` that a job inherits, by name, since their numbers differ between architectures.
///
/// The one on locked memory is the node's own, because a login host's would break RDMA.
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

    /// Its option of the shell's `ulimit`.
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
