//! The jobs that a benchmark submits.

use std::time::Duration;

use anyhow::{Result, ensure};
use berth_net::api::jobs::{DryRun, Resources, Submission, Submit};
use berth_net::{Client, RpcError};
use berth_sched::job::Output;
use berth_sched::request::Flags;
use berth_sched::text::units::GIB;
use uuid::Uuid;

use crate::cli::common::client::user;
use crate::cli::jobs::environment::environment;

/// A submission as `berth submit` would make it, with this process's whole environment.
pub(super) fn job(flags: Flags, command: &[&str], queue: Option<&str>) -> Submit {
    let job = Submission {
        name: "bench".into(),
        tasks: vec![flags.task(command.iter().map(|&word| word.into()).collect())],
        resources: Resources::Flags(flags),
        cwd: "/".into(),
        output: Output::File("/dev/null".into()),
        queue: queue.map(str::to_owned),
        ..Submission::default()
    };
    Submit {
        id: Uuid::new_v4(),
        user: user(),
        job,
        environment: environment(None, &Default::default()),
        inherited: Default::default(),
    }
}

pub(super) fn whole_nodes(count: u32) -> Flags {
    Flags { nodes: Some(count), exclusive: true, ..Flags::default() }
}

/// A mix of a hundred jobs of various sizes, to be submitted in rotation. Sizes that this cluster could never
/// run are left out.
pub(super) async fn mix(client: &Client, queue: Option<&str>) -> Result<Vec<Submit>> {
    let on = |nodes| Flags { nodes: Some(nodes), ..Flags::default() };
    let shapes = [
        (55, Flags::default()),
        (20, Flags { cores: 4, memory: 2 * GIB, ..on(1) }),
        (10, Flags { cores: 2, gpus: 1, ..on(1) }),
        (10, Flags { ssd: GIB, ..on(1) }),
        (4, Flags { ssd: 2 * GIB, ..on(2) }),
        (1, Flags { ssd: 4 * GIB, ..whole_nodes(4) }),
    ];
    let mut all = Vec::new();
    let mut refusal = String::new();
    for (weight, flags) in shapes {
        let mut call = job(flags, &["/bin/true"], queue);
        call.job.limit = Some(Duration::from_secs(600));
        match client.call(&DryRun { user: call.user, job: call.job.clone() }).await {
            // The sort key spreads the jobs of each size evenly over the hundred.
            Ok(_) => all.extend((0..weight).map(|turn| ((2 * turn + 1) * 1000 / weight, call.clone()))),
            Err(RpcError::Refused(why)) => refusal = why,
            Err(error) => return Err(error.into()),
        }
    }
    ensure!(!all.is_empty(), refusal);
    all.sort_by_key(|(place, _)| *place);
    Ok(all.into_iter().map(|(_, call)| call).collect())
}
