//! The calls to an agent about running tasks: their output, job steps and MPI barriers.

use berth_sched::job::{Attempt, Environment, Inherited, Signal};
use berth_sched::version::{NewIn, ShownSince};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Role::{Admin, User};
use crate::call;

/// Asks an agent for a piece of the output that it keeps. An empty reply means no more for now.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadOutput {
    pub attempt: Attempt,
    pub stream: Stream,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stream {
    Out,
    Err,
}

call!(ReadOutput, "output" -> serde_bytes::ByteBuf, by Admin | User(_));

/// Asks an agent about one step of an attempt on its node. Every kind is safe to repeat, but for a signal.
/// The nil step stands for the job's own tasks, and takes only input.
#[derive(Debug, Serialize, Deserialize)]
pub struct StepCall {
    pub attempt: Attempt,
    pub step: Uuid,
    pub request: StepRequest,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum StepRequest {
    Begin(StepSpec),
    /// Waits a while for output beyond this many chunks.
    Read {
        after: u64,
    },
    /// To the task of rank 0. No bytes end its input.
    Write {
        offset: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Signal(Signal),
    Resize(Window),
    /// Another node's tasks have all ended, and so will come to no barrier.
    NodeEnded(#[serde(with = "NewIn::<2>")] ()),
}

/// The size of a terminal.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepSpec {
    pub command: Vec<String>,
    pub environment: Environment,
    pub cwd: String,
    /// This node's tasks, and how many there are on all nodes.
    pub first_rank: u32,
    pub count: u32,
    pub tasks: u32,
    /// For the task of rank 0.
    pub terminal: Option<Window>,
    #[serde(with = "ShownSince::<2>")]
    pub inherited: Inherited,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum StepReply {
    Done,
    /// With the highest exit code, once no more output will come.
    Output {
        chunks: Vec<Chunk>,
        exit_code: Option<i32>,
    },
    /// A task has left the others waiting for it, so the whole step must end.
    Broken(String),
    /// How much input has been taken in all; `None` if no more will be.
    Taken(Option<u64>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub rank: u32,
    pub stream: Stream,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

call!(StepCall, "step" -> StepReply, by Admin | User(_));

/// One node's tasks have all reached an MPI barrier.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Barrier {
    /// Names the job's own tasks, or a step's.
    pub gang: Uuid,
    pub round: u32,
    pub first_rank: u32,
    /// How many tasks are here, and on all nodes.
    pub tasks: u32,
    pub size: u32,
    pub values: Vec<(String, String)>,
}

/// An agent brings a fence to its job's first node. The reply has every node's values.
#[derive(Debug, Serialize, Deserialize)]
pub struct JoinBarrier {
    pub node: String,
    pub attempt: Attempt,
    pub barrier: Barrier,
}

call!(JoinBarrier, "meet" -> Vec<(String, String)>, by role if call => role.speaks_for(&call.node));
