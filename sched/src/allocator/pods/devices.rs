//! Chooses the devices and volumes for all the claims of one pod on one node.

use std::collections::BTreeSet;

use super::occupancy::Occupancy;
use crate::job::JobId;
use crate::pods::{
    Claim, ClaimGrant, Device, DeviceRequest, DeviceState, Host, NodeSelector, PodClaims, Slice,
};

/// The most devices to try for one pod on one node. Requests that overlap make the choice hard, so it may
/// miss one that exists.
const MAX_TRIES: usize = 10_000;
/// The message for a claim that would exceed [`PodClaims::MAX_DEVICES`].
const TOO_MANY_DEVICES: &str = "a claim can have 32 devices at most";

/// Why a node cannot satisfy a claim.
pub(super) enum Unmet<'a> {
    Short(&'a Claim),
    /// Free devices that would suit are kept for this earlier job.
    Kept(JobId),
    /// Devices that would suit have a feature that berth does not implement.
    Unsupported(&'a Claim, &'a str),
    /// A selector has failed, with this message.
    Error(&'a Claim, &'a str),
}

/// What one node can offer.
pub(super) struct Offer<'a, 'b> {
    pub(super) name: &'b str,
    pub(super) host: &'b Host,
    pub(super) slices: Vec<&'a Slice>,
    pub(super) occupancy: &'b Occupancy,
    /// Whether to suppose that berth's running pods have ended.
    pub(super) is_idle: bool,
}

/// One request of a claim, with the devices that it could get.
struct Wanted<'a> {
    claim: &'a Claim,
    /// The request's position in its claim.
    request: u32,
    count: usize,
    candidates: Vec<&'a Device>,
    /// Whether a volume can be provisioned in place of a candidate.
    may_provision: bool,
}

/// A search through the combinations of devices.
struct Choice<'a, 'b> {
    wanted: &'b [Wanted<'a>],
    /// Each chosen device, after the position of its request in `wanted`.
    chosen: Vec<(usize, &'a Device)>,
    tries: usize,
    /// The last position in `wanted` that the search has reached.
    furthest: usize,
}

impl<'a> Offer<'a, '_> {
    /// A grant for each of a pod's claims. A claim that another pod has too keeps the grant that it has.
    pub(super) fn choose(&self, claims: &'a [Claim]) -> Result<Vec<ClaimGrant>, Unmet<'a>> {
        let mut wanted = Vec::new();
        for claim in claims {
            match self.occupancy.claim(&claim.uid) {
                Some(granted) if self.reaches(claim, granted) => {}
                Some(_) => return Err(Unmet::Short(claim)),
                None => {
                    for (position, request) in (0..).zip(&claim.needs.requests) {
                        wanted.push(self.wanted(claim, position, request)?);
                    }
                }
            }
        }
        let mut choice = Choice { wanted: &wanted, chosen: Vec::new(), tries: 0, furthest: 0 };
        if !has_enough_in_all(&wanted) || !choice.satisfy(0, 0, 0) {
            return Err(Unmet::Short(wanted[choice.furthest].claim));
        }
        let grant = |claim: &Claim| {
            let own = choice.chosen.iter().filter(|(position, _)| wanted[*position].claim.uid == claim.uid);
            let devices =
                own.map(|(position, device)| (wanted[*position].request, device.id.clone())).collect();
            let new = ClaimGrant { claim: claim.uid.clone(), node: self.name.to_owned(), devices };
            self.occupancy.claim(&claim.uid).cloned().unwrap_or(new)
        };
        let grants = Vec::from_iter(claims.iter().map(grant));
        match claims.iter().zip(&grants).find(|(_, grant)| grant.devices.len() > PodClaims::MAX_DEVICES) {
            Some((claim, _)) => Err(Unmet::Error(claim, TOO_MANY_DEVICES)),
            None => Ok(grants),
        }
    }

    fn devices(&self) -> impl Iterator<Item = &'a Device> {
        self.slices.iter().flat_map(|slice| &slice.devices)
    }

    fn may_provision(&self, claim: &Claim) -> bool {
        let allows = |nodes: &NodeSelector| nodes.matches(|| self.name.to_owned(), self.host);
        claim.needs.provisioning.as_ref().is_some_and(|provisioning| provisioning.nodes.iter().all(allows))
    }

    /// Whether this node can use what a claim has been granted for another pod.
    fn reaches(&self, claim: &Claim, granted: &ClaimGrant) -> bool {
        match &claim.needs.provisioning {
            _ if granted.node == self.name => true,
            Some(provisioning) if granted.devices.is_empty() => {
                provisioning.is_shared && self.may_provision(claim)
            }
            _ => granted.devices.iter().all(|(_, id)| self.devices().any(|device| device.id == *id)),
        }
    }

    fn is_free(&self, device: &Device) -> bool {
        let is_unallocated =
            device.state == DeviceState::Free || (self.is_idle && device.state == DeviceState::Allocated);
        is_unallocated && !self.occupancy.is_granted(&device.id)
    }

    fn wanted(
        &self,
        claim: &'a Claim,
        position: u32,
        request: &DeviceRequest,
    ) -> Result<Wanted<'a>, Unmet<'a>> {
        if let Some(error) = self.slices.iter().find_map(|slice| slice.errors.get(&request.filter)) {
            return Err(Unmet::Error(claim, error));
        }
        let suits =
            |device: &&Device| device.filters.contains(&request.filter) && device.size >= request.min_size;
        let suitable = Vec::from_iter(self.devices().filter(suits));
        let mut candidates = Vec::from_iter(suitable.iter().copied().filter(|device| self.is_free(device)));
        let free = candidates.len();
        let kept_for = candidates.iter().find_map(|device| self.occupancy.kept_for(&device.id));
        candidates.retain(|device| self.occupancy.kept_for(&device.id).is_none());
        // The smallest volume that is large enough wastes the least.
        candidates.sort_by_key(|device| (device.state != DeviceState::Free, device.size));
        let count = request.count.map_or(suitable.len().max(1), |count| count as usize);
        let may_provision = self.may_provision(claim);
        if count > PodClaims::MAX_DEVICES {
            return Err(Unmet::Error(claim, TOO_MANY_DEVICES));
        }
        if candidates.len() >= count || may_provision {
            return Ok(Wanted { claim, request: position, count, candidates, may_provision });
        }
        if let Some(job) = kept_for.filter(|_| free >= count) {
            return Err(Unmet::Kept(job));
        }
        let feature = suitable.iter().find_map(|device| match &device.state {
            DeviceState::Unsupported(feature) => Some(feature),
            _ => None,
        });
        Err(feature.map_or(Unmet::Short(claim), |feature| Unmet::Unsupported(claim, feature)))
    }
}

/// Whether there are as many different candidates as all the requests need together.
fn has_enough_in_all(wanted: &[Wanted<'_>]) -> bool {
    if wanted.len() < 2 {
        return true;
    }
    let required = || wanted.iter().filter(|wanted| !wanted.may_provision);
    let candidates =
        BTreeSet::from_iter(required().flat_map(|wanted| &wanted.candidates).map(|device| &device.id));
    candidates.len() >= required().map(|wanted| wanted.count).sum()
}

impl<'a> Choice<'a, '_> {
    /// Chooses the rest of the devices. The request at `position` has `taken` so far, and may take further
    /// ones from its candidate `from` on.
    fn satisfy(&mut self, position: usize, taken: usize, from: usize) -> bool {
        let Some(wanted) = self.wanted.get(position) else { return true };
        self.furthest = self.furthest.max(position);
        if taken == wanted.count {
            return self.satisfy(position + 1, 0, 0);
        }
        let last = (wanted.candidates.len() + 1).saturating_sub(wanted.count - taken);
        for (next, &device) in wanted.candidates.iter().enumerate().take(last).skip(from) {
            self.tries += 1;
            if self.tries > MAX_TRIES {
                return false;
            }
            if self.may_add(wanted, device) {
                self.chosen.push((position, device));
                if self.satisfy(position, taken + 1, next + 1) {
                    return true;
                }
                self.chosen.pop();
            }
        }
        wanted.may_provision && self.tries <= MAX_TRIES && self.satisfy(position + 1, 0, 0)
    }

    /// Whether a device is not chosen yet, and has the same attributes as the chosen ones that it must match.
    fn may_add(&self, wanted: &Wanted<'a>, device: &Device) -> bool {
        let mut rules =
            wanted.claim.needs.match_attributes.iter().filter(|rule| rule.requests.contains(&wanted.request));
        let is_new = self.chosen.iter().all(|(_, other)| other.id != device.id);
        is_new
            && rules.all(|rule| {
                let value = device.attributes.get(&rule.attribute);
                let is_bound = |other: &Wanted<'_>| {
                    other.claim.uid == wanted.claim.uid && rule.requests.contains(&other.request)
                };
                let mut others = self.chosen.iter().filter(|(position, _)| is_bound(&self.wanted[*position]));
                value.is_some() && others.all(|(_, other)| other.attributes.get(&rule.attribute) == value)
            })
    }
}
