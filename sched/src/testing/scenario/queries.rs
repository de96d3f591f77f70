//! The scenario commands that print the cluster's state.

use super::args::Args;
use super::commands::{Cluster, action_of};
use crate::agent::Effect;
use crate::graph::VertexId;
use crate::job::{JobId, State};
use crate::ledger::SsdShareState;
use crate::text::hostlist;
use crate::text::units::format_duration;
use crate::time::Timestamp;

impl Cluster {
    pub(super) fn query(&mut self, query: &str, args: &mut Args<'_>) -> Result<(), String> {
        self.output = match query {
            "jobs" => self.for_each_job(args, Self::describe_state)?,
            "starts" => self.for_each_job(args, Self::describe_start)?,
            "limits" => self.for_each_job(args, Self::describe_limits)?,
            "why" => self.describe_forecast(self.take_job(args)?),
            "usage" => args.words().into_iter().map(|name| self.describe_usage(name)).collect(),
            "node" => vec![self.describe_node(args.word("a node")?)?],
            "ssd-shares" => self.describe_ssd_shares(),
            "hung" => self.describe_hung_actions(),
            _ => return Err(format!("unknown command `{query}`")),
        };
        Ok(())
    }

    /// Returns a line for each job that `args` names, or for every job if it names none.
    fn for_each_job(
        &mut self,
        args: &mut Args<'_>,
        describe: fn(&mut Self, JobId) -> String,
    ) -> Result<Vec<String>, String> {
        let mut ids = args.words().into_iter().map(|name| self.id_of(name)).collect::<Result<Vec<_>, _>>()?;
        if ids.is_empty() {
            ids = self.jobs.iter().map(|(_, id)| *id).collect();
        }
        Ok(ids.into_iter().map(|id| format!("{}: {}", self.name_of(id), describe(self, id))).collect())
    }

    fn describe_state(&mut self, id: JobId) -> String {
        let job = self.world.job(id);
        let mut text = job.state.to_string();
        if let Some(outcome) = job.outcome {
            text += &format!(" ({outcome})");
        }
        let nodes = self.nodelist(job.allocated_nodes());
        if !nodes.is_empty() {
            text += &format!(" on {nodes}");
        }
        if let (State::Running, Some(started @ Timestamp(1..))) = (job.state, job.started) {
            text += &format!(" since {}", format_time(started));
        }
        if job.attempt().number > 1 {
            text += &format!(", attempt {}", job.attempt().number);
        }
        if let Some(reason) = self.world.pending_reason(job) {
            text += &format!(", {reason}");
        }
        text
    }

    fn describe_start(&mut self, id: JobId) -> String {
        let job = self.world.job(id).clone();
        let estimate = match self.world.forecast(&job).start {
            Some(start) => format!("estimated to start at {}", format_time(start)),
            None => "no estimate".into(),
        };
        let reason = self.world.local.queue.reason(&self.world.ledger, id);
        match reason.and_then(|reason| reason.start()) {
            Some(start) => format!("{estimate}, backfill reservation at {}", format_time(start)),
            None => estimate,
        }
    }

    fn describe_limits(&mut self, id: JobId) -> String {
        let job = self.world.job(id);
        let mut text = match job.spec.limit {
            Some(limit) => format!("time limit {}", format_duration(limit)),
            None => "no time limit".into(),
        };
        let counted = self.world.ledger.jobs_under_same_limit(job);
        if job.state == State::Pending && !counted.is_empty() {
            text += &format!(", at a limit that counts {}", self.names_of(&counted));
        }
        text
    }

    /// Also checks that making the forecast leaves the ledger as it was.
    fn describe_forecast(&mut self, id: JobId) -> Vec<String> {
        let before = Vec::from_iter(self.world.ledger.records());
        let job = self.world.job(id).clone();
        let forecast = self.world.forecast(&job);
        assert!(self.world.ledger.records().eq(before), "a forecast has changed the ledger");

        let mut lines = vec![format!("start: {}", forecast.start.map_or("unknown".into(), format_time))];
        for shortage in &forecast.shortages {
            let name = self.world.graph.type_name(shortage.kind);
            lines.push(format!("short of {name}: needs {}, {} free", shortage.needed, shortage.free));
        }
        lines.push(format!("in use by: {}", self.names_of(&forecast.allocated_jobs)));
        lines.push(format!("goes first: {}", self.names_of(&forecast.ahead)));
        lines
    }

    fn describe_usage(&self, resource_type: &str) -> String {
        let usage = self.world.usage(resource_type);
        let mut text = format!("{resource_type}: {} of {} free", usage.free(), usage.total);
        for (amount, label) in [
            (usage.allocated, "allocated"),
            (usage.unavailable, "unavailable"),
            (usage.foreign, "foreign"),
            (usage.overcommit, "overcommitted"),
        ] {
            if amount > 0 {
                text += &format!(", {amount} {label}");
            }
        }
        text
    }

    fn describe_node(&self, name: &str) -> Result<String, String> {
        let node = &self.world.ledger.nodes()[&self.node_id(name)?];
        let state = if node.is_up() { "up" } else { "down" };
        Ok(match &node.drained {
            Some(reason) => format!("{name}: {state}, drained ({reason})"),
            None => format!("{name}: {state}"),
        })
    }

    fn describe_ssd_shares(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (id, ssd_share) in self.world.ledger.ssd_shares() {
            let state = match &ssd_share.state {
                SsdShareState::InUse => "in use".into(),
                SsdShareState::TearingDown => "tearing down".into(),
                SsdShareState::Quarantined(reason) => format!("quarantined, {reason}"),
                SsdShareState::Freed => "freed by an admin, directory not yet removed".into(),
            };
            let rack = self.world.graph[id.rack].name();
            lines.push(format!("SSD share of {} on {rack}: {state}", self.name_of(id.attempt.job)));
        }
        if lines.is_empty() {
            lines.push("no SSD shares".into());
        }
        lines
    }

    fn describe_hung_actions(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (node, effect) in &self.world.busy {
            let Some((action, job)) = action_of(effect) else { continue };
            let mut line = format!("{node}: {action} of {}", self.name_of(job));
            if let Effect::Stop(_, stop) = effect
                && let Some(grace) = stop.grace
            {
                line += &format!(", SIGKILL after {}s", grace.as_secs());
            }
            lines.push(line);
        }
        lines
    }

    /// Turns a message such as `preempting job 1, 2` into `preempting job a, b`.
    pub(super) fn replace_ids_with_names(&self, message: &str) -> String {
        let mut words = Vec::new();
        let mut may_be_id = false;
        for word in message.split(' ') {
            let number = word.trim_end_matches([',', ':']);
            match number.parse() {
                Ok(id) if may_be_id => {
                    words.push(word.replace(number, &self.name_of(JobId(id))));
                    may_be_id = word.ends_with(',');
                }
                _ => {
                    words.push(word.to_owned());
                    may_be_id = word.trim_start_matches('(') == "job";
                }
            }
        }
        words.join(" ")
    }

    pub(super) fn node_id(&self, name: &str) -> Result<VertexId, String> {
        self.world.graph.node(name).ok_or_else(|| format!("unknown node `{name}`"))
    }

    fn name_of(&self, id: JobId) -> String {
        let job = self.jobs.iter().find(|(_, known)| *known == id);
        job.map_or_else(|| id.to_string(), |(name, _)| name.clone())
    }

    fn names_of(&self, ids: &[JobId]) -> String {
        Vec::from_iter(ids.iter().map(|&id| self.name_of(id))).join(", ")
    }

    fn nodelist(&self, nodes: impl Iterator<Item = VertexId>) -> String {
        hostlist::compress(&Vec::from_iter(nodes.map(|node| self.world.graph[node].name())))
    }
}

/// Formats a time as minutes since the scenario began, such as `+90m`.
fn format_time(time: Timestamp) -> String {
    format!("+{}m", time.0 as f64 / 60_000.0)
}
