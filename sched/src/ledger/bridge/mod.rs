//! What the Kubernetes bridge tells the ledger. Each change is safe to repeat, and a deposed bridge makes none.

mod foreign_pods;
mod gangs;
mod hosts;
mod job_updates;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use self::job_updates::ChangedJobs;
pub use self::job_updates::{Fingerprints, JobUpdates, PodJob, PodPlacement};
use super::{Ledger, Refusal, Reply, Response, StateChange};
use crate::graph::VertexId;
use crate::job::{JobId, Uid};
use crate::pods::{DisruptionBudget, ForeignPod, Gang, Host, Hosts};

/// Stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BridgeUpdate {
    pub bridge: Uuid,
    /// It rises, so that a copy which arrives late undoes nothing.
    pub number: u64,
    /// The owner of the pods' jobs.
    pub user: Uid,
    /// In bytes, for each rack that the machine does not have yet.
    pub rack_ssd: u64,
    pub changes: Vec<PodChange>,
}

/// `None` removes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PodChange {
    Host(String, Option<Host>),
    /// By the pod's UID.
    Resident(String, Option<ForeignPod>),
    Budget(String, Option<DisruptionBudget>),
    /// It does nothing if one of the pods is in a job already.
    Submit {
        gang: Gang,
        queue: Option<String>,
    },
    /// Frees the share of one of a job's pods, by position.
    Release {
        job: JobId,
        pod: u32,
        fate: PodOutcome,
    },
    /// A job that has no grant ends. One that has ends once its pods have.
    Withdraw {
        job: JobId,
        reason: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PodOutcome {
    Succeeded,
    Failed,
    Deleted,
    /// It was not bound to the node that it was granted.
    Unplaced,
    NodeGone,
}

/// The part that a snapshot stores as one record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct KubeState {
    /// The bridge that may speak, and the number of its last dispatch.
    bridge: Option<(Uuid, u64)>,
    hosts: Arc<Hosts>,
    /// The nodes whose rack or capacity cannot follow Kubernetes until pods have left them.
    misfits: BTreeSet<VertexId>,
    budgets: Arc<BTreeMap<String, DisruptionBudget>>,
}

/// For each pod of a granted job, its node until it is released.
pub(super) type PodNodes = Vec<Option<VertexId>>;

#[derive(Debug, Default)]
pub(super) struct Kubernetes {
    pub(super) territory: KubeState,
    pub(super) foreign_pods: BTreeMap<String, ForeignPod>,
    pub(super) seatings: BTreeMap<JobId, PodNodes>,

    // The rest is derived.
    jobs: BTreeSet<JobId>,
    /// The job and position of each pod that waits in a job or holds a share of one.
    owners: BTreeMap<String, (JobId, usize)>,
    changed_jobs: ChangedJobs,
}

impl KubeState {
    pub(super) fn nodes(&self) -> impl Iterator<Item = VertexId> {
        self.hosts.keys().chain(&self.misfits).copied()
    }
}

impl Ledger {
    pub fn bridge(&self) -> Option<Uuid> {
        self.kubernetes.territory.bridge.map(|(bridge, _)| bridge)
    }

    pub fn host(&self, node: VertexId) -> Option<&Host> {
        self.hosts().get(&node).map(Arc::as_ref)
    }

    pub(crate) fn hosts(&self) -> &Arc<Hosts> {
        &self.kubernetes.territory.hosts
    }

    pub(crate) fn budgets(&self) -> &Arc<BTreeMap<String, DisruptionBudget>> {
        &self.kubernetes.territory.budgets
    }

    /// Of two bridges that would replace the same one, only the first does.
    pub(super) fn elect_bridge(&mut self, old: Option<Uuid>, new: Uuid) {
        if self.bridge() == old {
            self.kubernetes.territory.bridge = Some((new, 0));
        }
    }

    pub(super) fn dispatch(&mut self, update: &BridgeUpdate) -> Response {
        let &BridgeUpdate { bridge, number, user, rack_ssd, ref changes } = update;
        self.graph()?;
        let Some((_, last)) =
            self.kubernetes.territory.bridge.as_mut().filter(|own| own.0 == bridge && own.1 <= number)
        else {
            return Err(Refusal::Invalid("another bridge has taken over".into()));
        };
        *last = number;
        // Nodes come first and together, because each new graph costs the size of the machine.
        let mut refused = self.change_hosts(changes, rack_ssd);
        for (position, change) in (0..).zip(changes) {
            let result = match change {
                PodChange::Host(..) => Ok(()),
                PodChange::Resident(uid, foreign_pod) => self.set_resident(uid, foreign_pod.as_ref()),
                PodChange::Budget(key, budget) => {
                    let budgets = Arc::make_mut(&mut self.kubernetes.territory.budgets);
                    budgets.remove(key);
                    budgets.extend(budget.clone().map(|budget| (key.clone(), budget)));
                    Ok(())
                }
                PodChange::Submit { gang, queue } => self.submit_gang(user, gang, queue.as_deref()),
                &PodChange::Release { job, pod, fate: outcome } => {
                    self.release_pod(job, pod as usize, outcome);
                    Ok(())
                }
                PodChange::Withdraw { job, reason } => {
                    self.withdraw_gang(*job, reason);
                    Ok(())
                }
            };
            refused.extend(result.err().map(|why| (position, why.to_string())));
        }
        self.change_hosts(&[], rack_ssd);
        self.events.push(StateChange::Pods);
        Ok(Reply::Dispatched { refused })
    }
}
