//! `berth events`.

use anyhow::Result;
use berth_net::Client;
use berth_net::events::{ListEvents, Start};
use berth_net::view::Event;
use berth_sched::ledger::Position;
use clap::Args;

use super::Format;
use super::print::{self, local_time, or_blank, plain, word};

#[derive(Args)]
pub(super) struct Events {
    /// Go on as more happens, through failovers; with --json, each line is one object
    #[arg(short, long)]
    follow: bool,
    /// Start after the event with this id [default: with the oldest that is kept]
    #[arg(long, value_name = "ID")]
    after: Option<Position>,
    #[command(flatten)]
    format: Format,
}

impl Events {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let mut call =
            ListEvents { start: self.after.map_or(Start::Oldest, Start::After), waits: self.follow };
        if self.follow {
            loop {
                let page = client.call_patiently(&call).await?;
                for event in &page.events {
                    match self.format.json {
                        true => print::line(print::plain_json(&serde_json::to_string(event)?))?,
                        false => print::line(plain(row(event).join("  ")))?,
                    }
                }
                call.start = Start::After(page.next);
            }
        }
        let (mut all, mut has_more) = (Vec::new(), true);
        while has_more {
            let page = client.call(&call).await?;
            all.extend(page.events);
            (call.start, has_more) = (Start::After(page.next), page.has_more);
        }
        match self.format.json {
            true => Ok(print::json(&all)?),
            false => Ok(print::table(["TIME", "ID", "SUBJECT", "EVENT"], all.iter().map(row))?),
        }
    }
}

fn row(event: &Event) -> [String; 4] {
    let subject = format!("{} {}{}", word(event.kind), or_blank(event.job), or_blank(event.name.as_ref()));
    [local_time(event.time), event.id.clone(), subject.trim_end().to_owned(), event.event.clone()]
}
