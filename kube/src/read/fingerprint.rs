//! Fingerprints: the hashes by which a bridge tells whether the ledger has the current version of an object.
//!
//! The ledger stores fingerprints, so the way that they are computed must never change. Rust's `Hash` makes
//! no such promise, so this file spells out the bytes that each type contributes, and their order. A new
//! field may contribute bytes only when it is set.

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::sync::Arc;
use std::time::Duration;

use berth_sched::job::Uid;
use berth_sched::pods::{
    AttachLimit, Claim, ClaimNeeds, Device, DeviceRequest, DeviceState, DisruptionBudget, Fingerprint, Host,
    MatchAttribute, NodeRule, NodeSelector, Operator, Peers, PodClaims, PodConstraints, PodInfo, PodVolume,
    Port, Preferences, Provisioning, Requirement, Selector, Slice, SpreadRule, Taint, Toleration,
};
use berth_sched::time::Timestamp;
use siphasher::sip::SipHasher13;

use super::{NamespaceMapping, SchedulingSpec, Unschedulable, VolumeKind};

pub(crate) fn fingerprint(value: impl Fingerprinted) -> Fingerprint {
    let mut hasher = SipHasher13::new_with_keys(0, 0);
    value.write(&mut hasher);
    hasher.finish()
}

/// A value that can be written to the hasher as a fixed sequence of bytes.
pub(crate) trait Fingerprinted {
    fn write(&self, hasher: &mut SipHasher13);
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Fingerprinted for $type {
            fn write(&self, hasher: &mut SipHasher13) {
                hasher.write(&self.to_le_bytes());
            }
        }
    )*};
}

/// Implements `Fingerprinted` for structs, which write their fields in the order that is listed. Leaving a
/// field out is a compile error. The fields after a semicolon were added later, and each has a number that
/// marks it.
macro_rules! structs {
    ($($type:ident { $($field:ident),* $(; $($number:literal: $added:ident),*)? })*) => {$(
        impl Fingerprinted for $type {
            fn write(&self, hasher: &mut SipHasher13) {
                let Self { $($field,)* $($($added),*)? } = self;
                $($field.write(hasher);)*
                $($(write_if_set($number, $added, hasher);)*)?
            }
        }
    )*};
}

fn write_if_set<T: Fingerprinted + Default + PartialEq>(number: u8, value: &T, hasher: &mut SipHasher13) {
    if *value != T::default() {
        (number, value).write(hasher);
    }
}

numbers!(u8, u32, u64, i32, i64);

structs! {
    Host { rack, labels, taints, capacity, fingerprint; 1: soft_taints, 2: attach_limits, 3: counts_bytes }
    Taint { key, value, effect }
    Toleration { key, value, effect; 1: comparison }
    PodInfo { namespace, namespace_labels, labels, requests, ports, avoid, is_terminating; 1: counts_bytes }
    PodConstraints { nodes, tolerations, near, spread, ssd; 1: preferences }
    Preferences { nodes, peers, spread }
    Port { protocol, address, number }
    Peers { topology, pods, namespaces, namespace_labels }
    SpreadRule { topology, pods, max_skew, min_domains, honours_affinity, honours_taints }
    DisruptionBudget { namespace, pods, allowed, fingerprint }
    Requirement { key, operator }
    SchedulingSpec {
        group, group_size, queue, priority, may_preempt, grace, created, constraints, unschedulable;
        2: claims, 3: same, 4: account, 5: deadline, 6: mapping
    }
    NamespaceMapping { queues, accounts, user }
    AttachLimit { count, attached }
    PodClaims { rules, unallocated, volumes }
    NodeRule { mismatch, nodes }
    PodVolume { claim, driver, is_exclusive }
    Claim { uid, needs }
    ClaimNeeds { description, requests, match_attributes, provisioning }
    DeviceRequest { filter, count, min_size }
    MatchAttribute { attribute, requests }
    Provisioning { nodes, is_shared }
    Slice { nodes, devices, errors, fingerprint }
    Device { id, size, filters, attributes, state }
    VolumeKind { class, attributes_class, is_block, access_modes }
}

impl Fingerprinted for NodeSelector {
    fn write(&self, hasher: &mut SipHasher13) {
        self.0.write(hasher);
    }
}

impl Fingerprinted for Uid {
    fn write(&self, hasher: &mut SipHasher13) {
        self.0.write(hasher);
    }
}

impl Fingerprinted for DeviceState {
    fn write(&self, hasher: &mut SipHasher13) {
        match self {
            Self::Free => 0_u64.write(hasher),
            Self::Allocated => 1_u64.write(hasher),
            Self::Foreign => 2_u64.write(hasher),
            Self::Unsupported(feature) => (3_u64, feature).write(hasher),
        }
    }
}

impl Fingerprinted for Selector {
    fn write(&self, hasher: &mut SipHasher13) {
        self.0.write(hasher);
    }
}

impl Fingerprinted for Operator {
    fn write(&self, hasher: &mut SipHasher13) {
        match self {
            Self::In(values) => (0_u64, values).write(hasher),
            Self::NotIn(values) => (1_u64, values).write(hasher),
            Self::Exists => 2_u64.write(hasher),
            Self::Absent => 3_u64.write(hasher),
            Self::Above(bound) => (4_u64, bound).write(hasher),
            Self::Below(bound) => (5_u64, bound).write(hasher),
        }
    }
}

impl Fingerprinted for Unschedulable {
    fn write(&self, hasher: &mut SipHasher13) {
        match self {
            Self::Gated => 0_u64.write(hasher),
            Self::Invalid(why) => (1_u64, why).write(hasher),
        }
    }
}

impl Fingerprinted for Timestamp {
    fn write(&self, hasher: &mut SipHasher13) {
        self.0.write(hasher);
    }
}

impl Fingerprinted for Duration {
    fn write(&self, hasher: &mut SipHasher13) {
        (self.as_secs(), self.subsec_nanos()).write(hasher);
    }
}

impl Fingerprinted for bool {
    fn write(&self, hasher: &mut SipHasher13) {
        u8::from(*self).write(hasher);
    }
}

impl Fingerprinted for usize {
    fn write(&self, hasher: &mut SipHasher13) {
        (*self as u64).write(hasher);
    }
}

impl Fingerprinted for String {
    fn write(&self, hasher: &mut SipHasher13) {
        hasher.write(self.as_bytes());
        // UTF-8 never contains this byte, so it marks the end of the string.
        0xff_u8.write(hasher);
    }
}

impl<T: Fingerprinted> Fingerprinted for Option<T> {
    fn write(&self, hasher: &mut SipHasher13) {
        match self {
            None => 0_u64.write(hasher),
            Some(value) => (1_u64, value).write(hasher),
        }
    }
}

impl<T: Fingerprinted> Fingerprinted for Vec<T> {
    fn write(&self, hasher: &mut SipHasher13) {
        self.len().write(hasher);
        for item in self.iter() {
            item.write(hasher);
        }
    }
}

impl<K: Fingerprinted, V: Fingerprinted> Fingerprinted for BTreeMap<K, V> {
    fn write(&self, hasher: &mut SipHasher13) {
        self.len().write(hasher);
        for entry in self.iter() {
            entry.write(hasher);
        }
    }
}

impl<T: Fingerprinted> Fingerprinted for &T {
    fn write(&self, hasher: &mut SipHasher13) {
        T::write(self, hasher);
    }
}

impl<T: Fingerprinted> Fingerprinted for Arc<T> {
    fn write(&self, hasher: &mut SipHasher13) {
        T::write(self, hasher);
    }
}

impl<A: Fingerprinted, B: Fingerprinted> Fingerprinted for (A, B) {
    fn write(&self, hasher: &mut SipHasher13) {
        self.0.write(hasher);
        self.1.write(hasher);
    }
}

impl<A: Fingerprinted, B: Fingerprinted, C: Fingerprinted> Fingerprinted for (A, B, C) {
    fn write(&self, hasher: &mut SipHasher13) {
        (&self.0, &self.1).write(hasher);
        self.2.write(hasher);
    }
}
