//! Pods that use resources which berth did not grant: pods that another scheduler placed, and berth's pods
//! that have grown beyond their grant. Both are recorded as foreign use, with the pod's UID as the key.

use crate::graph::VertexId;
use crate::ledger::{Foreign, Ledger, Refusal};
use crate::pods::{ForeignPod, NominatedPod, Pod};

impl Ledger {
    /// Stores the foreign pod with this UID, or removes it if `foreign_pod` is `None`.
    pub(super) fn set_foreign_pod(
        &mut self,
        uid: &str,
        foreign_pod: Option<&ForeignPod>,
    ) -> Result<(), Refusal> {
        match foreign_pod {
            Some(foreign_pod) => {
                self.check_foreign_key(uid)?;
                let node = self.node_id(&foreign_pod.node)?;
                if self.host(node).is_none() {
                    return Err(Refusal::UnknownNode(foreign_pod.node.clone()));
                }
                self.kubernetes.foreign_pods.insert(uid.to_owned(), foreign_pod.clone());
                self.count_foreign_pod(uid);
            }
            None if self.kubernetes.foreign_pods.remove(uid).is_some() => self.remove_foreign(uid),
            None => {}
        }
        Ok(())
    }

    /// Records as foreign use whatever a pod requests beyond the grant, if any, that it has on its node.
    pub(super) fn count_foreign_pod(&mut self, uid: &str) {
        let Ok(graph) = self.graph() else { return };
        let Some(foreign_pod) = self.kubernetes.foreign_pods.get(uid) else { return };
        let Some(node) = graph.node(&foreign_pod.node) else { return };
        let mut amounts = graph.pod_amounts(&foreign_pod.info).0;
        let granted = self.granted_pod(uid, node);
        if let Some(pod) = granted {
            amounts.subtract(&graph.pod_amounts(&pod.info).0);
        }
        if granted.is_some() && amounts.is_empty() {
            self.remove_foreign(uid)
        } else {
            self.set_foreign(uid, Foreign { node, is_static: foreign_pod.is_static, amounts })
        }
    }

    /// The pod with this UID as its job was submitted with it, if the pod is granted `node` and has not
    /// released it.
    fn granted_pod(&self, uid: &str, node: VertexId) -> Option<&Pod> {
        let &(job, position) = self.kubernetes.owners.get(uid)?;
        if *self.kubernetes.pod_nodes.get(&job)?.get(position)? != Some(node) {
            return None;
        }
        self.active.get(&job)?.spec.gang()?.pods.get(position)
    }

    /// Stores the nominated pod with this UID, or removes it if `nominated` is `None`.
    pub(super) fn set_nominated_pod(&mut self, uid: &str, nominated: Option<&NominatedPod>) {
        match nominated {
            Some(nominated) => self.kubernetes.nominated_pods.insert(uid.to_owned(), nominated.clone()),
            None => self.kubernetes.nominated_pods.remove(uid),
        };
    }

    /// The pods that other schedulers have nominated for a node that the ledger knows, each with that node.
    pub(crate) fn nominated_pods(&self) -> impl Iterator<Item = (&NominatedPod, VertexId)> {
        let all = self.kubernetes.nominated_pods.values();
        all.filter_map(|nominated| Some((nominated, self.node_id(&nominated.pod.node).ok()?)))
    }

    pub(crate) fn foreign_pod(&self, uid: &str) -> Option<&ForeignPod> {
        self.kubernetes.foreign_pods.get(uid)
    }

    /// The foreign pods that have no grant on their node, each with that node.
    pub(crate) fn ungranted_pods(&self) -> impl Iterator<Item = (&ForeignPod, VertexId)> {
        self.kubernetes.foreign_pods.iter().filter_map(|(uid, foreign_pod)| {
            let node = self.node_id(&foreign_pod.node).ok()?;
            if self.granted_pod(uid, node).is_none() { Some((foreign_pod, node)) } else { None }
        })
    }

    /// Refuses a key of foreign use that is a pod's UID, because only the bridge may change those records.
    pub(in crate::ledger) fn check_is_no_pod(&self, key: &str) -> Result<(), Refusal> {
        match self.foreign_pod(key) {
            Some(_) => Err(format!("`{key}` is a pod; change or delete it in Kubernetes").into()),
            None => Ok(()),
        }
    }
}
