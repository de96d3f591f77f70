//! Pods that others placed, and what berth's own have grown by. Both are foreign use, under the pod's UID.

use crate::graph::VertexId;
use crate::ledger::{Foreign, Ledger, Refusal};
use crate::pods::{ForeignPod, Pod};

impl Ledger {
    pub(super) fn set_resident(
        &mut self,
        uid: &str,
        foreign_pod: Option<&ForeignPod>,
    ) -> Result<(), Refusal> {
        match foreign_pod {
            Some(foreign_pod) => {
                self.check_foreign_key(uid)?;
                self.host(self.node_id(&foreign_pod.node)?)
                    .ok_or_else(|| Refusal::UnknownNode(foreign_pod.node.clone()))?;
                self.kubernetes.foreign_pods.insert(uid.to_owned(), foreign_pod.clone());
                self.count_resident(uid);
            }
            None if self.kubernetes.foreign_pods.remove(uid).is_some() => self.remove_foreign(uid),
            None => {}
        }
        Ok(())
    }

    /// Records what a pod uses beyond any grant that it has on its node.
    pub(super) fn count_resident(&mut self, uid: &str) {
        let (Ok(graph), Some(foreign_pod)) = (self.graph(), self.kubernetes.foreign_pods.get(uid)) else {
            return;
        };
        let Some(node) = graph.node(&foreign_pod.node) else { return };
        let mut amounts = graph.pod_amounts(&foreign_pod.info.requests).0;
        let granted = self.granted_pod(uid, node);
        granted.inspect(|pod| amounts.subtract(&graph.pod_amounts(&pod.info.requests).0));
        if granted.is_some() && amounts.is_empty() {
            self.remove_foreign(uid)
        } else {
            self.set_foreign(uid, Foreign { node, is_static: foreign_pod.is_static, amounts })
        }
    }

    fn granted_pod(&self, uid: &str, node: VertexId) -> Option<&Pod> {
        let &(job, position) = self.kubernetes.owners.get(uid)?;
        self.kubernetes.seatings.get(&job)?.get(position).filter(|seat| **seat == Some(node))?;
        self.active.get(&job)?.spec.gang()?.pods.get(position)
    }

    pub(crate) fn resident(&self, uid: &str) -> Option<&ForeignPod> {
        self.kubernetes.foreign_pods.get(uid)
    }

    /// The pods that are in no job's grant, with their nodes.
    pub(crate) fn strangers(&self) -> impl Iterator<Item = (&ForeignPod, VertexId)> {
        self.kubernetes.foreign_pods.iter().filter_map(|(uid, foreign_pod)| {
            let node = self.node_id(&foreign_pod.node).ok()?;
            self.granted_pod(uid, node).is_none().then_some((foreign_pod, node))
        })
    }

    pub(in crate::ledger) fn check_is_no_pod(&self, key: &str) -> Result<(), Refusal> {
        match self.resident(key) {
            Some(_) => Err(format!("`{key}` is a pod; change or delete it in Kubernetes").into()),
            None => Ok(()),
        }
    }
}
