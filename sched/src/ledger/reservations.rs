//! Advance reservations: nodes set aside for a period, for some users or for nobody.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Ledger, Refusal, StateChange};
use crate::graph::{ResourceUnits, VertexId};
use crate::job::Uid;
use crate::time::{StartTime, Timestamp};

const MAX_RESERVATIONS: usize = 1024;
const MAX_NAME: usize = 255;

/// Its nodes are names in a command, and tidy holds in the ledger.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservation<Node = ResourceUnits> {
    pub name: String,
    pub nodes: Vec<Node>,
    pub from: Timestamp,
    /// [`Timestamp::NEVER`] if it lasts until it is removed.
    pub until: Timestamp,
    /// None for maintenance.
    pub users: BTreeSet<Uid>,
    pub reason: String,
}

impl Reservation {
    /// Whether it keeps a user's job off its nodes for a period.
    pub(crate) fn bars(&self, user: Uid, when: StartTime) -> bool {
        let overlaps = match when {
            StartTime::Now { until } => self.from < until,
            StartTime::Later { from, until } => self.from < until && from < self.until,
            StartTime::Ever => false,
        };
        overlaps && !self.users.contains(&user)
    }
}

impl Ledger {
    pub fn reservations(&self) -> impl Iterator<Item = &Arc<Reservation>> {
        self.reservations.values()
    }

    pub fn reservation(&self, name: &str) -> Result<&Reservation, Refusal> {
        let unknown =
            || format!("there is no reservation `{name}`; `berth reservation list` lists them").into();
        self.reservations.get(name).map(Arc::as_ref).ok_or_else(unknown)
    }

    /// Jobs that are on its nodes already run on.
    pub(super) fn reserve(&mut self, wish: &Reservation<String>) -> Result<(), Refusal> {
        let Reservation { name, nodes, from, until, users, reason } = wish.clone();
        let graph = self.graph()?;
        let mut nodes = self.node_ids(&nodes)?.into_iter().map(|node| graph.all_of(node)).collect();
        graph.normalize(&mut nodes);
        let rules = [
            ((1..=MAX_NAME).contains(&name.len()), format!("a reservation's name has 1 to {MAX_NAME} bytes")),
            (!self.reservations.contains_key(&name), format!("reservation `{name}` exists; remove it first")),
            (
                self.reservations.len() < MAX_RESERVATIONS,
                format!("there may be {MAX_RESERVATIONS} reservations"),
            ),
            (from.max(self.now) < until, "a reservation must end after it starts, and in the future".into()),
        ];
        if let Some((_, rule)) = rules.into_iter().find(|(resources, _)| !resources) {
            return Err(rule.into());
        }
        self.reservations
            .insert(name.clone(), Arc::new(Reservation { name, nodes, from, until, users, reason }));
        self.events.push(StateChange::Rules);
        Ok(())
    }

    pub(super) fn drop_reservations(&mut self, is_over: impl Fn(&Reservation) -> bool) {
        if self.reservations.extract_if(.., |_, own| is_over(own)).count() > 0 {
            self.events.push(StateChange::Rules);
        }
    }

    pub(super) fn check_reservations(
        &self,
        user: Uid,
        nodes: impl Iterator<Item = VertexId>,
        when: StartTime,
    ) -> Result<(), String> {
        let mut barring = self.reservations().filter(|own| own.bars(user, when)).peekable();
        let nodes: BTreeSet<_> = nodes.take(if barring.peek().is_some() { usize::MAX } else { 0 }).collect();
        match barring.find(|own| own.nodes.iter().any(|units| nodes.contains(&units.vertex))) {
            Some(own) => Err(format!("it would run into reservation `{}`", own.name)),
            None => Ok(()),
        }
    }
}
