//! `berth reservation`: nodes set aside for a period.

use std::time::Duration;

use anyhow::Result;
use berth_net::Client;
use berth_net::api::control::{Action, Reserve};
use berth_net::api::queues::ListReservations;
use berth_net::api::time_spec::{TimeSpec, parse_time};
use berth_sched::job::Uid;
use berth_sched::text::hostlist::compress;
use berth_sched::text::units::parse_duration;
use clap::Subcommand;

use crate::cli::common::client::control;
use crate::cli::common::print::{joined, local_second};
use crate::cli::common::words::Hosts;
use crate::cli::common::{Format, print, words};
use crate::cli::say;

#[derive(Subcommand)]
pub(crate) enum ReservationCommand {
    /// Show the reservations that have not ended
    List(Format),
    /// Keep nodes for some users, or with no users for maintenance
    #[command(visible_alias = "add")]
    Create {
        name: String,
        #[arg(long, value_name = "HOSTLIST")]
        nodes: Hosts,
        /// Such as +2h, 18:00 or 2030-01-31T18:00
        #[arg(long, value_name = "TIME", default_value = "now", value_parser = parse_time)]
        start: TimeSpec,
        /// How long it lasts [default: until it is removed]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        duration: Option<Duration>,
        /// When it ends
        #[arg(long, value_name = "TIME", conflicts_with = "duration", value_parser = parse_time)]
        end: Option<TimeSpec>,
        /// Whose jobs may use the nodes
        #[arg(long, value_name = "USER,...", value_delimiter = ',', value_parser = words::user)]
        users: Vec<Uid>,
        /// Shown in `berth reservation list`
        #[arg(long, default_value = "")]
        reason: String,
    },
    /// End a reservation now
    #[command(visible_alias = "delete")]
    Remove { name: String },
}

impl ReservationCommand {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { name, nodes: Hosts(nodes), start, duration, end, users, reason } => {
                let wish = Reserve { name: name.clone(), nodes, start, duration, end, users, reason };
                control(client, Action::Reserve(wish)).await?;
                let made = client.call(&ListReservations).await?.into_iter().find(|own| own.name == name);
                if let Some(jobs) = made.map(|own| own.overlapping_jobs).filter(|jobs| !jobs.is_empty()) {
                    say(format_args!("these jobs may run into it, and are left alone: {}", joined(&jobs)));
                }
                Ok(())
            }
            Self::Remove { name } => control(client, Action::Unreserve(name)).await,
            Self::List(Format { json: true }) => Ok(print::json(&client.call(&ListReservations).await?)?),
            Self::List(_) => {
                let rows = client.call(&ListReservations).await?.into_iter().map(|own| {
                    let users = if own.users.is_empty() {
                        "maintenance".into()
                    } else {
                        words::user_names(&own.users)
                    };
                    let start = local_second(own.start);
                    let end = own.end.map_or("open".into(), local_second);
                    [
                        own.name,
                        compress(&own.nodes),
                        start,
                        end,
                        users,
                        joined(&own.overlapping_jobs),
                        own.reason,
                    ]
                });
                Ok(print::table(
                    ["NAME", "NODES", "START", "END", "FOR", "OVERLAPPING JOBS", "REASON"],
                    rows,
                )?)
            }
        }
    }
}
