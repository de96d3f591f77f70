//! The `find` command, which lists the resources that meet an expression such as `status=up and
//! (sched-now=free or names=n[0-3])`.
//!
//! A recursive descent parser evaluates the expression as it reads it. `and` binds more tightly than `or`,
//! and may be left out.

use std::collections::{BTreeMap, BTreeSet};

use super::Session;
use crate::graph::{ResourceUnits, Sharing, VertexId};
use crate::text::hostlist;

/// The limit on the words in an expression. It also bounds the parser's recursion.
const MAX_WORDS: usize = 256;

/// For each vertex, by id, a bitmap of its resources that match. A pool matches if its entry is not zero.
type Matches = Vec<u64>;

impl Session {
    /// Writes the resources that meet an expression, and their ancestors, to `out`. All are shown as
    /// exclusive.
    pub fn find(&mut self, expression: &str, out: &mut Vec<u8>) -> Result<(), String> {
        self.apply_pending_properties()?;
        let spaced = expression.replace('(', " ( ").replace(')', " ) ");
        let words: Vec<&str> = spaced.split_whitespace().collect();
        if words.len() > MAX_WORDS {
            return Err(format!("an expression may have {MAX_WORDS} words"));
        }
        let mut rest = &words[..];
        let mut matches = self.evaluate_or(&mut rest)?;
        if let Some(word) = rest.first() {
            return Err(format!("unexpected `{word}`"));
        }
        let graph = self.machine.graph();
        let mut resources = Vec::new();
        for id in graph.present().rev() {
            let vertex = &graph[id];
            let found = matches[id.index()];
            let selected = if vertex.sharing == Sharing::Pool && found != 0 { u64::MAX } else { found };
            let units = selected & vertex.everything();
            if units != 0 {
                resources.push(ResourceUnits { vertex: id, units });
                if let Some(parent) = vertex.parent {
                    matches[parent.index()] = 1;
                }
            }
        }
        resources.reverse();
        self.writer.write_found(graph, &resources, out);
        Ok(())
    }

    /// Evaluates the alternatives that are joined by `or`, consuming their words.
    fn evaluate_or(&self, words: &mut &[&str]) -> Result<Matches, String> {
        let mut matches = self.evaluate_and(words)?;
        while let ["or", rest @ ..] = *words {
            *words = rest;
            for (either, other) in matches.iter_mut().zip(self.evaluate_and(words)?) {
                *either |= other;
            }
        }
        Ok(matches)
    }

    /// Evaluates the conditions that are joined by `and` or by nothing, consuming their words.
    fn evaluate_and(&self, words: &mut &[&str]) -> Result<Matches, String> {
        let mut matches = self.evaluate_condition(words)?;
        while !matches!(words, [] | [")" | "or", ..]) {
            *words = words.strip_prefix(&["and"]).unwrap_or(words);
            for (both, other) in matches.iter_mut().zip(self.evaluate_condition(words)?) {
                *both &= other;
            }
        }
        Ok(matches)
    }

    /// Evaluates one `name=value` condition, or one expression in parentheses.
    fn evaluate_condition(&self, words: &mut &[&str]) -> Result<Matches, String> {
        let word = *words.split_off_first().ok_or("the expression ends too early")?;
        if word == "(" {
            let matches = self.evaluate_or(words)?;
            if words.split_off_first().is_none() {
                return Err("`(` is never closed".into());
            }
            return Ok(matches);
        }
        let graph = self.machine.graph();
        let each = |matches: &dyn Fn(VertexId) -> u64| {
            graph.vertices().map(|id| if graph[id].everything() == 0 { 0 } else { matches(id) }).collect()
        };
        let booked = |reserved: bool| {
            self.inherit(each(&|id| {
                let spans = self.machine.shard_of(id).spans(id).iter();
                spans
                    .filter(|(interval, _)| interval.start.is_some() == reserved)
                    .fold(0, |all, (_, units)| all | units)
            }))
        };
        let down = || self.inherit(each(&|id| self.machine.down(id)));
        let not = |matches: Matches| {
            let negate = |(id, found): (VertexId, u64)| {
                if graph[id].sharing == Sharing::Pool { u64::from(found == 0) } else { !found }
            };
            graph.vertices().zip(matches).map(negate).collect()
        };
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        Ok(match (name, &*value.to_ascii_lowercase()) {
            ("status", "down") => down(),
            ("status", "up") => not(down()),
            ("sched-now", "allocated") => booked(false),
            ("sched-now", "free") => not(booked(false)),
            ("sched-future", "reserved") => booked(true),
            ("sched-future", "free") => not(booked(true)),
            ("jobid-alloc" | "jobid-reserved", id) => {
                let job = self.jobs.get(id.parse().map_err(|_| format!("`{id}` is not a job id"))?);
                let resources = job
                    .filter(|job| job.interval.start.is_none() == (name == "jobid-alloc"))
                    .and_then(|job| job.resources.as_ref());
                let booked: BTreeMap<_, _> = resources
                    .map_or(&[][..], Vec::as_slice)
                    .iter()
                    .map(|units| (units.vertex, units.units))
                    .collect();
                each(&|id| booked.get(&id).copied().unwrap_or(0))
            }
            ("names", _) => {
                let names: BTreeSet<String> = hostlist::expand(value)?.into_iter().collect();
                each(&|id| {
                    let named = graph[id]
                        .offsets(graph[id].everything())
                        .filter(|&offset| names.contains(&graph[id].name_at(offset)));
                    named.fold(0, |all, offset| all | 1 << offset)
                })
            }
            ("property", _) if !value.is_empty() => each(&|id| {
                if graph[id].has_property(value) { u64::MAX } else { 0 }
            }),
            _ => {
                return Err(format!(
                    "cannot find by `{word}`; use status=up|down, sched-now=allocated|free, sched-future=reserved|free, \
                     jobid-alloc=ID, jobid-reserved=ID, names=HOSTLIST or property=NAME"
                ));
            }
        })
    }

    /// Extends a set of matches to everything beneath a matching vertex.
    fn inherit(&self, mut matches: Matches) -> Matches {
        let graph = self.machine.graph();
        for id in graph.present() {
            if graph[id].parent.is_some_and(|parent| matches[parent.index()] != 0) {
                matches[id.index()] = u64::MAX;
            }
        }
        matches
    }
}
