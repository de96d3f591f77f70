//! Adds up what the tasks that were alive together had asked for.

use std::collections::BTreeMap;
use std::path::Path;

use berth_sched::formats::graph::Uniform;
use berth_sched::request::Flags;
use berth_sched::text::units::format_size;

use super::journal::Run;
use super::{Check, History};

type Task<'a> = (&'a Run, &'a Flags);

impl History {
    pub(crate) fn check_capacity(&self, machine: Uniform) -> Check {
        let of_job = |id, flags| self.journal.of(id).map(move |run| (run, flags));
        let mut tasks: Vec<Task> =
            self.jobs().flat_map(|(id, request, _)| of_job(id, &request.order.flags)).collect();
        tasks.sort_by_key(|(run, _)| run.first);
        let mut alive = Vec::<Task>::new();
        let mut violations = Vec::new();
        for task @ (run, _) in tasks {
            alive.retain(|(other, _)| other.last > run.first);
            alive.push(task);
            let problems =
                on_node(task, &alive, machine).into_iter().chain(on_storage(task, &alive, machine));
            violations
                .extend(problems.map(|what| format!("attempt {} on {}: {what}", run.attempt, run.node)));
        }
        Check { promise: "no core, GPU, node or SSD was held twice at one time", violations }
    }
}

fn on_node((run, flags): Task, alive: &[Task], machine: Uniform) -> Option<String> {
    let here = || alive.iter().filter(|(other, _)| other.node == run.node);
    let cores: u32 = here().map(|(_, flags)| flags.cores.max(1)).sum();
    if cores > machine.cores {
        return Some(format!("tasks had {cores} cores, of {}", machine.cores));
    }
    here().filter(|(other, _)| other.attempt != run.attempt).find_map(|(other, others)| {
        let gpu = run.gpus.iter().find(|gpu| other.gpus.contains(gpu)).map(|gpu| format!("GPU {gpu}"));
        let node = (flags.exclusive || others.exclusive).then(|| "an exclusive node".into());
        Some(format!("it shared {} with attempt {}", node.or(gpu)?, other.attempt))
    })
}

fn on_storage((run, flags): Task, alive: &[Task], machine: Uniform) -> Option<String> {
    let Some(share) = run.share.as_deref().filter(|_| !run.lost_its_share) else {
        return (flags.ssd > 0).then(|| "it was without its SSD share".into());
    };
    let near =
        alive.iter().filter(|(other, _)| other.share.as_deref().and_then(Path::parent) == share.parent());
    let is_intruder = |other: &Run| other.share == run.share && other.attempt != run.attempt;
    if let Some((other, _)) = near.clone().find(|(other, _)| is_intruder(other)) {
        return Some(format!("it shared {} with attempt {}", share.display(), other.attempt));
    }
    // SSD is asked for by the node, not by the task.
    let by_node: BTreeMap<_, _> = near.map(|(run, flags)| ((run.attempt, &run.node), flags.ssd)).collect();
    let held: u64 = by_node.values().sum();
    (held > machine.ssd)
        .then(|| format!("jobs had {} of the rack's {} of SSD", format_size(held), format_size(machine.ssd)))
}
