//! The part of a pass that places pods. It comes last, and works on the scene's copy of the machine.

mod preempt;
mod search;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use self::search::Search;
use super::Verdicts;
use super::pass_state::Scene;
use crate::graph::{Amounts, Graph, VertexId};
use crate::job::{JobId, Spec, State, Ticket};
use crate::ledger::{Grant, Holder, Ledger};
use crate::plugin::{Allocation, Site};
use crate::pods::{Budget, Gang, Hosts, Traits};
use crate::queue::Wait;

/// The next pass goes on from there.
const TRIALS_PER_PASS: usize = 16;

/// What a pass knows of Kubernetes.
#[derive(Default)]
pub(super) struct Yard {
    hosts: Arc<Hosts>,
    budgets: Arc<BTreeMap<String, Budget>>,
    /// Every pod that is bound, granted a node, or nominated for one.
    pods: Vec<Allocation>,
    /// The jobs that some job of this pass outranks, and those that are ending.
    rivals: Vec<Rival>,
    /// In order. Whatever comes free on these goes to foreign use.
    overcommitted: Vec<VertexId>,
}

struct Rival {
    holder: Holder,
    priority: i32,
    /// Its positions in [`Yard::pods`].
    pods: Range<usize>,
}

fn allocation(graph: &Graph, job: (JobId, &Arc<Spec>), traits: &Arc<Traits>, node: VertexId) -> Allocation {
    let mut allocation = Allocation::new(job.0, job.1.clone(), vec![Site::of(graph, node)]);
    allocation.traits = Some(traits.clone());
    allocation
}

impl Yard {
    pub(super) fn survey(ledger: &Ledger, graph: &Graph, tickets: &[Ticket]) -> Self {
        if tickets.is_empty() {
            return Self::default();
        }
        let (hosts, budgets, nobody) = (ledger.hosts().clone(), ledger.budgets().clone(), Arc::default());
        let foreign =
            ledger.strangers().map(|(pod, node)| allocation(graph, (JobId(0), &nobody), &pod.traits, node));
        let (pods, overcommitted) = (foreign.collect(), ledger.overcommitted().collect());
        let mut yard = Self { hosts, budgets, pods, rivals: Vec::new(), overcommitted };
        let preemptors =
            tickets.iter().filter_map(|ticket| ticket.spec.gang()).filter(|gang| gang.may_preempt);
        let top = preemptors.map(|gang| gang.priority).max();
        for (job, gang) in ledger.gangs() {
            let first = yard.pods.len();
            for (pod, node) in gang.pods.iter().zip(ledger.seating(job)) {
                let traits = ledger.resident(&pod.uid).map_or(&pod.traits, |changed| &changed.traits);
                yard.pods.extend(node.map(|node| allocation(graph, (job.id, &job.spec), traits, node)));
            }
            if job.state == State::Completing || (job.state == State::Running && Some(gang.priority) < top) {
                let (priority, pods) = (gang.priority, first..yard.pods.len());
                yard.rivals.extend(ledger.holder(job).map(|holder| Rival { holder, priority, pods }));
            }
        }
        yard
    }

    /// Decides about jobs in turn, until one preempts or the grants have `most` holds.
    pub(super) fn decide(
        mut self,
        scene: &mut Scene,
        tickets: &[Ticket],
        verdicts: &mut Verdicts,
        most: usize,
    ) {
        let (mut trials, mut holds, mut last) = (0, 0, None::<(&Ticket, Wait)>);
        for (ticket, gang) in tickets.iter().filter_map(|ticket| Some((ticket, ticket.spec.gang()?))) {
            if holds >= most || trials == TRIALS_PER_PASS || verdicts.preemption.is_some() {
                return;
            }
            scene.catch_up();
            let repeated = last.take().filter(|(other, _)| are_alike(ticket, other)).map(|(_, wait)| wait);
            let verdict = match repeated.or_else(|| scene.limit(ticket, &ticket.spec.size)) {
                Some(wait) => Err(wait),
                None => {
                    let mut search = Search::new(scene, &self, ticket, gang);
                    search.place().map(|found| search.grant(&found)).map_err(|why| {
                        if gang.may_preempt && self.rivals.iter().any(|rival| rival.priority < gang.priority)
                        {
                            (trials, verdicts.preemption) = (trials + 1, preempt::choose(search));
                        }
                        Wait::Pods(why)
                    })
                }
            };
            match verdict.and_then(|grant| self.grant(scene, ticket, gang, grant)) {
                Ok(grant) => {
                    holds += grant.holds.len();
                    verdicts.grants.push(grant);
                }
                Err(wait) => {
                    verdicts.waits.reasons.push((ticket.attempt.job, wait.clone()));
                    last = Some((ticket, wait));
                }
            }
        }
    }

    fn grant(
        &mut self,
        scene: &mut Scene,
        ticket: &Ticket,
        gang: &Gang,
        grant: Grant,
    ) -> Result<Grant, Wait> {
        let size = Amounts::of(scene.graph(), &grant.holds);
        scene.limit(ticket, &size).map_or(Ok(()), Err)?;
        scene.grant(ticket, &grant.holds, &size);
        let (job, seats) = ((ticket.attempt.job, &ticket.spec), gang.pods.iter().zip(&grant.seats));
        self.pods.extend(seats.map(|(pod, seat)| allocation(scene.graph(), job, &pod.traits, seat.node)));
        Ok(grant)
    }
}

/// Whether two lone pods would fare the same, as the replicas of one template do.
fn are_alike(one: &Ticket, other: &Ticket) -> bool {
    let [ours, theirs] = [one, other].map(|Ticket { user, spec, .. }| {
        let Gang { priority, may_preempt, pods, .. } = spec.gang()?;
        let [pod] = &pods[..] else { return None };
        Some((user, &spec.queue, priority, may_preempt, &pod.traits, &pod.demands))
    });
    ours.is_some() && ours == theirs
}
