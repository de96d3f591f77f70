//! Turns the `JobOptions` in a request's body into the parts of a call.

use std::collections::BTreeMap;

use berth_net::api::job_options::{JobOptions, ParsedJob};
use berth_net::api::jobs::Submission;
use berth_sched::job::{Environment, Uid};

use super::problem::{Problem, Result};

/// The job that a request's body describes.
pub(super) struct RequestedJob {
    /// The user to run as. `None` means the token's user.
    pub(super) user: Option<Uid>,
    pub(super) job: Submission,
    pub(super) environment: Environment,
    /// A message for each part of the jobspec that will have no effect.
    pub(super) warnings: Vec<String>,
}

impl RequestedJob {
    pub(super) fn parse(options: JobOptions) -> Result<Self> {
        // A large jobspec takes a while to parse, so this thread's other tasks move to another meanwhile.
        let parsed = if options.jobspec.is_some() {
            tokio::task::block_in_place(|| options.into_submission(None))
        } else {
            options.into_submission(None)
        };
        let ParsedJob { job, user, variables, warnings } = parsed.map_err(Problem::invalid)?;
        Ok(Self { user, job, environment: environment(variables)?, warnings })
    }
}

/// An environment with only these variables. It refuses names and values that a process cannot be given.
fn environment(variables: BTreeMap<String, Option<String>>) -> Result<Environment> {
    let mut environment = Environment::default();
    for (name, value) in variables {
        let Some(value) = value else { continue };
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            let why = format!("`environment`: {name:?} needs a name without `=`, and no zero byte anywhere");
            return Err(Problem::invalid(why));
        }
        environment.push(name.as_bytes(), value.as_bytes());
    }
    Ok(environment)
}
