//! The queue manager, the allocator and the shards of one ledger, joined by plain calls.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::allocator::{Allocator, Decisions, Pass};
use crate::graph::{Graph, ShardId};
use crate::ledger::{Ledger, Refusal, StateChange};
use crate::matcher::{Change, ResourceState, Shapes};
use crate::plugin::Plugins;
use crate::queue::Queue;
use crate::rack::Rack;
use crate::time::Timestamp;

/// What a cluster's actors wrap, for a simulation or a benchmark.
pub struct Local {
    pub(crate) queue: Queue,
    pub(crate) allocator: Allocator,
    pub(crate) shards: Shards,
}

impl Local {
    pub fn new(ledger: &Ledger, plugins: Plugins) -> Result<Self, Refusal> {
        Ok(Self {
            queue: Queue::new(ledger),
            allocator: Allocator::new(plugins),
            shards: Shards::new(ledger.resource_state()?),
        })
    }

    /// Takes in the events of one entry.
    pub fn follow(&mut self, ledger: &Ledger, events: &[StateChange]) {
        for event in events {
            self.queue.apply(event);
        }
        // The entry's changes may name resources that the old shards do not have.
        if let Some(machine) =
            ledger.resource_state().ok().filter(|_| events.contains(&StateChange::Installed))
        {
            self.shards = Shards::new(machine);
            return;
        }
        for event in events {
            if let StateChange::Resources(change) = event {
                self.shards.apply(change);
            }
        }
    }

    /// The caller commits the verdicts' commands.
    pub fn pass(&mut self, ledger: &Ledger, now: Timestamp) -> Result<Decisions, String> {
        let pass_jobs = self.queue.jobs_for_pass(ledger, now);
        if pass_jobs.is_empty() {
            return Ok(Decisions::default());
        }
        let mut pass =
            self.allocator.begin_pass(ledger, &pass_jobs, now).map_err(|refusal| refusal.to_string())?;
        let decisions = self.shards.carry_out(&mut pass)?;
        self.allocator.learn(pass);
        Ok(decisions)
    }
}

/// Copies of the shards, which a plan reaches only through scripts.
pub(crate) struct Shards {
    graph: Arc<Graph>,
    racks: BTreeMap<ShardId, Rack>,
    shapes: Shapes,
    pub(crate) exchanges: usize,
}

impl Shards {
    pub(crate) fn new(machine: &ResourceState) -> Self {
        let graph = machine.graph().clone();
        let racks = graph.shards().map(|shard| (shard, Rack::new(machine.shard(shard).clone()))).collect();
        Self { racks, shapes: Shapes::new(graph.clone()), graph, exchanges: 0 }
    }

    pub(crate) fn apply(&mut self, change: &Change) {
        for shard in change.shards(&self.graph) {
            self.racks.entry(shard).and_modify(|rack| rack.apply(change));
        }
    }

    #[cfg(test)]
    pub(crate) fn contents(&mut self) -> Vec<crate::matcher::Contents> {
        self.racks.values_mut().map(Rack::contents).collect()
    }

    pub(crate) fn carry_out(&mut self, pass: &mut Pass) -> Result<Decisions, String> {
        while let requests = pass.advance()
            && !requests.is_empty()
        {
            self.exchanges += 1;
            for (shard, script) in requests {
                let shapes = script.requests().iter().map(|request| self.shapes.get(request));
                let shapes: Vec<_> = shapes.collect::<Result<_, _>>()?;
                let rack = self.racks.get_mut(&shard).ok_or("a script is for a shard that is not here")?;
                pass.absorb(shard, rack.run(script, &shapes)?)?;
            }
        }
        Ok(pass.take_decisions())
    }
}
