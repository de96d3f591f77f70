//! `berth foreign`: records foreign use, which is use of a node's resources by work that berth did not place.

use anyhow::Result;
use berth_net::Client;
use berth_net::api::control::Action;
use berth_net::api::resources::{ListForeign, ListNodes};
use berth_net::api::view::Foreign;
use berth_sched::text::units::parse_size;
use clap::{Args, Subcommand};

use crate::cli::common::client::control;
use crate::cli::common::print::{amounts, say, word};
use crate::cli::common::{Format, print};

#[derive(Subcommand)]
pub(crate) enum ForeignCommand {
    /// Record foreign use of a node; a record with the same key is replaced
    #[command(visible_alias = "resize")]
    Add(ForeignUse),
    /// Remove a record of foreign use; an unknown key is no error
    Remove { key: String },
    /// Show each record, and by how much its node is overcommitted
    List(Format),
}

#[derive(Args)]
pub(crate) struct ForeignUse {
    /// A name of your choice for this record
    key: String,
    /// The node whose resources are in use
    #[arg(long)]
    node: String,
    /// Cores in use; a fraction counts as a whole core
    #[arg(long, value_name = "N")]
    cores: Option<f64>,
    /// GPUs in use
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// Memory in use, such as 512M or 10G
    #[arg(long, visible_alias = "memory", value_name = "SIZE", value_parser = parse_size)]
    mem: Option<u64>,
    /// Any other resources of the node that are in use, as in fpga=1
    #[arg(long, value_name = "AMOUNTS")]
    resources: Option<String>,
    /// `static` if the use belongs to the node itself, as a static pod does
    #[arg(long, visible_alias = "type", default_value = "default", value_parser = ["default", "static"])]
    kind: String,
    /// The same as --kind static
    #[arg(long = "static", conflicts_with = "kind")]
    is_static: bool,
}

impl ForeignCommand {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Add(foreign) => foreign.add(client).await,
            Self::Remove { key } => control(client, Action::RemoveForeign(key)).await,
            Self::List(format) => list(client, format).await,
        }
    }
}

impl ForeignUse {
    async fn add(self, client: &Client) -> Result<()> {
        let parts = [
            self.cores.filter(|&cores| cores != 0.0).map(|cores| format!("core={cores}")),
            self.gpus.filter(|&gpus| gpus > 0).map(|gpus| format!("gpu={gpus}")),
            self.mem.filter(|&bytes| bytes > 0).map(|bytes| format!("memory={bytes}B")),
            self.resources,
        ];
        let is_static = self.is_static || self.kind == "static";
        let used = Vec::from_iter(parts.into_iter().flatten());
        let add =
            Action::AddForeign { key: self.key, node: self.node.clone(), is_static, amounts: used.join(",") };
        control(client, add).await?;
        let nodes = client.call(&ListNodes).await?;
        if let Some(node) = nodes.iter().find(|node| node.name == self.node && !node.overcommit.is_empty()) {
            say(format_args!("recorded; {} is overcommitted by {}", node.name, amounts(&node.overcommit)));
        }
        Ok(())
    }
}

async fn list(client: &Client, format: Format) -> Result<()> {
    let mut all: Vec<Foreign> = Vec::new();
    while let page = client.call(&ListForeign { after: all.last().map(|last| last.key.clone()) }).await?
        && !page.is_empty()
    {
        all.extend(page);
    }
    if format.json {
        return Ok(print::json(&all)?);
    }
    // Shorter names come first, so that node9 precedes node10.
    all.sort_by(|a, b| (a.node.len(), &a.node).cmp(&(b.node.len(), &b.node)));
    let rows = all.into_iter().map(|foreign| {
        [
            foreign.node,
            foreign.key,
            word(foreign.kind),
            amounts(&foreign.resources),
            amounts(&foreign.overcommit),
        ]
    });
    Ok(print::table(["NODE", "KEY", "KIND", "RESOURCES", "NODE OVERCOMMIT"], rows)?)
}
