//! The leader's side of [leases](berth_sched::agent::lease): it renews them, names witnesses, and finds those that ran out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use berth_net::api::agents::ShowWitness;
use berth_sched::agent::lease;
use berth_sched::graph::VertexId;
use berth_sched::ledger::{Command, CutOff, LeaseChange, Ledger};
use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::Instant;
use uuid::Uuid;

use crate::Context;

const WITNESS_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Leases {
    /// Any earlier leader may have renewed a lease until about then.
    since: Instant,
    /// When this leader last renewed the leases of each node's agent, by its data directory.
    renewed: BTreeMap<(VertexId, Uuid), Instant>,
    /// The log index of the orders that each node is known to have.
    indexes: BTreeMap<VertexId, u64>,
    /// The one inquiry among the witnesses that is under way.
    inquiry: JoinSet<()>,
}

impl Leases {
    pub(crate) fn new() -> Self {
        Self {
            since: Instant::now(),
            renewed: BTreeMap::new(),
            indexes: BTreeMap::new(),
            inquiry: JoinSet::new(),
        }
    }

    /// Takes a heartbeat as a renewal, unless its agent may run what the ledger has given up.
    pub(crate) fn renew(&mut self, ledger: &Ledger, node: VertexId, process: Uuid, index: u64) -> bool {
        let admitted = ledger.nodes().get(&node).and_then(|own| own.agent);
        let Some(agent) = admitted.filter(|agent| agent.process == process && ledger.has_joined(node)) else {
            return false;
        };
        self.renewed.insert((node, agent.disk), Instant::now());
        let known = self.indexes.entry(node).or_default();
        *known = index.max(*known);
        true
    }

    /// What the ledger's grace or witnesses need next, if anything. Witnesses change one step at a time.
    pub(crate) fn next_change(&self, ledger: &Ledger, grace: Duration) -> Option<LeaseChange> {
        if ledger.grace() != grace {
            return Some(LeaseChange::SetGrace(grace));
        }
        let Some(named_at) = ledger.witnesses_changed_at() else {
            return ledger.better_witnesses().map(LeaseChange::NameWitnesses);
        };
        let has_heard = |node| self.indexes.get(&node).is_some_and(|&index| index >= named_at);
        ledger.nodes_with_leases().all(has_heard).then_some(LeaseChange::ForgetOlderWitnesses(named_at))
    }

    /// Asks the witnesses about the leases that no leader has renewed for long enough.
    pub(crate) fn inquire(&mut self, context: &Arc<Context>) {
        while self.inquiry.try_join_next().is_some() {}
        if !self.inquiry.is_empty() {
            return;
        }
        let asked = Instant::now();
        let silent = |cut_off: &CutOff| {
            let renewed = self.renewed.get(&(cut_off.node, cut_off.disk.unwrap_or_default()));
            let silence = asked - *renewed.unwrap_or(&self.since);
            let reason = lease::with_margin(cut_off.grace?, context.replica.lease());
            (silence >= reason).then(|| Silent { cut_off: cut_off.clone(), silence, wait: reason })
        };
        let silent = context.replica.read(|ledger| Vec::from_iter(ledger.cut_offs().filter_map(silent)));
        if !silent.is_empty() {
            self.inquiry.spawn(expire(context.clone(), silent, asked));
        }
    }
}

struct Silent {
    cut_off: CutOff,
    silence: Duration,
    wait: Duration,
}

async fn expire(context: Arc<Context>, silent: Vec<Silent>, asked: Instant) {
    let witnesses = BTreeSet::from_iter(silent.iter().flat_map(|own| own.cut_off.witnesses.concat()));
    let answers = join_all(witnesses.iter().map(|&node| ask(&context, node, asked))).await;
    let answers = BTreeMap::from_iter(witnesses.into_iter().zip(answers));
    let mut expired = Vec::new();
    for Silent { cut_off, silence, wait: reason } in silent {
        let of_set = |set: &Vec<VertexId>| set.iter().map(|node| answers[node].unwrap_or_default()).collect();
        let sets = Vec::from_iter(cut_off.witnesses.iter().map(of_set));
        if lease::has_expired(reason, silence, &sets) {
            expired.push((cut_off.attempt, cut_off.node));
        }
    }
    if !expired.is_empty() {
        // If this fails, the next inquiry finds the same.
        let _ = context.replica.propose(None, Command::Leases(LeaseChange::Expired(expired))).await;
    }
}

/// For how long before `asked` a witness has surely helped to renew no lease.
async fn ask(context: &Context, node: VertexId, asked: Instant) -> Option<Duration> {
    let (name, address) = context.replica.read(|ledger| {
        let address = ledger.nodes().get(&node)?.address.clone()?;
        Some((ledger.graph().ok()?[node].name(), address))
    })?;
    let call = ShowWitness { node: name };
    let since = context.replica.agent(&address).call(&call, WITNESS_TIMEOUT).await.ok()?;
    since.checked_sub(asked.elapsed())
}
