//! The devices and volumes that gangs have been granted for their claims. A device stays with its claim until
//! the last pod that has the claim is released.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::job::JobId;
use crate::ledger::{Grant, Job, Ledger};
use crate::pods::{ClaimGrant, Gang, Slices};

/// What the running gangs have been granted for their claims.
#[derive(Debug, Default, PartialEq, Eq)]
pub(in crate::ledger) struct GrantedClaims {
    by_job: BTreeMap<JobId, Vec<ClaimGrant>>,
    /// For each device, its claim's UID and the number of jobs that have that claim. Snapshots leave it out.
    by_device: BTreeMap<String, (String, usize)>,
}

impl GrantedClaims {
    pub(in crate::ledger) fn iter(&self) -> impl Iterator<Item = (JobId, &Vec<ClaimGrant>)> {
        self.by_job.iter().map(|(&job, grants)| (job, grants))
    }

    pub(in crate::ledger) fn insert(&mut self, job: JobId, grants: Vec<ClaimGrant>) {
        for ClaimGrant { claim, devices, .. } in &grants {
            for (_, device) in devices {
                self.by_device.entry(device.clone()).or_insert_with(|| (claim.clone(), 0)).1 += 1;
            }
        }
        if !grants.is_empty() {
            self.by_job.insert(job, grants);
        }
    }

    /// Frees those of a job's claims for whose UID `is_unused` is true.
    pub(super) fn release(&mut self, job: JobId, is_unused: impl Fn(&str) -> bool) {
        let Some(grants) = self.by_job.get_mut(&job) else { return };
        for (_, device) in
            grants.extract_if(.., |grant| is_unused(&grant.claim)).flat_map(|grant| grant.devices)
        {
            match self.by_device.get_mut(&device) {
                Some((_, jobs @ 2..)) => *jobs -= 1,
                _ => _ = self.by_device.remove(&device),
            }
        }
        if grants.is_empty() {
            self.by_job.remove(&job);
        }
    }
}

impl Ledger {
    pub(crate) fn slices(&self) -> &Arc<Slices> {
        &self.kubernetes.slices
    }

    /// What a job has been granted for its claims, or is to get once its victims have left.
    pub(crate) fn claims_of<'a>(&'a self, job: &'a Job) -> &'a [ClaimGrant] {
        let pending = job.pending_grant.as_ref().map(|pending| &pending.grant.claims);
        self.kubernetes.claims.by_job.get(&job.id).or(pending).map_or(&[], |grants| grants)
    }

    /// Checks that a grant satisfies exactly a gang's claims, and gives no device to two claims.
    pub(super) fn validate_claims(&self, gang: &Gang, grant: &Grant) -> Result<(), String> {
        let wanted = BTreeSet::from_iter(
            gang.pods.iter().flat_map(|pod| &pod.claims.unallocated).map(|claim| &claim.uid),
        );
        if !wanted.into_iter().eq(grant.claims.iter().map(|granted| &granted.claim)) {
            return Err("it does not satisfy each claim once".into());
        }
        let mut given = BTreeSet::new();
        for ClaimGrant { claim, devices, .. } in &grant.claims {
            for (_, device) in devices {
                let owner = self.kubernetes.claims.by_device.get(device);
                if !given.insert(device) || owner.is_some_and(|(owner, _)| owner != claim) {
                    return Err(format!("another claim has {device}"));
                }
            }
        }
        Ok(())
    }

    /// Frees the claims of a job's pod that has just been released, unless its other pods have them too.
    pub(super) fn release_claims(&mut self, id: JobId, gang: &Gang, position: usize) {
        let Some(released) = gang.pods.get(position).filter(|pod| !pod.claims.unallocated.is_empty()) else {
            return;
        };
        let nodes = self.kubernetes.pod_nodes.get(&id).into_iter().flatten();
        let remaining = gang.pods.iter().zip(nodes).filter(|(_, node)| node.is_some());
        let mut unused =
            BTreeSet::from_iter(released.claims.unallocated.iter().map(|claim| claim.uid.as_str()));
        for claim in remaining.flat_map(|(pod, _)| &pod.claims.unallocated) {
            unused.remove(claim.uid.as_str());
        }
        self.kubernetes.claims.release(id, |claim| unused.contains(claim));
    }

    /// Finds devices that two claims have, and claims that no pod with a node has.
    pub(in crate::ledger) fn audit_claims(&self) -> Vec<String> {
        let mut found = Vec::new();
        let mut rebuilt = GrantedClaims::default();
        for (id, grants) in self.kubernetes.claims.iter() {
            let job = self.active.get(&id);
            let pods = job.and_then(|job| job.spec.gang()).into_iter().flat_map(|gang| &gang.pods);
            let placed = pods
                .zip(job.map(|job| self.pod_nodes(job)).unwrap_or_default())
                .filter(|(_, node)| node.is_some());
            let in_use = BTreeSet::from_iter(
                placed.flat_map(|(pod, _)| &pod.claims.unallocated).map(|claim| &claim.uid),
            );
            rebuilt.insert(id, grants.clone());
            for ClaimGrant { claim, devices, .. } in grants {
                if !in_use.contains(claim) {
                    found.push(format!("job {id} holds claim {claim}, which none of its pods has"));
                }
                let shared = devices.iter().filter(|(_, device)| rebuilt.by_device[device].0 != *claim);
                found.extend(shared.map(|(_, device)| format!("two claims hold {device}")));
            }
        }
        if rebuilt != self.kubernetes.claims {
            found.push("the index of granted devices differs from the jobs' claims".into());
        }
        found
    }
}
