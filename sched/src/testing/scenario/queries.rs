//! The scenario commands that print the cluster's state.

use super::args::Args;
use super::commands::{Cluster, action_of};
use crate::agent::Effect;
use crate::graph::VertexId;
use crate::job::{JobId, State};
use crate::ledger::SsdShareState;
use crate::text::hostlist;
use crate::text::units::{format_duration, format_size};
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
            "volumes" => self.describe_volumes(),
            "orders" => self.describe_orders(self.take_job(args)?),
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
        let held = Vec::from_iter(job.allocated_nodes());
        let nodes = self.nodelist(job.nodes.iter().copied().filter(|node| held.contains(node)));
        if !nodes.is_empty() {
            text += &format!(" on {nodes}");
        }
        if let (State::Running, Some(started @ Timestamp(1..))) = (job.state, job.started) {
            text += &format!(" since {}", format_time(started));
        }
        if job.spares().next().is_some() {
            text += &format!(", spares {}", self.nodelist(job.spares()));
        }
        if job.attempt().number > 1 {
            text += &format!(", attempt {}", job.attempt().number);
        }
        if let Some(restart) = self.world.ledger.describe_restart(job) {
            text += &format!(", {restart}");
        }
        if let Some(reason) =
            job.reason.as_ref().filter(|_| job.spec.restarts_in_place() || job.spec.storage.is_staged())
        {
            text += &format!(", {reason}");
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
        lines.extend(forecast.likely_start.map(|time| format!("likely start: {}", format_time(time))));
        for shortage in &forecast.shortages {
            let name = self.world.graph.type_name(shortage.kind);
            lines.push(format!("short of {name}: needs {}, {} free", shortage.needed, shortage.free));
        }
        lines.push(format!("in use by: {}", self.names_of(&forecast.allocated_jobs)));
        lines.push(format!("goes first: {}", self.names_of(&forecast.ahead)).trim_end().to_owned());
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
                SsdShareState::Volume(()) | SsdShareState::RemovedVolume(()) => continue,
                SsdShareState::StagingOut(()) => "staging out".into(),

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

    fn describe_volumes(&self) -> Vec<String> {
        let ledger = &self.world.ledger;
        let mut lines = Vec::new();
        for (name, volume) in ledger.volumes() {
            let size = format_size(ledger.ssd_share_bytes(&ledger.ssd_shares()[&volume.share]));
            lines.push(format!(
                "{name}: {size} on {}, of user {}",
                self.world.graph[volume.share.rack].name(),
                volume.owner.0
            ));
        }
        if lines.is_empty() {
            lines.push("no volumes".into());
        }
        lines
    }

    /// What each node of a job is told about the job's current attempt.
    fn describe_orders(&self, id: JobId) -> Vec<String> {
        let mut lines = Vec::new();
        for &node in &self.world.job(id).nodes {
            let orders = self.world.ledger.orders(node, &[]).unwrap();
            let Some(order) = orders.attempts.into_iter().find(|order| order.attempt.job == id) else {
                continue;
            };
            let Some(launch) = order.launch else { continue };
            let first_rank = launch.ranks[0].first;
            let mut line = format!(
                "{}: rank {first_rank} of {}, {}",
                self.world.graph[node].name(),
                launch.tasks,
                launch.cause.0
            );
            if let Some(ssd) = launch.ssd {
                let state = if ssd.is_kept { "kept" } else { "new" };
                line += &format!(", {state} share {} of {}", ssd.made_by.unwrap(), format_size(ssd.bytes));
            }
            if !order.controls.elapsed.is_zero() {
                line += &format!(", {} used", format_duration(order.controls.elapsed));
            }
            lines.push(line);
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
