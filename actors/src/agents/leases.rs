//! The leader's side of [leases](berth_sched::agent::lease), which keep two attempts of a job from running at
//! once. The leader renews leases, names the agents that act as witnesses, and finds the leases that have run
//! out.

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

/// What one leader knows of leases. A new leader starts afresh.
pub(crate) struct Leases {
    /// When this leader took over. An earlier leader may have renewed any lease until about then.
    since: Instant,
    /// When this leader last renewed the leases of each agent, by its node and the id of its data directory.
    renewed: BTreeMap<(VertexId, Uuid), Instant>,
    /// For each node, the highest log index of the orders that its agent has confirmed.
    indexes: BTreeMap<VertexId, u64>,
    /// The task that is asking the witnesses about silent nodes. At most one runs at a time.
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

    /// Renews a node's leases on a heartbeat, and returns whether it did. It does not if the agent is not the
    /// admitted one or its node is down, since that agent may still run attempts that the ledger has given
    /// up.
    pub(crate) fn renew(&mut self, ledger: &Ledger, node: VertexId, process: Uuid, index: u64) -> bool {
        let admitted = ledger.nodes().get(&node).and_then(|node| node.agent);
        let Some(agent) = admitted.filter(|agent| agent.process == process && ledger.has_joined(node)) else {
            return false;
        };
        self.renewed.insert((node, agent.disk), Instant::now());
        let known = self.indexes.entry(node).or_default();
        *known = index.max(*known);
        true
    }

    /// The next change that the ledger's grace period or witnesses need, if any. Witnesses change in two
    /// steps: new ones are named, and the old ones are forgotten once every node with a lease knows the new
    /// ones.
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

    /// Starts a task that asks the witnesses about each lease that no leader has renewed for its whole grace
    /// period.
    pub(crate) fn inquire(&mut self, context: &Arc<Context>) {
        while self.inquiry.try_join_next().is_some() {}
        if !self.inquiry.is_empty() {
            return;
        }
        let asked = Instant::now();
        let silent = |cut_off: &CutOff| {
            let renewed = self.renewed.get(&(cut_off.node, cut_off.disk.unwrap_or_default()));
            let silence = asked - *renewed.unwrap_or(&self.since);
            let wait = lease::with_margin(cut_off.grace?, context.replica.lease());
            (silence >= wait).then(|| Silent { cut_off: cut_off.clone(), silence, wait })
        };
        let silent = context.replica.read(|ledger| Vec::from_iter(ledger.cut_offs().filter_map(silent)));
        if !silent.is_empty() {
            self.inquiry.spawn(expire(context.clone(), silent, asked));
        }
    }
}

/// An attempt on a lost node whose lease the leader has not renewed for `silence`. The lease lasts for
/// `wait`.
struct Silent {
    cut_off: CutOff,
    silence: Duration,
    wait: Duration,
}

/// Asks the witnesses, and tells the ledger which of these leases have surely run out.
async fn expire(context: Arc<Context>, silent: Vec<Silent>, asked: Instant) {
    let witnesses = BTreeSet::from_iter(silent.iter().flat_map(|silent| silent.cut_off.witnesses.concat()));
    let answers = join_all(witnesses.iter().map(|&node| ask(&context, node, asked))).await;
    let answers = BTreeMap::from_iter(witnesses.into_iter().zip(answers));
    let mut expired = Vec::new();
    for Silent { cut_off, silence, wait } in silent {
        let of_set = |set: &Vec<VertexId>| set.iter().map(|node| answers[node].unwrap_or_default()).collect();
        let sets = Vec::from_iter(cut_off.witnesses.iter().map(of_set));
        if lease::has_expired(wait, silence, &sets) {
            expired.push((cut_off.attempt, cut_off.node));
        }
    }
    if !expired.is_empty() {
        // If the proposal fails, the next inquiry finds the same leases again.
        let _ = context.replica.propose(None, Command::Leases(LeaseChange::Expired(expired))).await;
    }
}

/// Asks a witness for how long, before the time `asked`, it has not helped to renew any lease. `None` if it
/// does not answer.
async fn ask(context: &Context, node: VertexId, asked: Instant) -> Option<Duration> {
    let (name, address) = context.replica.read(|ledger| {
        let address = ledger.nodes().get(&node)?.address.clone()?;
        Some((ledger.graph().ok()?[node].name(), address))
    })?;
    let call = ShowWitness { node: name };
    let since = context.replica.agent(&address).call(&call, WITNESS_TIMEOUT).await.ok()?;
    since.checked_sub(asked.elapsed())
}
