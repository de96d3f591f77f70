//! Whether a job could ever run. The leader asks this before it proposes one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::graph::{Amounts, Graph};
use crate::job::Spec;
use crate::matcher::{ResourceState, Shape};
use crate::policy::Queues;
use crate::request::{Request, TaskSlots};

/// Remembering more requests, or more seats in all, starts afresh.
const MOST_REQUESTS: usize = 128;
const MOST_SEATS: usize = 1 << 20;

/// An empty machine, and what recent requests would get on it.
pub struct Admission {
    machine: ResourceState,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    fits: HashMap<Arc<Request>, Arc<Fit>>,
    seats: usize,
}

struct Fit {
    seats: Vec<TaskSlots>,
    size: Amounts,
}

impl Admission {
    pub fn new(graph: Arc<Graph>) -> Self {
        Self { machine: ResourceState::new(graph), known: Mutex::default() }
    }

    pub fn graph(&self) -> &Arc<Graph> {
        self.machine.graph()
    }

    /// Completes a job with its queue's defaults and its size, or refuses it.
    pub fn admit(&self, spec: Spec, queues: &Queues) -> Result<Spec, String> {
        self.admit_by(spec, queues, |search| search())
    }

    /// The same, with any search that it takes handed to `run`, since that may take long.
    pub fn admit_by(
        &self,
        mut spec: Spec,
        queues: &Queues,
        run: impl FnOnce(&mut dyn FnMut()),
    ) -> Result<Spec, String> {
        queues.fill_in(&mut spec)?;
        let size = || {
            let request = queues.request(&spec);
            let mut fit = self.known().fits.get(&request).cloned().ok_or_else(String::new);
            if fit.is_err() {
                run(&mut || fit = self.search(&request));
            }
            let fit = fit?;
            spec.lay_out(&fit.seats)?;
            if spec.tasks.iter().any(|task| task.command.is_empty()) {
                Err("a task has no command".to_owned())
            } else {
                Ok(fit.size.clone())
            }
        };
        let size = size().map_err(|why| {
            let confining =
                queues.over(&spec.queue).find_map(|(name, rules)| Some((name, &rules.requires.as_ref()?.0)));
            let place =
                confining.map(|(name, nodes)| format!(" in queue `{name}`, which requires `{nodes}`"));
            format!("this job can never run{}: {why}", place.unwrap_or_default())
        })?;
        Ok(Spec { size, ..spec })
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn search(&self, request: &Arc<Request>) -> Result<Arc<Fit>, String> {
        let placement = self.machine.satisfy(&Arc::new(Shape::runnable(self.graph(), request.clone())?))?;
        let fit = Arc::new(Fit {
            size: Amounts::of(self.graph(), &placement.resources),
            seats: placement.task_slots,
        });
        let mut known = self.known();
        if known.fits.len() >= MOST_REQUESTS || known.seats >= MOST_SEATS {
            *known = Known::default();
        }
        known.seats += fit.seats.len();
        known.fits.insert(request.clone(), fit.clone());
        Ok(fit)
    }
}
