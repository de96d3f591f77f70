//! The calls to an agent about running tasks: their output, job steps and MPI barriers.

use berth_sched::job::{Attempt, Environment, Inherited, Signal};
use berth_sched::version::{NewIn, ShownSince};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Role::{Admin, User};
use crate::call;

/// Asks an agent for a chunk of the output that it keeps for an attempt. An empty reply means that there is
/// no more yet.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadOutput {
    pub attempt: Attempt,
    pub stream: Stream,
    /// How many bytes of the stream the caller already has.
    pub offset: u64,
}

/// A task's standard output or standard error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stream {
    Out,
    Err,
}

call!(ReadOutput, "output" -> serde_bytes::ByteBuf, by Admin | User(_));

/// Sends a request about one job step to the agent of one of the job's nodes. Every request but a signal is
/// safe to repeat.
#[derive(Debug, Serialize, Deserialize)]
pub struct StepCall {
    pub attempt: Attempt,
    /// The step's id, which its client chooses. The nil id stands for the job's own tasks, and accepts only
    /// [`StepRequest::Write`].
    pub step: Uuid,
    pub request: StepRequest,
}

/// What a client asks of a job step on one node.
#[derive(Debug, Serialize, Deserialize)]
pub enum StepRequest {
    /// Start the step's tasks on this node.
    Begin(StepSpec),
    /// Fetch the output that follows the first `after` chunks, waiting a short while if there is none. The
    /// chunks up to `after` are discarded.
    Read { after: u64 },
    /// Write to the standard input of the task of rank 0. `offset` is how many bytes it has accepted so far,
    /// and empty `bytes` close its input.
    Write {
        offset: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// Send a signal to the step's tasks.
    Signal(Signal),
    /// Change the size of the step's terminal.
    Resize(Window),
    /// All of the step's tasks on another node have ended, so no further MPI barrier can complete.
    NodeEnded(#[serde(with = "NewIn::<2>")] ()),
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

/// What one node needs in order to start its tasks of a job step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepSpec {
    pub command: Vec<String>,
    pub environment: Environment,
    pub cwd: String,
    /// The rank of this node's first task.
    pub first_rank: u32,
    /// How many tasks run on this node.
    pub count: u32,
    /// How many tasks run on all nodes together.
    pub tasks: u32,
    /// If set, the task of rank 0 runs in a pseudo-terminal of this size.
    pub terminal: Option<Window>,
    #[serde(with = "ShownSince::<2>")]
    pub inherited: Inherited,
}

/// An agent's reply to a [`StepRequest`].
#[derive(Debug, Serialize, Deserialize)]
pub enum StepReply {
    /// The request has been carried out, and there is nothing to return.
    Done,
    /// The reply to `Read`. `exit_code` is the highest among this node's tasks, and is set once no more
    /// output will come.
    Output { chunks: Vec<Chunk>, exit_code: Option<i32> },
    /// A task has ended while other tasks wait for it, so the whole step must end. The text says what
    /// happened.
    Broken(String),
    /// The reply to `Write`: how many bytes of input have been accepted in all, or `None` if the input is
    /// closed.
    Taken(Option<u64>),
}

/// Some bytes of one task's output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub rank: u32,
    pub stream: Stream,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

call!(StepCall, "step" -> StepReply, by Admin | User(_));

/// One node's contribution to an MPI barrier, once all of its tasks have reached the barrier.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Barrier {
    /// Which set of tasks is meant: the job's own, or those of one step.
    pub gang: Uuid,
    /// The number of this barrier among the gang's barriers.
    pub round: u32,
    /// The rank of this node's first task.
    pub first_rank: u32,
    /// How many tasks run on this node.
    pub tasks: u32,
    /// How many tasks run on all nodes together.
    pub size: u32,
    /// The keys and values that this node's tasks have published since the last barrier.
    pub values: Vec<(String, String)>,
}

/// Sends one node's contribution to a barrier to the agent of the job's first node. The reply comes when all
/// nodes have arrived, and has the values of all of them.
#[derive(Debug, Serialize, Deserialize)]
pub struct JoinBarrier {
    /// The caller's node.
    pub node: String,
    pub attempt: Attempt,
    pub barrier: Barrier,
}

call!(JoinBarrier, "meet" -> Vec<(String, String)>, by role if call => role.speaks_for(&call.node));
