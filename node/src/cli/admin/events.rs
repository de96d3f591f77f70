//! `berth events`: prints the cluster's event log, and can follow it.

use anyhow::Result;
use berth_net::api::events::{EventPage, ListEvents, Start};
use berth_net::api::view::Event;
use berth_net::{Client, RpcError};
use berth_sched::ledger::Position;
use clap::Args;

use crate::cli::common::print::{PagedJson, PagedTable, local_time, or_blank, plain, say, word};
use crate::cli::common::{Format, print, words};

#[derive(Args)]
pub(crate) struct Events {
    /// Keep printing new events, even through failovers; with --json, each line is one object
    #[arg(short, long)]
    follow: bool,
    /// Start after the event with this id [default: with the oldest event that is kept]
    #[arg(long, value_name = "ID")]
    after: Option<Position>,
    #[command(flatten)]
    format: Format,
}

impl Events {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let mut start = self.after.map_or(Start::Oldest, Start::After);
        let mut json = PagedJson::default();
        let mut table = PagedTable::new(["TIME", "ID", "SUBJECT", "EVENT"]);
        loop {
            let page = self.page(client, start).await?;
            match (self.follow, self.format.json) {
                (true, _) => {
                    for event in &page.events {
                        self.print_line(event)?;
                    }
                }
                (false, true) => json.print(&page.events)?,
                (false, false) => table.print(page.events.iter().map(row).collect())?,
            }
            if !self.follow && !page.has_more {
                return Ok(if self.format.json { json.finish() } else { table.finish() }?);
            }
            start = Start::After(page.next);
        }
    }

    /// Fetches one page of events. A busy cluster may drop its oldest events while they are being read. This
    /// then skips to the oldest event that is kept, unless the user chose a position with `--after`.
    async fn page(&self, client: &Client, start: Start) -> Result<EventPage, RpcError> {
        let fetch = async |start| {
            let call = ListEvents { start, waits: self.follow };
            if self.follow { client.call_without_timeout(&call).await } else { client.call(&call).await }
        };
        match fetch(start).await {
            Err(RpcError::Refused(_)) if self.after.is_none() && matches!(start, Start::After(_)) => {
                say(
                    "some events were dropped before they could be read; going on with the oldest that is kept",
                );
                fetch(Start::Oldest).await
            }
            reply => reply,
        }
    }

    fn print_line(&self, event: &Event) -> std::io::Result<()> {
        if self.format.json {
            return print::line(print::plain_json(&serde_json::to_string(event)?));
        }
        print::line(plain(row(event).join("  ")))
    }
}

fn row(event: &Event) -> [String; 4] {
    let subject = format!("{} {}{}", word(event.kind), or_blank(event.job), or_blank(event.name.as_ref()));
    // The user of a job's event is the job's owner, who may not have caused the event, so it gets no "by".
    let by = match (event.user, event.job) {
        (Some(user), None) => format!(" (by {})", words::user_name(user)),
        _ => String::new(),
    };
    [local_time(event.time), event.id.clone(), subject.trim_end().to_owned(), format!("{}{by}", event.event)]
}
