//! `berth top`: a view of the servers, resources and jobs that keeps itself up to date in a terminal.

use std::io;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use berth_net::Client;
use berth_net::api::overview::{Counts, JobSummary, Overview, ShowOverview};
use berth_net::api::view::{Number, Pool, Status};
use berth_sched::text::units::parse_duration;
use clap::Args;
use console::Term;

use crate::cli::common::input::{Input, RawMode};
use crate::cli::common::print::{duration, number, or_blank, plain, word};
use crate::cli::common::{Format, print, words};
use crate::daemon::StopSignals;

/// The width of a resource's bar, in characters.
const BAR_WIDTH: usize = 30;
const MIN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub(crate) struct Top {
    /// The time between two updates
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_duration)]
    interval: Duration,
    /// Print the view once and exit, as happens when the output is not a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    format: Format,
}

/// Keeps the terminal on its alternate screen, in raw mode and with the cursor hidden, until it is dropped.
struct Screen(#[expect(dead_code, reason = "it is kept to be dropped")] Option<RawMode>);

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write!(io::stdout(), "\x1b[?25h\x1b[?1049l").and_then(|()| io::stdout().flush());
    }
}

impl Screen {
    fn enter() -> io::Result<Self> {
        write!(io::stdout(), "\x1b[?1049h\x1b[?25l").map(|()| Self(RawMode::enter()))
    }

    /// Draws a frame, cut to the terminal's size. It overwrites the last frame without clearing the screen
    /// first, which would flicker.
    fn show(&self, frame: &str) -> io::Result<()> {
        let (rows, columns) = Term::stdout().size();
        let lines = frame
            .lines()
            .take(rows.into())
            .map(|line| console::truncate_str(line, usize::from(columns).saturating_sub(1), ""));
        write!(io::stdout(), "\x1b[H{}\x1b[J", Vec::from_iter(lines).join("\x1b[K\r\n"))
            .and_then(|()| io::stdout().flush())
    }
}

impl Top {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        if self.format.json {
            return Ok(print::json(&client.call(&ShowOverview).await?)?);
        }
        if self.once || !io::stdout().is_terminal() {
            let overview = client.call(&ShowOverview).await?;
            let status = client.status().await?;
            return Ok(print::line(format_args!("{}\n{}", servers(&status), frame(&overview, usize::MAX)))?);
        }
        let mut signals = StopSignals::listen()?;
        let screen = Screen::enter()?;
        tokio::select! {
            result = self.follow(client, &screen) => result,
            () = quit_key() => Ok(()),
            _ = signals.next() => Ok(()),
        }
    }

    /// Redraws the screen at each interval. While there is no leader, the last frame stays, marked as out of
    /// date.
    async fn follow(&self, client: &Client, screen: &Screen) -> Result<()> {
        let mut last_frame = String::new();
        loop {
            let asked = tokio::time::timeout(Duration::from_secs(2), client.call(&ShowOverview));
            let (status, overview) = tokio::join!(client.status(), asked);
            let note = if matches!(overview, Ok(Ok(_))) { "" } else { " (out of date)" };
            if let Ok(Ok(overview)) = overview {
                last_frame = frame(&overview, usize::from(Term::stdout().size().0));
            }
            screen.show(&format!("{}{note}\n{last_frame}", servers(&status?)))?;
            tokio::time::sleep(self.interval.max(MIN_INTERVAL)).await;
        }
    }
}

/// Returns when the user types q, Ctrl-C or Ctrl-D. If the input ends first, it never returns.
async fn quit_key() {
    let mut input = Input::default();
    while input.fill().await {
        if std::mem::take(&mut input.buffer).iter().any(|key| b"qQ\x03\x04".contains(key)) {
            return;
        }
    }
    std::future::pending().await
}

fn servers(status: &Status) -> String {
    let each = status.servers.iter().map(|server| format!("{} {}", server.id, word(server.role)));
    format!("servers  {}", Vec::from_iter(each).join(", "))
}

/// A bar that shows how much of a resource is allocated (`#`), in foreign use (`f`) and unavailable (`x`).
fn bar(pool: &Pool) -> String {
    let parts = [('#', pool.allocated), ('f', pool.foreign), ('x', pool.unavailable)];
    let cells = parts.into_iter().flat_map(|(mark, part)| {
        std::iter::repeat_n(mark, (BAR_WIDTH as f64 * part.0 / pool.total.0).ceil() as usize)
    });
    format!("[{}]", String::from_iter(cells.chain(std::iter::repeat('.')).take(BAR_WIDTH)))
}

/// The text of one frame, for a terminal with this many rows. Running jobs get half of the rows that are left
/// for jobs, or more if few jobs wait.
fn frame(overview: &Overview, rows: usize) -> String {
    let Counts { running, waiting, nodes, down, drained, quarantined } = overview.counts;
    let pools = overview.totals.iter().map(|(kind, pool)| {
        [
            kind.clone(),
            bar(pool),
            format!("{} of {} {}", number(pool.allocated), number(pool.total), or_blank(pool.unit.as_ref())),
        ]
    });
    let room = rows.saturating_sub(overview.totals.len() + 6);
    let shown = overview.running.iter().take((room / 2).max(room.saturating_sub(overview.waiting.len())));
    let row = |job: &JobSummary| {
        let run_time = match job.start {
            Some(start) if !job.nodes.is_empty() => duration(Number((overview.now.0 - start.0).round())),
            _ => String::new(),
        };
        let name = console::truncate_str(&plain(&job.name), 32, "…").into_owned();
        let place = job.reason.clone().unwrap_or(job.nodes.clone());
        [
            job.id.to_string(),
            name,
            words::user_name(job.user),
            job.queue.clone(),
            job.state.to_string(),
            run_time,
            place,
        ]
    };
    let header = ["ID", "NAME", "USER", "QUEUE", "STATE", "TIME", "NODES OR REASON"];
    format!(
        "nodes    {nodes}, with {down} down and {drained} drained; {quarantined} shares in quarantine\n\
         jobs     {running} running, {waiting} waiting\n\n{}\n\n{}",
        print::tabulate([""; 3], pools),
        print::tabulate(header, shown.chain(&overview.waiting).take(room).map(row))
    )
}
