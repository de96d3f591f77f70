//! Reads the ledger's journal for clients.

use std::time::Duration;

use berth_net::api::events::{EventPage, ListEvents, Start};
use berth_net::api::view::{Event, EventKind};
use berth_net::{RefusalKind, RpcError};
use berth_sched::ledger::{ClusterEvent, Ledger, Position, Subject};

use super::views::seconds;
use super::{PAGE, Server};

const HOLD: Duration = Duration::from_secs(2);

impl Server {
    pub(super) async fn list_events(
        &self,
        ListEvents { start, waits }: ListEvents,
    ) -> Result<EventPage, RpcError> {
        let mut applied = self.replica.applied();
        let first = self.read(|ledger| Ok(page(ledger, start))).await??;
        if !waits || !first.events.is_empty() {
            return Ok(first);
        }
        let is_quiet =
            |ledger: &Ledger| ledger.event_log().after(first.next).is_some_and(|rest| rest.len() == 0);
        let news = async { while self.replica.read(is_quiet) && applied.changed().await.is_ok() {} };
        let _ = tokio::time::timeout(HOLD, news).await;
        // Whatever has been applied is committed, whoever leads by now.
        self.replica.read(|ledger| page(ledger, Start::After(first.next)))
    }
}

fn page(ledger: &Ledger, start: Start) -> Result<EventPage, RpcError> {
    let floor = ledger.event_log().min_index();
    let end = Position::end_of(ledger.index());
    let after = match start {
        Start::Oldest => floor,
        Start::Now => end,
        Start::After(position) => position,
    };
    let rest = ledger.event_log().after(after).filter(|_| after <= end).ok_or_else(|| {
        let why = format!(
            "the events after {after} are not kept, only those between {floor} and {end}; start afresh, and list what you need"
        );
        RpcError::Declined(RefusalKind::Forgotten, why)
    })?;
    let has_more = rest.len() > PAGE;
    let happenings = Vec::from_iter(rest.take(PAGE));
    let next = happenings.last().filter(|_| has_more).map_or(end, |last| last.position);
    Ok(EventPage { events: happenings.into_iter().map(event).collect(), next, has_more })
}

fn event(happening: &ClusterEvent) -> Event {
    let (kind, name, job) = match &happening.subject {
        Subject::Job(id) => (EventKind::Job, None, Some(*id)),
        Subject::Node(name) => (EventKind::Node, Some(name), None),
        Subject::Queue(name) => (EventKind::Queue, Some(name), None),
        Subject::Reservation(name) => (EventKind::Reservation, Some(name), None),
        Subject::Foreign(key) => (EventKind::Foreign, Some(key), None),
        Subject::Cluster => (EventKind::Cluster, None, None),
    };
    Event {
        id: happening.position.to_string(),
        time: seconds(happening.at),
        kind,
        event: happening.text.to_string(),
        name: name.cloned(),
        job,
        user: happening
            .job
            .map(|(user, ..)| user)
            .or(happening.by.filter(|_| job.is_none()))
            .map(|user| user.0),
        state: happening.job.map(|(_, state, _)| state),
        outcome: happening.job.and_then(|(.., outcome)| outcome),
    }
}
