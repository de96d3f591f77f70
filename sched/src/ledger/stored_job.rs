//! A job's record as it is stored: all its fields in one fixed order. The spec is left out, because a
//! snapshot stores it once for all the jobs that have it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::admin_overrides::AdminOverrides;
use super::dependencies::DependencyRules;
use super::open_dependencies::OpenDependencies;
use super::pending_grants::PendingGrant;
use super::records::{ActiveAttempt, Details, EnvironmentId, RequeuePolicy};
use super::timeline::Timeline;
use super::{Array, CutOff, Job};
use crate::graph::{ResourceUnits, VertexId};
use crate::job::step::StepRecord;
use crate::job::{Cause, Element, JobId, Outcome, ResourceUse, State, Uid};
use crate::time::Timestamp;
use crate::version::Since;

#[derive(Serialize, Deserialize)]
pub(super) struct StoredJob {
    id: JobId,
    user: Uid,
    environment: EnvironmentId,
    state: State,
    outcome: Option<Outcome>,
    exit_code: Option<i32>,
    used: Option<ResourceUse>,
    reason: Option<String>,
    attempt: u32,
    requeue_policy: RequeuePolicy,
    losses: u8,
    dependencies: OpenDependencies,
    begin: Option<Timestamp>,
    array: Option<Box<Array>>,
    element: Option<Element>,
    pending_grant: Option<Box<PendingGrant>>,
    nodes: Vec<VertexId>,
    granted: Vec<ResourceUnits>,
    submitted: Timestamp,
    started: Option<Timestamp>,
    ended: Option<Timestamp>,
    events: Vec<(Timestamp, String)>,
    active: Option<Box<ActiveAttempt>>,
    #[serde(with = "Since::<2>")]
    cause: Option<Cause>,
    #[serde(with = "Since::<2>")]
    admin_overrides: AdminOverrides,
    #[serde(with = "Since::<2>")]
    cut_offs: Vec<CutOff>,
    #[serde(with = "Since::<2>")]
    slots: u32,
    #[serde(with = "Since::<2>")]
    canceled_by: Option<Uid>,
    #[serde(with = "Since::<2>")]
    dependency_rules: DependencyRules,
    #[serde(with = "Since::<2>")]
    steps: Vec<StepRecord>,
    #[serde(with = "Since::<2>")]
    timeline: Option<Box<Timeline>>,
}

impl From<Job> for StoredJob {
    fn from(job: Job) -> Self {
        let Job { id, user, environment, state, attempt, submitted, active, details, spec: _ } = job;
        let Details {
            outcome,
            exit_code,
            used,
            reason,
            requeue_policy,
            losses,
            dependencies,
            begin,
            array,
            element,
            pending_grant,
            nodes,
            granted,
            started,
            ended,
            events,
            cause,
            admin_overrides,
            cut_offs,
            slots,
            canceled_by,
            dependency_rules,
            steps,
            timeline,
        } = details.into_inner();
        Self {
            id,
            user,
            environment,
            state,
            outcome,
            exit_code,
            used,
            reason,
            attempt,
            requeue_policy,
            losses,
            dependencies,
            begin,
            array,
            element,
            pending_grant,
            nodes,
            granted,
            submitted,
            started,
            ended,
            events,
            active,
            cause,
            admin_overrides,
            cut_offs,
            slots,
            canceled_by,
            dependency_rules,
            steps,
            timeline,
        }
    }
}

impl From<StoredJob> for Job {
    fn from(stored: StoredJob) -> Self {
        let StoredJob {
            id,
            user,
            environment,
            state,
            outcome,
            exit_code,
            used,
            reason,
            attempt,
            requeue_policy,
            losses,
            dependencies,
            begin,
            array,
            element,
            pending_grant,
            nodes,
            granted,
            submitted,
            started,
            ended,
            events,
            active,
            cause,
            admin_overrides,
            cut_offs,
            slots,
            canceled_by,
            dependency_rules,
            steps,
            timeline,
        } = stored;
        let details = Details {
            outcome,
            exit_code,
            used,
            reason,
            requeue_policy,
            losses,
            dependencies,
            begin,
            array,
            element,
            pending_grant,
            nodes,
            granted,
            started,
            ended,
            events,
            cause,
            admin_overrides,
            cut_offs,
            slots,
            canceled_by,
            dependency_rules,
            steps,
            timeline,
        };
        Self {
            id,
            user,
            environment,
            state,
            attempt,
            submitted,
            active,
            spec: Arc::default(),
            details: details.into(),
        }
    }
}
