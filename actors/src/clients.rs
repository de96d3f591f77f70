//! Ends the jobs whose clients have died, such as `berth alloc` on a login host that has lost power.

use std::time::Duration;

use berth_net::lock;
use berth_sched::job::JobId;
use berth_sched::ledger::Command;
use tokio::time::Instant;

use crate::{Actors, Context};

/// A client may be silent for `nodes.grace`, but for at least this long, because a command waits up to ten
/// seconds for a leader.
const MIN_GRACE: Duration = Duration::from_secs(15);

impl Actors {
    /// On the leader: notes that a job's client is alive, and returns how soon the client should call again.
    pub fn hear_client(&self, job: JobId) -> Duration {
        lock(&self.0.clients).entry(job).and_modify(|heard| *heard = Instant::now());
        self.0.client_grace() / 6
    }
}

impl Context {
    fn client_grace(&self) -> Duration {
        self.config.nodes.grace.max(MIN_GRACE)
    }

    /// Gives every client a whole grace period from now. It is for after an election or a stall, when no
    /// client could be heard.
    pub(crate) fn forget_clients(&self) {
        lock(&self.clients).clear();
    }

    /// The command that ends the jobs whose clients have been silent for the grace period, if there are any.
    pub(crate) fn lost_clients(&self) -> Option<Command> {
        let now = Instant::now();
        let jobs = self.replica.read(|ledger| ledger.jobs_with_clients().clone());
        let mut heard = lock(&self.clients);
        heard.retain(|job, _| jobs.contains(job));
        let mut lost = Vec::new();
        for job in jobs {
            if now - *heard.entry(job).or_insert(now) > self.client_grace() {
                heard.remove(&job);
                lost.push(job);
            }
        }
        (!lost.is_empty()).then_some(Command::ClientsLost(lost))
    }
}
