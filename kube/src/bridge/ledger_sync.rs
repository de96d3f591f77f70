//! The conversation with the ledger. Nothing is reviewed while changes are on their way, so none is made twice.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use berth_net::api::bridge::{BridgeSync, BridgeSyncReply};
use berth_net::codec::Format;
use berth_sched::job::{JobId, State};
use berth_sched::ledger::{BridgeUpdate, Fingerprints, PodChange, PodJob, PodOutcome, PodPlacement};

use super::{ActiveState, Bridge, Job, RETRY, TICK, Topic};
use crate::cluster::GroupKey;
use crate::read::Notice;

/// Per call. Small entries let the first pods be bound while the rest are on their way.
const MOST_CHANGES: usize = 500;
const MOST_BYTES: usize = 2 << 20;
const MOST_QUESTIONS: usize = 500;
const BETWEEN_QUESTIONS: Duration = Duration::from_millis(500);

pub(super) struct Call {
    sent: Instant,
    /// Whether it only waits for news, and so may be dropped.
    is_idle: bool,
    /// What each change is about.
    topics: Vec<Topic>,
}

pub(super) fn size(change: &PodChange) -> usize {
    Format::new("change").size(change).unwrap_or(usize::MAX)
}

impl Bridge {
    /// The next call, which replaces any that is under way.
    pub(crate) fn confer(&mut self) -> Option<BridgeSync> {
        // One that cannot see Kubernetes falls silent, so that one that can takes over.
        if self.is_blind()
            || self.next_bid > Some(self.now)
            || self.call.as_ref().is_some_and(|own| !own.is_idle)
        {
            return None;
        }
        let (topics, changes) = self.review();
        let explain = self.questions();
        let is_idle = changes.is_empty() && explain.is_empty();
        if is_idle && self.call.is_some() {
            return None;
        }
        (self.call, self.calls) = (Some(Call { sent: self.now, is_idle, topics }), self.calls + 1);
        let dispatch = BridgeUpdate {
            bridge: self.id,
            number: self.calls,
            user: self.user,
            rack_ssd: self.rack_ssd,
            changes,
        };
        Some(BridgeSync { dispatch, since: self.active.briefed.map(|(index, _)| index), explain })
    }

    fn review(&mut self) -> (Vec<Topic>, Vec<PodChange>) {
        let mut all = Vec::new();
        let mut bytes = 0;
        while all.len() < MOST_CHANGES
            && bytes < MOST_BYTES
            && let Some(topic) = self.active.stale.pop_first()
        {
            let changes = match &topic {
                Topic::Host(name) => Vec::from_iter(self.review_host(name)),
                Topic::Budget(name) => Vec::from_iter(self.review_budget(name)),
                Topic::Resident(uid) => Vec::from_iter(self.review_resident(uid)),
                Topic::Job(id) => self.review_job(*id),
                Topic::Unit(_) => {
                    self.active.stale.insert(topic);
                    all.extend(self.review_units(MOST_CHANGES - all.len(), MOST_BYTES - bytes));
                    break;
                }
            };
            bytes += changes.iter().map(size).sum::<usize>();
            all.extend(changes.into_iter().map(|change| (topic.clone(), change)));
        }
        all.into_iter().unzip()
    }

    /// Some of the waiting jobs, in turn.
    fn questions(&mut self) -> Vec<JobId> {
        let (due, from) = *self.active.next_questions.get_or_insert((self.now + BETWEEN_QUESTIONS, JobId(0)));
        if self.now < due {
            return Vec::new();
        }
        let waiting = self.active.jobs.range(from..).filter(|(_, job)| job.record.state <= State::Pending);
        let mut waiting = waiting.map(|(id, _)| *id);
        let asked = waiting.by_ref().take(MOST_QUESTIONS).collect();
        self.active.next_questions = Some((self.now + BETWEEN_QUESTIONS, waiting.next().unwrap_or(JobId(0))));
        asked
    }

    pub(crate) fn receive(&mut self, reply: Option<BridgeSyncReply>) {
        let Some(Call { sent, topics, .. }) = self.call.take() else { return };
        let Some(BridgeSyncReply { refused, job_updates: news, reasons }) = reply else {
            if self.next_bid.replace(self.now + TICK).is_none() {
                tracing::info!("standing by, since another bridge is active");
            }
            self.active = ActiveState::default();
            return;
        };
        self.next_bid = None;
        if self.active.briefed.replace((news.index, sent)).is_none() {
            tracing::info!(
                nodes = self.cluster.hosts.len(),
                pods = self.cluster.pods().len(),
                "this bridge is active"
            );
        }
        for (topic, why) in refused.into_iter().filter_map(|(at, why)| Some((topics.get(at as usize)?, why)))
        {
            self.take_refusal(topic.clone(), why);
        }
        if let Some(fingerprints) = news.all {
            self.start_over(fingerprints, &news.jobs);
        }
        for job in news.jobs {
            self.hear_of(job);
        }
        for (id, message) in reasons {
            let waiting = self.active.jobs.get(&id).filter(|job| job.record.state <= State::Pending);
            for seat in waiting.iter().flat_map(|job| &job.record.pods) {
                let notice = Notice { message: message.clone(), nominated: seat.node.clone() };
                self.cluster.pod(&seat.uid).inspect(|pod| self.active.api_queue.post(pod, notice, self.now));
            }
        }
    }

    fn take_refusal(&mut self, topic: Topic, why: String) {
        let again = self.now + 5 * RETRY;
        let fingerprints = &mut self.active.fingerprints;
        match &topic {
            Topic::Unit(unit) => {
                self.active.snub(unit.clone(), again, Some(why));
                return self.active.mark([topic]);
            }
            Topic::Host(name) => _ = fingerprints.hosts.remove(name),
            Topic::Resident(uid) => _ = fingerprints.foreign_pods.remove(uid),
            Topic::Budget(_) | Topic::Job(_) => {}
        }
        tracing::warn!(?topic, why, "berth refused a change");
        self.active.later.insert((again, topic));
    }

    fn start_over(&mut self, fingerprints: Fingerprints, active: &[PodJob]) {
        let active = BTreeSet::from_iter(active.iter().map(|job| job.id));
        for id in Vec::from_iter(self.active.jobs.keys().copied().filter(|id| !active.contains(id))) {
            self.forget(id);
        }
        let cluster = &self.cluster;
        let duty = &mut self.active;
        duty.mark(cluster.hosts.keys().chain(fingerprints.hosts.keys()).cloned().map(Topic::Host));
        duty.mark(cluster.budgets.keys().chain(fingerprints.budgets.keys()).cloned().map(Topic::Budget));
        duty.mark(
            cluster.pods().keys().chain(fingerprints.foreign_pods.keys()).cloned().map(Topic::Resident),
        );
        duty.mark(cluster.members.keys().cloned().map(Topic::Unit));
        duty.fingerprints = fingerprints;
    }

    fn hear_of(&mut self, record: PodJob) {
        let id = record.id;
        let (old, mut gone) = self.forget(record.id);
        if record.is_canceled {
            // They would otherwise come back as a new job.
            for seat in record.pods.iter() {
                self.condemn_if_unbound(&seat.uid, &record);
            }
        }
        if record.state == State::Finished {
            return;
        }
        let is_open = |seat: &PodPlacement| record.state <= State::Pending || seat.node.is_some();
        for (position, seat) in record.pods.iter().enumerate().filter(|(_, seat)| is_open(seat)) {
            self.active.owners.insert(seat.uid.clone(), (id, position));
            self.active.departed.extend(gone.remove_entry(&seat.uid));
            if record.state > State::Pending {
                self.active.api_queue.retract(&seat.uid);
            }
        }
        self.mark_pods(&record);
        let job = match old {
            Some(old) => Job { record, ..old },
            None => Job { record, contested: None, surveys: BTreeMap::new(), torn: None, next_look: None },
        };
        self.active.jobs.insert(id, job);
        self.active.mark([Topic::Job(id)]);
    }

    /// Returns the job, and those of its pods that have gone.
    fn forget(&mut self, id: JobId) -> (Option<Job>, HashMap<String, PodOutcome>) {
        let active = &mut self.active;
        let mut gone = HashMap::new();
        let Some(job) = active.jobs.remove(&id) else { return (None, gone) };
        for seat in &job.record.pods {
            if active.owners.get(&seat.uid).is_some_and(|(owner, _)| *owner == id) {
                active.owners.remove(&seat.uid);
                gone.extend(active.departed.remove_entry(&seat.uid));
            }
        }
        self.mark_pods(&job.record);
        (Some(job), gone)
    }

    fn mark_pods(&mut self, job: &PodJob) {
        for pod in job.pods.iter().filter_map(|seat| self.cluster.pod(&seat.uid)) {
            self.active.mark(
                GroupKey::of(pod).map(Topic::Unit).into_iter().chain([Topic::Resident(pod.id.uid.clone())]),
            );
        }
    }
}
