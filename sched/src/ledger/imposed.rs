//! What an admin has decided about a job, and so what its user may still change.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Job, JobAction, Ledger, Update};
use crate::job::{Spec, State};
use crate::text::units::format_duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Imposed {
    pub(super) hold: bool,
    /// The most that its user may ask for.
    urgency: Option<u8>,
    limit: Option<Duration>,
    queue: bool,
}

impl Imposed {
    pub(super) fn record(&mut self, action: &JobAction) {
        match action {
            JobAction::Hold => self.hold = true,
            JobAction::Release => self.hold = false,
            JobAction::Update(update) => {
                self.urgency = update.urgency.or(self.urgency);
                self.limit = update.limit.unwrap_or(self.limit);
                self.queue |= update.queue.is_some();
            }
            JobAction::Cancel | JobAction::Requeue | JobAction::Signal(..) | JobAction::End(_) => {}
        }
    }
}

impl Job {
    pub fn has_admins_urgency(&self) -> bool {
        self.imposed.urgency.is_some()
    }
}

fn is_longer(one: Option<Duration>, other: Option<Duration>) -> bool {
    one.unwrap_or(Duration::MAX) > other.unwrap_or(Duration::MAX)
}

impl Ledger {
    /// Holds a user's update to the admin's decisions and to the queue's highest urgency.
    pub(super) fn bound_update(&self, job: &Job, spec: &mut Spec, update: &Update) -> Result<(), String> {
        let imposed = job.imposed;
        if imposed.queue && spec.queue != job.spec.queue {
            return Err(format!("an admin has put it in queue `{}`, and it stays there", job.spec.queue));
        }
        if let Some(most) = imposed.limit.filter(|&most| is_longer(spec.limit, Some(most))) {
            let most = format_duration(most);
            return Err(format!("an admin has set its time limit, so you cannot raise it above {most}"));
        }
        let highest = imposed.urgency.unwrap_or_else(|| self.queues.highest_urgency(&spec.queue));
        if update.urgency.is_some_and(|urgency| urgency > highest) {
            return Err(match imposed.urgency {
                Some(_) => format!("an admin has set its urgency, so you cannot raise it above {highest}"),
                None => self.queues.describe_highest_urgency(&spec.queue),
            });
        }
        if spec.queue != job.spec.queue {
            spec.urgency = spec.urgency.min(highest);
        }
        Ok(())
    }

    /// Waiting jobs were planned around the limits of the running ones.
    pub(super) fn check_extension(&self, jobs: &[(&Job, &Spec)]) -> Result<(), String> {
        let is_extended =
            |(job, spec): &&(&Job, &Spec)| job.active.is_some() && is_longer(spec.limit, job.spec.limit);
        let Some((job, _)) = jobs.iter().find(is_extended) else { return Ok(()) };
        let is_other =
            |other: &Job| other.ticket_array().is_none() || other.ticket_array() != job.ticket_array();
        match self.active.values().find(|other| other.state == State::Pending && is_other(other)) {
            Some(other) => Err(format!(
                "job {}: a longer time limit could delay job {}, which waits; ask an admin",
                self.name_of(job.id),
                self.name_of(other.id)
            )),
            None => Ok(()),
        }
    }
}
