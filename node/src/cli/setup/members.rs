//! `berth cluster token`, `add` and `remove`: letting servers and agents into the cluster, and taking them
//! out.

use std::time::Duration;

use anyhow::{Result, bail};
use berth_net::api::joining::{AddServer, Invite, MemberRef, RemoveMember};
use berth_net::api::resources::ListNodes;
use berth_net::config::ServerAddress;
use berth_net::{Client, Invitation, ServerId, Uids};
use berth_sched::text::hostlist;
use berth_sched::text::units::parse_duration;
use clap::{Args, Subcommand, ValueEnum};
use uuid::Uuid;

use crate::cli::common::print;
use crate::cli::common::words::Hosts;

#[derive(Subcommand)]
pub(crate) enum MemberCommand {
    /// Print a token with which agents, or one server, can join
    #[command(
        after_help = "Examples:\n  berth cluster token server --count 2\n  berth cluster token agent 'node[0-63]'"
    )]
    Token(TokenOptions),
    /// Make a server that has joined a voter, once it has caught up; the server also asks for this itself
    Add {
        id: ServerId,
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
    /// Take a server or agents out of the cluster, and lock them out
    Remove {
        /// A server's id, or a hostlist of nodes
        #[arg(value_name = "ID|HOSTLIST")]
        members: Hosts,
        /// The names are of login nodes, which the inventory does not list
        #[arg(long)]
        login: bool,
    },
}

#[derive(Args)]
pub(crate) struct TokenOptions {
    /// What may join with the token
    kind: Kind,
    /// The names that agents may take
    #[arg(value_name = "HOSTLIST", required_if_eq_any = [("kind", "agent"), ("kind", "login")])]
    names: Option<Hosts>,
    /// The users that those agents may make calls for, as in 1000-59999 [default: all but root]
    #[arg(long, value_name = "IDSET", requires = "names")]
    uids: Option<Uids>,
    /// Print this many tokens, for as many servers; a server joins with the first unused token in its file
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with = "names", value_parser = clap::value_parser!(u8).range(1..=16))]
    count: u8,
    /// How long the token lasts
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
    expires: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Server,
    Agent,
    /// An agent on a login node, which has users but no resources
    Login,
}

impl MemberCommand {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Token(TokenOptions { kind, names, uids, count, expires }) => {
                let invitation = match (kind, names.map(|names| hostlist::compress(&names.0))) {
                    (Kind::Server, None) => Invitation::Server,
                    (Kind::Agent, Some(names)) => Invitation::Agent(names),
                    (Kind::Login, Some(names)) => Invitation::Login(names),
                    _ => bail!("a server's token takes no names"),
                };
                let invite =
                    Invite { invitation, uids: uids.unwrap_or_else(Uids::all_but_root), lifetime: expires };
                for _ in 0..count {
                    print::line(client.call(&invite).await?)?;
                }
            }
            Self::Add { id, address } => client.call(&AddServer(ServerAddress { id, address })).await?,
            Self::Remove { members: Hosts(members), login } => {
                let nodes = if login { Vec::new() } else { client.call(&ListNodes).await? };
                // All names are checked before anything is removed, so that a mistyped one is not reported as
                // a success.
                let find = |name: String| match name.parse() {
                    Ok(id) if !login => Ok(MemberRef::Server(id)),
                    _ if login || nodes.iter().any(|node| node.name == name) => Ok(MemberRef::Agent(name)),
                    _ => bail!("there is no node `{name}`; for a name that the inventory lacks, add --login"),
                };
                let members: Vec<_> = members.into_iter().map(find).collect::<Result<_>>()?;
                for member in members {
                    client.call(&RemoveMember { id: Uuid::new_v4(), member }).await?;
                }
            }
        }
        Ok(())
    }
}
