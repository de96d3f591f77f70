//! Stamps: the digests by which a bridge tells that the ledger has an object as it is now.
//!
//! The ledger stores them, so they never change. Rust's `Hash` promises nothing of the kind, so each type says here which
//! bytes it gives. A new field may give bytes only when it is set.

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::sync::Arc;
use std::time::Duration;

use berth_sched::pods::{
    Budget, Demands, Host, Operator, Peers, Port, Requirement, Selector, SpreadRule, Stamp, Taint,
    Toleration, Traits,
};
use berth_sched::time::Timestamp;
use siphasher::sip::SipHasher13;

use super::{Hindrance, Own};

pub(crate) fn stamp(value: impl Stamped) -> Stamp {
    let mut hasher = SipHasher13::new_with_keys(0, 0);
    value.write(&mut hasher);
    hasher.finish()
}

pub(crate) trait Stamped {
    fn write(&self, hasher: &mut SipHasher13);
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Stamped for $type {
            fn write(&self, hasher: &mut SipHasher13) {
                hasher.write(&self.to_le_bytes());
            }
        }
    )*};
}

/// A struct gives its fields in the order that is written here. One that is left out does not compile.
macro_rules! structs {
    ($($type:ident { $($field:ident),* })*) => {$(
        impl Stamped for $type {
            fn write(&self, hasher: &mut SipHasher13) {
                let Self { $($field),* } = self;
                $($field.write(hasher);)*
            }
        }
    )*};
}

numbers!(u8, u32, u64, i32, i64);

structs! {
    Host { rack, labels, taints, capacity, stamp }
    Taint { key, value, effect }
    Toleration { key, value, effect }
    Traits { namespace, namespace_labels, labels, needs, ports, avoid, is_terminating }
    Demands { nodes, tolerations, near, spread, ssd }
    Port { protocol, address, number }
    Peers { topology, pods, namespaces, namespace_labels }
    SpreadRule { topology, pods, max_skew, min_domains, honours_affinity, honours_taints }
    Budget { namespace, pods, allowed, stamp }
    Requirement { key, operator }
    Own { group, group_size, queue, priority, may_preempt, grace, created, demands, hindrance }
}

impl Stamped for Selector {
    fn write(&self, hasher: &mut SipHasher13) {
        self.0.write(hasher);
    }
}

impl Stamped for Operator {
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

impl Stamped for Hindrance {
    fn write(&self, hasher: &mut SipHasher13) {
        match self {
            Self::Gated => 0_u64.write(hasher),
            Self::Flaw(why) => (1_u64, why).write(hasher),
        }
    }
}

impl Stamped for Timestamp {
    fn write(&self, hasher: &mut SipHasher13) {
        self.0.write(hasher);
    }
}

impl Stamped for Duration {
    fn write(&self, hasher: &mut SipHasher13) {
        (self.as_secs(), self.subsec_nanos()).write(hasher);
    }
}

impl Stamped for bool {
    fn write(&self, hasher: &mut SipHasher13) {
        u8::from(*self).write(hasher);
    }
}

impl Stamped for usize {
    fn write(&self, hasher: &mut SipHasher13) {
        (*self as u64).write(hasher);
    }
}

impl Stamped for String {
    fn write(&self, hasher: &mut SipHasher13) {
        hasher.write(self.as_bytes());
        // No text has this byte, so it marks the end.
        0xff_u8.write(hasher);
    }
}

impl<T: Stamped> Stamped for Option<T> {
    fn write(&self, hasher: &mut SipHasher13) {
        match self {
            None => 0_u64.write(hasher),
            Some(value) => (1_u64, value).write(hasher),
        }
    }
}

impl<T: Stamped> Stamped for Vec<T> {
    fn write(&self, hasher: &mut SipHasher13) {
        self.len().write(hasher);
        self.iter().for_each(|item| item.write(hasher));
    }
}

impl<K: Stamped, V: Stamped> Stamped for BTreeMap<K, V> {
    fn write(&self, hasher: &mut SipHasher13) {
        self.len().write(hasher);
        self.iter().for_each(|entry| entry.write(hasher));
    }
}

impl<T: Stamped> Stamped for &T {
    fn write(&self, hasher: &mut SipHasher13) {
        T::write(self, hasher);
    }
}

impl<T: Stamped> Stamped for Arc<T> {
    fn write(&self, hasher: &mut SipHasher13) {
        T::write(self, hasher);
    }
}

impl<A: Stamped, B: Stamped> Stamped for (A, B) {
    fn write(&self, hasher: &mut SipHasher13) {
        self.0.write(hasher);
        self.1.write(hasher);
    }
}

impl<A: Stamped, B: Stamped, C: Stamped> Stamped for (A, B, C) {
    fn write(&self, hasher: &mut SipHasher13) {
        (&self.0, &self.1).write(hasher);
        self.2.write(hasher);
    }
}
