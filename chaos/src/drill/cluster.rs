//! Sets up the local cluster that a drill runs on, and keeps the drill's state.

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use berth_net::api::jobs::Submission;
use berth_net::api::view::Node;
use berth_net::config::ServerAddress;
use berth_net::{Client, Peer, ServerId};
use berth_sched::formats::graph::Uniform;
use berth_sched::text::units::GIB;
use fastrand::Rng;

use super::Options;
use super::definition::Need;
use super::submitter::{JOURNAL, Submitter};
use super::timeline::Timeline;
use crate::checker::Journal;
use crate::network::{Firewall, Network};
use crate::{ClusterSpec, Daemon, LocalCluster};

/// The hardware of a drill's cluster. It has as many racks as servers, so that each server hosts a shard.
pub(super) const MACHINE: Uniform =
    Uniform { racks: 3, nodes: 6, cores: 4, gpus: 2, memory: 8 * GIB, ssd: 100 * GIB };
pub(super) const SERVERS: [ServerId; 3] = [1, 2, 3];
/// The number of log entries between snapshots, in a drill that has [`Need::Snapshots`].
pub(super) const SNAPSHOT_EVERY: u64 = 50;
/// The time limit of every job. A job needs one in order to be backfilled.
const TIME_LIMIT: Duration = Duration::from_secs(1800);

/// An `ssd_teardown` hook that hangs for as long as a file `hang-JOB_ID` exists beside it.
const TEARDOWN_HOOK: &str = r#"#!/bin/sh
cd "$(dirname "$0")" || exit
while [ -e "hang-$BERTH_JOB_ID" ]; do sleep 0.1; done
"#;

/// A local cluster with the means to inject faults and to observe their effects. `faults/`, `canary.rs` and
/// `waiting.rs` add its methods.
pub(super) struct DrillCluster<'a> {
    pub(super) local: LocalCluster,
    pub(super) submitter: Submitter,
    /// A direct connection to each server, for calls that must not be redirected to the leader.
    pub(super) peers: BTreeMap<ServerId, Peer>,
    pub(super) timeline: &'a Timeline,
    /// The working directory of the drill's tasks and hooks, which contains the journal.
    pub(super) work: PathBuf,
    pub(super) nodes: Vec<Node>,
    /// The nodes whose jobs may end as `node-lost`, because of a fault or a short `nodes.grace`.
    pub(super) losable_nodes: RefCell<BTreeSet<String>>,
    /// The binary of an earlier release, for the upgrade drill.
    pub(super) older_program: Option<PathBuf>,
    /// The daemons that are to be started from `older_program`.
    pub(super) older_daemons: RefCell<BTreeSet<Daemon>>,
    /// `None` unless the drill has [`Need::Network`].
    network: Option<Network>,
    journal: RefCell<Journal>,
    /// The journal's open file, and the part that has been read of a line that is still being written.
    unread: RefCell<(File, String)>,
    rng: RefCell<Rng>,
}

impl<'a> DrillCluster<'a> {
    /// Creates a cluster in `dir`, starts it, and waits until it is ready. Without a `firewall`, a drill that
    /// needs to drop packets uses the relay.
    pub(super) async fn set_up(
        dir: &Path,
        needs: &[Need],
        options: &Options,
        firewall: Option<Firewall>,
        timeline: &'a Timeline,
    ) -> Result<Self> {
        let work = dir.canonicalize()?.join("work");
        fs::create_dir(&work)?;
        let spec = cluster_spec(&work, needs, options)?;
        let local = LocalCluster::lay_out(&options.program, Some(&dir.join("cluster")), &spec)?;
        let network = if needs.contains(&Need::Network) {
            Some(Network::wire(&local, firewall, options.seed).await?)
        } else {
            None
        };
        let cwd = work.to_str().context("the temporary directory's name is not UTF-8")?.to_owned();
        let template =
            Submission { name: "drill".into(), cwd, limit: Some(TIME_LIMIT), ..Submission::default() };
        let client = local.client()?;
        let peer = |server: &ServerAddress| (server.id, client.dialer().server(&server.address));
        let mut cluster = Self {
            peers: local.config().servers.iter().map(peer).collect(),
            submitter: Submitter::new(client, template, Some(JOURNAL)),
            unread: RefCell::new((File::create_new(work.join(JOURNAL))?, String::new())),
            rng: RefCell::new(Rng::with_seed(options.seed)),
            nodes: Vec::new(),
            losable_nodes: RefCell::default(),
            journal: RefCell::default(),
            older_program: options.older_program.clone(),
            older_daemons: RefCell::default(),
            local,
            timeline,
            work,
            network,
        };
        if needs.contains(&Need::OlderRelease) {
            cluster.older_daemons.get_mut().extend(cluster.local.daemons());
        }
        for daemon in &cluster.local.daemons() {
            cluster.start(daemon)?;
        }
        cluster.nodes = cluster.local.ready().await?;
        if needs.contains(&Need::ShortGrace) {
            cluster.losable_nodes.get_mut().extend(cluster.nodes.iter().map(|node| node.name.clone()));
        }
        let behind = cluster.network.as_ref().map(|network| format!(", behind {}", network.name()));
        let servers = SERVERS.len();
        let Uniform { nodes, racks, .. } = MACHINE;
        timeline.note(format!(
            "{servers} servers and {nodes} nodes in {racks} racks are up{}",
            behind.unwrap_or_default()
        ));
        Ok(cluster)
    }

    pub(super) fn client(&self) -> &Client {
        &self.submitter.client
    }

    pub(super) fn network(&self) -> Result<&Network> {
        self.network.as_ref().context("this drill has no network of its own")
    }

    /// A new random generator. Its numbers depend only on the seed, and on how many generators were taken
    /// before it.
    pub(super) fn rng(&self) -> Rng {
        self.rng.borrow_mut().fork()
    }

    /// Reads any new lines from the journal's file, and returns everything that the tasks have written so
    /// far.
    pub(super) fn journal(&self) -> Result<RefMut<'_, Journal>> {
        let (file, text) = &mut *self.unread.borrow_mut();
        let mut journal = self.journal.borrow_mut();
        file.read_to_string(text)?;
        let whole = text.rfind('\n').map_or(0, |end| end + 1);
        for line in text.drain(..whole).as_str().lines() {
            journal.add(line);
        }
        Ok(journal)
    }
}

pub(super) fn servers() -> [Daemon; 3] {
    SERVERS.map(Daemon::Server)
}

/// The cluster to create: [`MACHINE`], with the settings for the drill's `needs` and then the user's
/// settings.
fn cluster_spec(work: &Path, needs: &[Need], options: &Options) -> Result<ClusterSpec> {
    let mut settings = Vec::new();
    for need in needs {
        match need {
            Need::Network | Need::OlderRelease => {}
            Need::Snapshots => settings.push(format!("raft.snapshot_every={SNAPSHOT_EVERY}")),
            Need::ShortGrace => settings.push("nodes.grace=3s".into()),
            Need::TeardownHook => {
                let hook = work.join("teardown");
                fs::write(&hook, TEARDOWN_HOOK)?;
                fs::set_permissions(&hook, fs::Permissions::from_mode(0o755))?;
                settings
                    .extend([format!("hooks.ssd_teardown={}", hook.display()), "hooks.timeout=3s".into()]);
            }
        }
    }
    let settings = settings.iter().map(|text| text.parse()).chain(options.settings.iter().cloned().map(Ok));
    Ok(ClusterSpec {
        is_simulated: false,
        servers: SERVERS.len() as u64,
        resources: MACHINE.to_toml().into_bytes(),
        settings: settings.collect::<Result<_, String>>().map_err(anyhow::Error::msg)?,
    })
}
