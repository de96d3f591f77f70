//! Checks that no resource was given out twice, by adding up the requests of the tasks that were alive at the
//! same time.

use std::collections::BTreeMap;
use std::path::Path;

use berth_sched::formats::graph::Uniform;
use berth_sched::request::Flags;
use berth_sched::text::units::format_size;

use super::journal::TaskHistory;
use super::{Check, History};

/// A task as the journal shows it, with the resources that its job asked for.
type Task<'a> = (&'a TaskHistory, &'a Flags);

impl History {
    /// Goes through the tasks in the order in which they started, and compares each with the tasks that were
    /// alive at that moment.
    pub(crate) fn check_capacity(&self, machine: Uniform) -> Check {
        let mut tasks = Vec::<Task>::new();
        for (id, request, _) in self.jobs() {
            tasks.extend(self.journal.of(id).map(|task| (task, &request.drill_job.flags)));
        }
        tasks.sort_by_key(|(task, _)| task.first_line);
        let mut alive = Vec::<Task>::new();
        let mut violations = Vec::new();
        for (task, flags) in tasks {
            alive.retain(|(other, _)| other.last_line > task.first_line);
            alive.push((task, flags));
            let problems =
                [node_problem((task, flags), &alive, machine), ssd_problem((task, flags), &alive, machine)];
            for problem in problems.into_iter().flatten() {
                violations.push(format!("attempt {} on {}: {problem}", task.attempt, task.node));
            }
        }
        Check { promise: "no core, GPU, node or SSD was held twice at one time", violations }
    }
}

/// How a task that has just started conflicts with the `alive` tasks on its node, if it does.
fn node_problem((task, flags): Task, alive: &[Task], machine: Uniform) -> Option<String> {
    let on_node = alive.iter().filter(|(other, _)| other.node == task.node);
    let cores: u32 = on_node.clone().map(|(_, flags)| flags.cores.max(1)).sum();
    if cores > machine.cores {
        return Some(format!("tasks had {cores} cores, of {}", machine.cores));
    }
    for (other, other_flags) in on_node.filter(|(other, _)| other.attempt != task.attempt) {
        if flags.exclusive || other_flags.exclusive {
            return Some(format!("it shared an exclusive node with attempt {}", other.attempt));
        }
        if let Some(gpu) = task.gpus.iter().find(|gpu| other.gpus.contains(gpu)) {
            return Some(format!("it shared GPU {gpu} with attempt {}", other.attempt));
        }
    }
    None
}

/// What is wrong with a task's SSD share, given the `alive` tasks, if anything is.
fn ssd_problem((task, flags): Task, alive: &[Task], machine: Uniform) -> Option<String> {
    let ssd_dir = match &task.ssd_dir {
        Some(ssd_dir) if !task.lost_its_ssd => ssd_dir,
        _ if flags.ssd > 0 => return Some("it was without its SSD share".into()),
        _ => return None,
    };
    let in_rack =
        alive.iter().filter(|(other, _)| other.ssd_dir.as_deref().and_then(Path::parent) == ssd_dir.parent());
    for (other, _) in in_rack.clone() {
        if other.ssd_dir == task.ssd_dir && other.attempt != task.attempt {
            return Some(format!("it shared {} with attempt {}", ssd_dir.display(), other.attempt));
        }
    }
    // A job asks for SSD space for each node, so several tasks on one node count once.
    let by_node: BTreeMap<_, _> =
        in_rack.map(|(task, flags)| ((task.attempt, &task.node), flags.ssd)).collect();
    let used: u64 = by_node.values().sum();
    if used > machine.ssd {
        return Some(format!(
            "jobs had {} of the rack's {} of SSD",
            format_size(used),
            format_size(machine.ssd)
        ));
    }
    None
}
