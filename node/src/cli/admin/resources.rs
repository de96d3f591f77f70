//! `berth resources`: shows the machine's resources as a table or a drawing, and adds and removes resources.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use berth_net::Client;
use berth_net::api::control::Action;
use berth_net::api::resources::{Draw, ListResources};
use berth_net::api::view::Pool;
use berth_sched::formats::write::Drawing;
use berth_server::graph_file::read_cluster_graph;
use clap::{Args, Subcommand};

use crate::cli::common::client::control;
use crate::cli::common::print::number;
use crate::cli::common::words::{Hosts, named};
use crate::cli::common::{Format, print};

const DRAWINGS: [(&str, Drawing); 2] = [("tree", Drawing::Tree), ("dot", Drawing::Dot)];

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Resources {
    #[command(subcommand)]
    change: Option<Change>,
    /// Draw the graph as a tree
    #[arg(long, conflicts_with_all = ["json", "drawing"])]
    tree: bool,
    /// Draw the graph; `dot` is for Graphviz
    #[arg(long = "format", value_name = "FORMAT", conflicts_with = "json", value_parser = named(&DRAWINGS))]
    drawing: Option<Drawing>,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Change {
    /// Add the resources of a graph file that the machine lacks; two resources are the same if they have the
    /// same path
    Add { file: PathBuf },
    /// Remove idle resources, and everything beneath them in the graph
    Remove {
        /// Paths or node names, such as /cluster0/rack1 or node[4-7]
        #[arg(value_name = "PATH|HOSTLIST", required = true)]
        names: Vec<Hosts>,
    },
}

impl Resources {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let drawing = if self.tree { Some(Drawing::Tree) } else { self.drawing };
        match (self.change, drawing) {
            (Some(Change::Add { file }), _) => {
                let inventory = read_cluster_graph(&file)?.inventory().clone();
                control(client, Action::Attach(inventory)).await
            }
            (Some(Change::Remove { names }), _) => control(client, Action::Remove(Hosts::all(names))).await,
            (None, Some(drawing)) => {
                let text = client.call(&Draw(drawing)).await?;
                Ok(std::io::stdout().write_all(text.as_bytes())?)
            }
            (None, None) => list(client, self.format).await,
        }
    }
}

async fn list(client: &Client, format: Format) -> Result<()> {
    let resources = client.call(&ListResources).await?;
    if format.json {
        return Ok(print::json(&resources)?);
    }
    let row = |place: &str, kind: &str, pool: &Pool| {
        let kind = pool.unit.as_ref().map_or_else(|| kind.to_owned(), |unit| format!("{kind} ({unit})"));
        let [total, free, allocated, foreign, unavailable, excess] =
            [pool.total, pool.free, pool.allocated, pool.foreign, pool.unavailable, pool.overcommit]
                .map(number);
        let note = if pool.overcommit.0 > 0.0 { format!("overcommitted by {excess}") } else { String::new() };
        [place.to_owned(), kind, total, free, allocated, foreign, unavailable, note]
    };
    let places = [("all", &resources.totals)]
        .into_iter()
        .chain(resources.racks.iter().map(|rack| (&*rack.name, &rack.totals)));
    let rows = places.flat_map(|(place, pools)| pools.iter().map(move |(kind, pool)| row(place, kind, pool)));
    Ok(print::table(["RACK", "TYPE", "TOTAL", "FREE", "ALLOCATED", "FOREIGN", "UNAVAILABLE", ""], rows)?)
}
