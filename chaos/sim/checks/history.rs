//! The one committed log: on a quorum's disks, the same on every replica, and what clients were told.

use std::collections::{BTreeMap, BTreeSet};

use berth_net::codec::Format;
use berth_net::{RpcError, ServerId};
use berth_raft::{Applied, ModelDisk};
use berth_sched::job::{JobId, Uid};
use berth_sched::ledger::{
    Command, Entry, Ledger, Record, Refusal, Reply, RequestKey, Response, StateChange,
};
use berth_sched::version::Version;
use uuid::Uuid;

use super::require;
use crate::model::Servers;
use crate::trace;

const RECORDS: Format = Format::new("snapshot");

#[derive(Default)]
pub(crate) struct History {
    /// The commands of each log entry.
    commits: Vec<Vec<Commit>>,
    /// The entry that carried out each request.
    requests: BTreeMap<(Uid, Uuid), Request>,
    pub(super) submitted: BTreeSet<JobId>,
    pub(super) voters: Vec<BTreeSet<ServerId>>,
    pub(crate) version: Version,
    /// Until it is, every disk must stay readable for the first release.
    pub(crate) is_upgrade_asked: bool,
}

struct Commit {
    term: u64,
    entry: Option<Entry>,
    response: Response,
    events: Vec<StateChange>,
}

struct Request {
    key: RequestKey,
    index: u64,
    reply: Reply,
}

impl Request {
    fn answer_to(&self, retry: RequestKey) -> Response {
        if retry == self.key { Ok(self.reply.clone()) } else { Err(Refusal::RequestReused(retry.id)) }
    }
}

impl History {
    pub(crate) fn committed(&self) -> u64 {
        self.commits.len().saturating_sub(1) as u64
    }

    /// Every committed command, with its log index.
    pub(crate) fn entries(&self) -> Vec<(u64, &Entry)> {
        let mut entries = Vec::new();
        for (index, parts) in (0..).zip(&self.commits) {
            entries.extend(parts.iter().flat_map(|commit| &commit.entry).map(|entry| (index, entry)));
        }
        entries
    }

    pub(super) fn is_news(&self, applied: &Applied<'_>) -> bool {
        self.commits.get(applied.index as usize).is_none_or(|parts| applied.part >= parts.len())
    }

    /// Tells whether the entry changes the voters.
    pub(super) fn commit(&mut self, applied: &Applied<'_>, servers: &Servers) -> bool {
        let &Applied { index, part, term, entry, voters, response, events, .. } = applied;
        match entry.map(|entry| &entry.command) {
            None => trace::commit(index, format_args!("term {term}, voters {voters:?}")),
            Some(Command::Install(_)) => trace::commit(index, format_args!("the inventory")),
            Some(Command::Submit { .. }) => trace::commit(index, format_args!("{response:?}")),
            Some(command) => trace::commit(index, format_args!("{command:?}: {response:?}")),
        }
        trace::count("commits");
        self.commits.extend((part == 0).then(Vec::new));
        trace::add("commands that shared an entry", u64::from(part > 0));
        let is_next = index + 1 == self.commits.len() as u64 && part == self.commits[index as usize].len();
        require!(Replicas, is_next, "entry {index} was applied out of turn");
        // A change may be over before the entries from its middle commit, so the old voters prove nothing.
        let group = voters.last().expect("there are voters");
        let resources = |id: &&ServerId| servers.disk(**id).is_some_and(|disk| disk.holds(index, term));
        let has_quorum =
            |group: &BTreeSet<ServerId>| group.iter().filter(resources).count() > group.len() / 2;
        // A change of one voter counts from when it is logged, so its quorum commits the entries before it too.
        let next_groups = || {
            let logged =
                servers.ids().into_iter().filter_map(|id| Some(servers.disk(id)?.voters_after(index)));
            logged.flatten().filter(|next| next.symmetric_difference(group).count() == 1)
        };
        let is_safe = has_quorum(group) || next_groups().any(|next| has_quorum(&next));
        require!(Durable, is_safe, "entry {index} was applied before a quorum of {group:?} had synced it");
        self.check_version(applied, servers);
        if let Some(key) = entry.and_then(|entry| entry.request) {
            self.request(key, applied);
        }
        let entry = entry.cloned();
        let response = response.clone();
        let events = events.to_vec();
        self.commits[index as usize].push(Commit { term, entry, response, events });
        std::mem::replace(&mut self.voters, voters.to_vec()) != voters && index > 0
    }

    /// An entry needs no later version than the cluster has, and the cluster has none that a server cannot apply.
    fn check_version(&mut self, applied: &Applied<'_>, servers: &Servers) {
        let version = applied.ledger.version();
        let (needed, _) = RECORDS.measure(&applied.entry).unwrap();
        require!(Versions, needed <= version, "entry {} needs version {needed}", applied.index);
        trace::count(format!("commits in version {needed}"));
        if std::mem::replace(&mut self.version, version) != version && applied.ledger.graph().is_ok() {
            trace::count("upgrades");
        }
        if !self.is_upgrade_asked && applied.ledger.graph().is_ok() && version == Version::FIRST {
            for id in servers.ids() {
                let stored = servers.disk(id).map(ModelDisk::newest_version);
                require!(
                    Versions,
                    stored == Some(version),
                    "server {id} could not go back to its old release"
                );
            }
        }
    }

    fn request(&mut self, key: RequestKey, &Applied { index, response, events, .. }: &Applied<'_>) {
        match (self.requests.get(&(key.user, key.id)), response) {
            (Some(first), _) => {
                trace::count("retries that reached the log");
                require!(
                    Retries,
                    *response == first.answer_to(key) && events.is_empty(),
                    "entry {index} repeats entry {}, which gave {:?}, and gave {response:?} with {} events",
                    first.index,
                    first.reply,
                    events.len()
                );
            }
            (None, Ok(reply)) => {
                if let Reply::Submitted(job) = reply {
                    require!(Durable, self.submitted.insert(*job), "the id {job} was given to two jobs");
                }
                self.requests.insert((key.user, key.id), Request { key, index, reply: reply.clone() });
            }
            (None, Err(_)) => {}
        }
    }

    pub(super) fn confirm(&self, server: ServerId, applied: &Applied<'_>) {
        let index = applied.index;
        let first = &self.commits[applied.index as usize][applied.part];
        let is_same = (first.term, first.entry.as_ref()) == (applied.term, applied.entry);
        require!(Durable, is_same, "server {server} committed another entry at index {index}");
        let expected = (&first.response, &*first.events);
        let found = (applied.response, applied.events);
        require!(
            Replicas,
            expected == found,
            "on server {server}, entry {index} gave {found:?}, not {expected:?}"
        );
    }

    /// `known` is what was committed before the client asked.
    pub(crate) fn answered(&self, key: RequestKey, known: u64, answer: &Result<(u64, Reply), RpcError>) {
        let first = self.requests.get(&(key.user, key.id));
        match answer {
            Ok((index, reply)) => {
                trace::count("writes acknowledged");
                let mut parts = self.commits.get(*index as usize).into_iter().flatten();
                require!(
                    Durable,
                    parts.any(|commit| commit.entry.as_ref().is_some_and(|entry| entry.request == Some(key))),
                    "{reply:?} was acknowledged, but entry {index} is not it"
                );
                let expected = first.map(|first| first.answer_to(key));
                require!(
                    Retries,
                    expected == Some(Ok(reply.clone())),
                    "a client got {reply:?}, not {expected:?}"
                );
            }
            Err(refusal) => {
                let was_done = first.is_some_and(|first| first.key == key && first.index <= known);
                require!(Retries, !was_done, "the retry of a request that was carried out got: {refusal}");
            }
        }
    }

    /// Holds a ledger to one that has seen the whole log and no snapshot.
    pub(super) fn compare(&self, server: ServerId, ledger: &Ledger, last_part: usize) {
        let mut whole = Ledger::default();
        let index = ledger.index();
        for (at, parts) in (0..=index).zip(&self.commits) {
            whole.advance(at);
            let applied = parts.iter().zip(0..).filter(|&(_, part)| at < index || part <= last_part);
            applied.flat_map(|(commit, _)| &commit.entry).for_each(|entry| _ = whole.apply(at, entry));
        }
        self.hold_to(&whole, ledger, &format!("server {server} differs from a replay of the log"));
    }

    /// Servers restore too seldom to meet the states that pass quickly, such as a share with a lost node.
    pub(super) fn try_snapshot(&self, ledger: &Ledger) {
        let stored = RECORDS.at(ledger.version()).encode(&Vec::from_iter(ledger.records())).unwrap();
        let restored = Ledger::restore(RECORDS.decode::<Vec<Record>>(&stored).unwrap()).unwrap();
        self.hold_to(ledger, &restored, "a snapshot would differ from its ledger");
    }

    fn hold_to(&self, whole: &Ledger, ledger: &Ledger, complaint: &str) {
        let index = ledger.index();
        // The records alone would not show a field that they leave out.
        macro_rules! same {
            ($($what:literal: |$ledger:ident| $facet:expr;)*) => {$(
                let [expected, found] = [whole, ledger].map(|$ledger| $facet);
                require!(
                    Replicas,
                    expected == found,
                    "at entry {index}, {complaint} in its {}: {found:?}, not {expected:?}",
                    $what
                );
            )*};
        }
        same! {
            "version": |it| it.version();
            "time": |it| (it.now(), it.next_due());
            "nodes": |it| it.nodes();
            "shares": |it| it.ssd_shares();
            "jobs": |it| Vec::from_iter(it.active_jobs(None).chain(it.finished_jobs(None)));
            "request ids": |it| Vec::from_iter(self.requests.values().map(|request| it.recall(request.key)));
            "rules": |it| (it.settings(), it.queues(), it.running_totals());
            "leases": |it| (it.grace(), it.witnesses_changed_at(), Vec::from_iter(it.cut_offs()));
            "clients": |it| it.jobs_with_clients();
            "accounts": |it| Vec::from_iter(it.accounts(it.now()));
            "orders": |it| Vec::from_iter(it.nodes().keys().map(|&node| it.orders(node, &[])));
            "bookings": |it| it.resource_state().map(|all| Vec::from_iter(all.graph().shards().map(|id| all.shard(id).contents())));
            "records": |it| Vec::from_iter(it.records());
        }
    }
}
