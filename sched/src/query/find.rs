//! `find`: the resources that meet an expression such as `status=up and (sched-now=free or names=n[0-3])`.

use std::collections::{BTreeMap, BTreeSet};

use super::Session;
use crate::graph::{ResourceUnits, Sharing, VertexId};
use crate::text::hostlist;

/// Also bounds the recursion.
const MAX_WORDS: usize = 256;

/// For each vertex, the members that match.
type Members = Vec<u64>;

impl Session {
    /// Writes the matches and their ancestors, all as exclusive.
    pub fn find(&mut self, expression: &str, out: &mut Vec<u8>) -> Result<(), String> {
        self.settle()?;
        let spaced = expression.replace('(', " ( ").replace(')', " ) ");
        let words: Vec<&str> = spaced.split_whitespace().collect();
        if words.len() > MAX_WORDS {
            return Err(format!("an expression may have {MAX_WORDS} words"));
        }
        let mut rest = &words[..];
        let mut members = self.any(&mut rest)?;
        if let Some(word) = rest.first() {
            return Err(format!("unexpected `{word}`"));
        }
        let graph = self.machine.graph();
        let mut resources = Vec::new();
        for id in graph.present().rev() {
            let vertex = &graph[id];
            let found = members[id.index()];
            let share = if vertex.sharing == Sharing::Pool && found != 0 { u64::MAX } else { found }
                & vertex.everything();
            if share != 0 {
                resources.push(ResourceUnits { vertex: id, units: share });
                if let Some(parent) = vertex.parent {
                    members[parent.index()] = 1;
                }
            }
        }
        resources.reverse();
        self.writer.write_found(graph, &resources, out);
        Ok(())
    }

    fn any(&self, words: &mut &[&str]) -> Result<Members, String> {
        let mut members = self.all(words)?;
        while let ["or", rest @ ..] = *words {
            *words = rest;
            for (either, other) in members.iter_mut().zip(self.all(words)?) {
                *either |= other;
            }
        }
        Ok(members)
    }

    fn all(&self, words: &mut &[&str]) -> Result<Members, String> {
        let mut members = self.one(words)?;
        while !matches!(words, [] | [")" | "or", ..]) {
            *words = words.strip_prefix(&["and"]).unwrap_or(words);
            for (both, other) in members.iter_mut().zip(self.one(words)?) {
                *both &= other;
            }
        }
        Ok(members)
    }

    fn one(&self, words: &mut &[&str]) -> Result<Members, String> {
        let word = *words.split_off_first().ok_or("the expression ends too early")?;
        if word == "(" {
            let members = self.any(words)?;
            return words.split_off_first().map(|_| members).ok_or_else(|| "`(` is never closed".into());
        }
        let graph = self.machine.graph();
        let each = |members: &dyn Fn(VertexId) -> u64| {
            graph.vertices().map(|id| if graph[id].everything() == 0 { 0 } else { members(id) }).collect()
        };
        let booked = |reserved: bool| {
            self.inherit(each(&|id| {
                let spans = self.machine.shard_of(id).spans(id).iter();
                spans
                    .filter(|(interval, _)| interval.start.is_some() == reserved)
                    .fold(0, |all, (_, share)| all | share)
            }))
        };
        let down = || self.inherit(each(&|id| self.machine.down(id)));
        let not = |members: Members| {
            graph
                .vertices()
                .zip(members)
                .map(
                    |(id, found)| {
                        if graph[id].sharing == Sharing::Pool { (found == 0).into() } else { !found }
                    },
                )
                .collect()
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
                let held: BTreeMap<_, _> =
                    resources.into_iter().flatten().map(|units| (units.vertex, units.units)).collect();
                each(&|id| held.get(&id).copied().unwrap_or(0))
            }
            ("names", _) => {
                let names: BTreeSet<String> = hostlist::expand(value)?.into_iter().collect();
                each(&|id| {
                    let named = graph[id]
                        .members(graph[id].everything())
                        .filter(|&member| names.contains(&graph[id].member_name(member)));
                    named.fold(0, |all, member| all | 1 << member)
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

    /// What holds for a vertex holds for all that is in it.
    fn inherit(&self, mut members: Members) -> Members {
        let graph = self.machine.graph();
        for id in graph.present() {
            if graph[id].parent.is_some_and(|parent| members[parent.index()] != 0) {
                members[id.index()] = u64::MAX;
            }
        }
        members
    }
}
