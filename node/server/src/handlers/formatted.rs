//! Resources as text: a drawing of the whole machine, or a job's grant in one of Fluxion's formats.

use berth_sched::formats::write::{Drawing, Format, Writer};
use berth_sched::job::JobRef;
use berth_sched::ledger::{Ledger, Refusal};
use berth_sched::time::Interval;

/// Draws the whole machine, with the current use of each vertex.
pub(super) fn draw(ledger: &Ledger, drawing: Drawing) -> Result<String, Refusal> {
    Ok(drawing.draw(ledger.graph()?, &ledger.usage_by_vertex()?))
}

/// Writes the resources that a job was last granted, whether or not it still has them.
pub(super) fn write_grant(ledger: &Ledger, job: JobRef, format: Format) -> Result<String, Refusal> {
    let id = ledger.resolve(job)?;
    let job = ledger.find(id)?;
    let graph = ledger.graph()?;
    let Some(started) = job.started.filter(|_| job.array.is_none()) else {
        return Err(Refusal::Invalid(format!("job {id} has not been granted any resources of its own")));
    };
    let interval = Interval { start: Some(started), end: started.after(job.spec.limit) };
    let mut text = Vec::new();
    Writer::for_job(format, job.slots).write(graph, &job.granted, Some(interval), &mut text);
    Ok(String::from_utf8_lossy(&text).into_owned())
}
