//! The ledger's side of the Kubernetes bridge. This file has the updates that the bridge sends. Each change
//! in them is safe to repeat, and the updates of a bridge that has been replaced are refused.
//!
//! | File | Contents |
//! | --- | --- |
//! | `hosts.rs` | Kubernetes nodes in the resource graph |
//! | `gangs.rs` | the jobs that consist of pods |
//! | `claims.rs` | the devices and volumes that those jobs have been granted |
//! | `foreign_pods.rs` | pods that use resources which berth did not grant |
//! | `job_updates.rs` | what the ledger sends back to the bridge |

mod claims;
mod foreign_pods;
mod gangs;
mod hosts;
mod job_updates;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use self::claims::GrantedClaims;
use self::job_updates::ChangedJobs;
pub use self::job_updates::{Fingerprints, JobUpdates, PodJob, PodPlacement};
use super::{Ledger, Refusal, Reply, Response, StateChange};
use crate::graph::VertexId;
use crate::job::{JobId, Uid};
use crate::pods::{DisruptionBudget, ForeignPod, Gang, Host, Hosts, NominatedPod, Slice, Slices};
use crate::version::NewIn;

/// One batch of changes from the Kubernetes bridge. The log stores it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BridgeUpdate {
    /// The id of the bridge that sent the update.
    pub bridge: Uuid,
    /// A sequence number. An update with a lower number than the last is refused, so a late copy undoes
    /// nothing.
    pub number: u64,
    /// The user who owns the jobs that this update submits.
    pub user: Uid,
    /// The SSD capacity, in bytes, to give each rack that this update adds to the graph.
    pub rack_ssd: u64,
    pub changes: Vec<PodChange>,
}

/// One change in Kubernetes. In the variants that have an `Option`, `None` removes the object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PodChange {
    /// Adds, changes or removes the Kubernetes node with this name.
    Host(String, Option<Host>),
    /// Adds, changes or removes the foreign pod with this UID.
    ForeignPod(String, Option<ForeignPod>),
    /// Adds, changes or removes the PodDisruptionBudget with this key.
    Budget(String, Option<DisruptionBudget>),
    /// Submits a job for a gang of pods. It does nothing if one of the pods is already in an active job.
    Submit { gang: Gang, queue: Option<String> },
    /// Frees the resources of one pod, which is given by its position in the job's gang.
    Release { job: JobId, pod: u32, outcome: PodOutcome },
    /// Cancels a job. A job without a grant finishes at once, and a job with one when all its pods are
    /// released.
    Withdraw { job: JobId, reason: String },
    /// Adds, changes or removes the slice of devices with this key.
    Slice(#[serde(with = "NewIn::<2>")] String, Option<Arc<Slice>>),
    /// Adds, changes or removes the nominated pod with this UID.
    NominatedPod(#[serde(with = "NewIn::<2>")] String, Option<NominatedPod>),
}

/// Why a pod no longer needs its grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PodOutcome {
    Succeeded,
    Failed,
    Deleted,
    /// The pod was not bound to the node that it was granted.
    Unplaced,
    /// The pod's node was deleted from Kubernetes.
    NodeGone,
}

/// The part of the Kubernetes state that a snapshot stores as a single record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct KubeState {
    /// The id of the bridge whose updates are accepted, and the sequence number of its last update.
    bridge: Option<(Uuid, u64)>,
    hosts: Arc<Hosts>,
    /// The nodes whose rack or capacity in the graph cannot be made to match Kubernetes until pods have left
    /// them.
    outdated_nodes: BTreeSet<VertexId>,
    budgets: Arc<BTreeMap<String, DisruptionBudget>>,
}

/// The node of each pod of a granted gang, in the gang's order. It becomes `None` when the pod is released.
pub(super) type PodNodes = Vec<Option<VertexId>>;

/// Everything that the ledger knows about Kubernetes.
#[derive(Debug, Default)]
pub(super) struct Kubernetes {
    pub(super) state: KubeState,
    /// The foreign pods by UID.
    pub(super) foreign_pods: BTreeMap<String, ForeignPod>,
    pub(super) pod_nodes: BTreeMap<JobId, PodNodes>,
    pub(super) slices: Arc<Slices>,
    /// The pods that other schedulers have nominated, by UID.
    pub(super) nominated_pods: BTreeMap<String, NominatedPod>,
    pub(super) claims: GrantedClaims,

    // The fields below are derived, and are left out of snapshots.
    /// The active jobs that are gangs.
    jobs: BTreeSet<JobId>,
    /// Those of `jobs` that have a time limit.
    timed_jobs: BTreeSet<JobId>,
    /// For each pod UID, the pod's job and its position in the gang, from submission until the pod is
    /// released.
    owners: BTreeMap<String, (JobId, usize)>,
    changed_jobs: ChangedJobs,
}

impl KubeState {
    pub(super) fn nodes(&self) -> impl Iterator<Item = VertexId> {
        self.hosts.keys().chain(&self.outdated_nodes).copied()
    }
}

impl Ledger {
    /// The id of the bridge whose updates are accepted, or `None` if the cluster has never had one.
    pub fn bridge(&self) -> Option<Uuid> {
        self.kubernetes.state.bridge.map(|(bridge, _)| bridge)
    }

    /// The Kubernetes description of a node, or `None` if it is not a Kubernetes node.
    pub fn host(&self, node: VertexId) -> Option<&Host> {
        self.hosts().get(&node).map(Arc::as_ref)
    }

    pub(crate) fn hosts(&self) -> &Arc<Hosts> {
        &self.kubernetes.state.hosts
    }

    pub(crate) fn budgets(&self) -> &Arc<BTreeMap<String, DisruptionBudget>> {
        &self.kubernetes.state.budgets
    }

    /// Makes `new` the current bridge if `old` still is. Of two bridges that try to replace the same one,
    /// only the first succeeds.
    pub(super) fn elect_bridge(&mut self, old: Option<Uuid>, new: Uuid) {
        if self.bridge() == old {
            self.kubernetes.state.bridge = Some((new, 0));
        }
    }

    /// Applies a bridge's update. Each change is applied or refused separately, and the reply lists the
    /// refused ones.
    pub(super) fn apply_bridge_update(&mut self, update: &BridgeUpdate) -> Response {
        let &BridgeUpdate { bridge, number, user, rack_ssd, ref changes } = update;
        self.graph()?;
        match &mut self.kubernetes.state.bridge {
            Some((current, last_number)) if *current == bridge && *last_number <= number => {
                *last_number = number
            }
            _ => return Err(Refusal::Invalid("another bridge has taken over".into())),
        }
        // Apply all changes to nodes first and together, because building a graph takes time in proportion to
        // its size.
        let mut refused = self.change_hosts(changes, rack_ssd);
        for (position, change) in (0..).zip(changes) {
            let result = match change {
                PodChange::Host(..) => Ok(()),
                PodChange::ForeignPod(uid, foreign_pod) => self.set_foreign_pod(uid, foreign_pod.as_ref()),
                PodChange::Budget(key, budget) => {
                    let budgets = Arc::make_mut(&mut self.kubernetes.state.budgets);
                    match budget {
                        Some(budget) => budgets.insert(key.clone(), budget.clone()),
                        None => budgets.remove(key),
                    };
                    Ok(())
                }
                PodChange::Submit { gang, queue } => self.submit_gang(user, gang, queue.as_deref()),
                &PodChange::Release { job, pod, outcome } => {
                    self.release_pod(job, pod as usize, outcome);
                    Ok(())
                }
                PodChange::Slice(key, slice) => {
                    Arc::make_mut(&mut self.kubernetes.slices).set(key, slice.clone());
                    Ok(())
                }
                PodChange::NominatedPod(uid, nominated) => {
                    self.set_nominated_pod(uid, nominated.as_ref());
                    Ok(())
                }
                PodChange::Withdraw { job, reason } => {
                    self.withdraw_gang(*job, reason);
                    Ok(())
                }
            };
            if let Err(why) = result {
                refused.push((position, why.to_string()));
            }
        }
        // Released pods may have made way for changes to nodes that had to wait.
        self.change_hosts(&[], rack_ssd);
        self.changes.push(StateChange::Pods);
        Ok(Reply::BridgeUpdated { refused })
    }
}
