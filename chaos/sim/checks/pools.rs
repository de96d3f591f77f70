//! Adds the book up, and holds the machine's capacity, the ledger's bookings and its counts to that.

use std::collections::BTreeMap;

use berth_raft::Applied;
use berth_sched::graph::{Graph, ResourceUnits, Sharing, VertexId};
use berth_sched::job::Attempt;
use berth_sched::ledger::{Ledger, SsdShareState, StateChange};
use berth_sched::matcher::Change;

use super::allocations::ExpectedAllocations;
use super::require;

#[derive(Default)]
pub(super) struct Pools {
    /// The sum of the changes that the ledger has told the shards of. Disjoint bitmaps add up as amounts do.
    booked: BTreeMap<VertexId, i128>,
}

/// Quarantine is nobody's.
type Holders = BTreeMap<VertexId, Vec<(Option<Attempt>, u64)>>;

impl Pools {
    pub(super) fn check(&mut self, applied: &Applied<'_>, book: &ExpectedAllocations) {
        let on_nodes = book
            .held
            .iter()
            .flat_map(|(&attempt, nodes)| nodes.values().map(move |resources| (Some(attempt), resources)));
        let on_racks = book.shares.iter().map(|(id, (state, resources))| {
            (Some(id.attempt).filter(|_| !matches!(state, SsdShareState::Quarantined(_))), resources)
        });
        let mut holders = Holders::new();
        for (holder, resources) in on_nodes.chain(on_racks) {
            for units in resources.iter() {
                holders.entry(units.vertex).or_default().push((holder, units.units));
            }
        }
        overlaps(&book.graph, &holders);
        self.bookings(&book.graph, applied.events, &holders);
        counts(&book.graph, applied.ledger, &holders);
        let problems = applied.ledger.audit();
        require!(NoLeak, problems.is_empty(), "the ledger's own audit finds {problems:?}");
    }

    fn bookings(&mut self, graph: &Graph, events: &[StateChange], holders: &Holders) {
        for event in events {
            // What has a start is only kept for a preemptor.
            let (resources, sign) = match event {
                StateChange::Resources(Change::Booked(resources, term)) if term.start.is_none() => {
                    (resources, 1)
                }
                StateChange::Resources(Change::Released(resources, term)) if term.start.is_none() => {
                    (resources, -1)
                }
                _ => continue,
            };
            for &ResourceUnits { vertex, units: share } in resources {
                *self.booked.entry(vertex).or_default() += sign * i128::from(share);
            }
        }
        for vertex in graph.vertices() {
            let held: i128 =
                holders.get(&vertex).into_iter().flatten().map(|(_, share)| i128::from(*share)).sum();
            let booked = self.booked.get(&vertex).copied().unwrap_or(0);
            require!(
                NoLeak,
                booked <= held,
                "{booked} of {} is booked, and only {held} held",
                graph.path(vertex)
            );
            require!(
                HeldOnce,
                booked >= held,
                "{held} of {} is held, and only {booked} booked",
                graph.path(vertex)
            );
        }
    }
}

fn overlaps(graph: &Graph, holders: &Holders) {
    for (&id, shares) in holders {
        let (sum, union) =
            shares.iter().fold((0, 0), |(sum, union), (_, share)| (sum + share, union | share));
        let fits = if graph[id].sharing == Sharing::Pool { sum <= graph[id].size } else { sum == union };
        let mut owners = graph.ancestors(id).skip(1).filter_map(|above| holders.get(&above)).flatten();
        let trespasses = owners.any(|(owner, _)| shares.iter().any(|(holder, _)| holder != owner));
        require!(HeldOnce, fits && !trespasses, "{} is overfull or another's: {shares:?}", graph.path(id));
    }
}

/// capacity = free + allocated + unavailable, for each kind in each rack.
fn counts(graph: &Graph, ledger: &Ledger, holders: &Holders) {
    let mut expected = BTreeMap::<_, [u64; 3]>::new();
    for (id, vertex) in
        graph.vertices().map(|id| (id, &graph[id])).filter(|(_, own)| own.sharing != Sharing::Branch)
    {
        let total = vertex.amount(vertex.everything());
        let sum = |is_held: bool| {
            let shares =
                holders.get(&id).into_iter().flatten().filter(|(holder, _)| holder.is_some() == is_held);
            shares.map(|(_, share)| vertex.amount(*share)).sum::<u64>()
        };
        let is_whole = graph.ancestors(id).skip(1).any(|above| holders.contains_key(&above));
        let allocated = if is_whole { total } else { sum(true) };
        let mut nodes = graph.ancestors(id).filter_map(|above| ledger.nodes().get(&above));
        let is_out = nodes.any(|node| !node.is_up() || node.is_suspect || node.drained.is_some());
        let unavailable = if is_out { total.saturating_sub(allocated) } else { sum(false) };
        let sums = expected.entry((graph.rack_of(id), vertex.kind)).or_default();
        *sums = [sums[0] + total, sums[1] + allocated, sums[2] + unavailable];
    }
    let usage = ledger.usage().expect("there is a machine");
    let has_claims = ledger.active_jobs(None).any(|job| job.claimed(graph).is_some());
    for (pool, [total, allocated, unavailable]) in expected {
        let found = usage[&pool];
        let idle = if has_claims {
            unavailable..=total.saturating_sub(allocated)
        } else {
            unavailable..=unavailable
        };
        require!(
            NoLeak,
            (found.total, found.allocated, found.foreign) == (total, allocated, 0)
                && idle.contains(&found.unavailable),
            "a rack's {} counts as {found:?}, with {allocated} of {total} held and {unavailable} out of use",
            graph.kind_name(pool.1)
        );
    }
}
