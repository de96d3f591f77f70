//! The cluster that a drill is played on.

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

/// As many racks as servers, so that each server hosts a shard.
pub(super) const MACHINE: Uniform =
    Uniform { racks: 3, nodes: 6, cores: 4, gpus: 2, memory: 8 * GIB, ssd: 100 * GIB };
pub(super) const SERVERS: [ServerId; 3] = [1, 2, 3];
pub(super) const SNAPSHOT_EVERY: u64 = 50;
/// Every job has one, so that it can be backfilled.
const LIMIT: Duration = Duration::from_secs(1800);

/// Hangs for as long as its job has a file that says so.
const TEARDOWN_HOOK: &str = r#"#!/bin/sh
cd "$(dirname "$0")" || exit
while [ -e "hang-$BERTH_JOB_ID" ]; do sleep 0.1; done
"#;

pub(super) struct DrillCluster<'a> {
    pub(super) cluster: LocalCluster,
    pub(super) submitter: Submitter,
    /// For asking one server, whether or not it leads.
    pub(super) peers: BTreeMap<ServerId, Peer>,
    pub(super) timeline: &'a Timeline,
    /// Where tasks and hooks run.
    pub(super) work: PathBuf,
    pub(super) nodes: Vec<Node>,
    /// The nodes whose jobs the drill has given cause to end as `node-lost`.
    pub(super) losable: RefCell<BTreeSet<String>>,
    /// The binary of an earlier release, and the daemons that start from it.
    pub(super) older_program: Option<PathBuf>,
    pub(super) older: RefCell<BTreeSet<Daemon>>,
    network: Option<Network>,
    journal: RefCell<Journal>,
    /// The journal's file, and what has been read of a line that is still being written.
    unread: RefCell<(File, String)>,
    rng: RefCell<Rng>,
}

impl<'a> DrillCluster<'a> {
    pub(super) async fn set_up(
        dir: &Path,
        needs: &[Need],
        options: &Options,
        firewall: Option<Firewall>,
        timeline: &'a Timeline,
    ) -> Result<Self> {
        let work = dir.canonicalize()?.join("work");
        fs::create_dir(&work)?;
        let spec = blueprint(&work, needs, options)?;
        let cluster = LocalCluster::lay_out(&options.program, Some(&dir.join("cluster")), &spec)?;
        let network = if needs.contains(&Need::Network) {
            Some(Network::wire(&cluster, firewall, options.seed).await?)
        } else {
            None
        };
        let cwd = work.to_str().context("the temporary directory's name is not UTF-8")?.to_owned();
        let template = Submission { name: "drill".into(), cwd, limit: Some(LIMIT), ..Submission::default() };
        let client = cluster.client()?;
        let peer = |member: &ServerAddress| (member.id, client.dialer().server(&member.address));
        let mut stage = Self {
            peers: cluster.config().servers.iter().map(peer).collect(),
            submitter: Submitter::new(client, template, Some(JOURNAL)),
            unread: RefCell::new((File::create_new(work.join(JOURNAL))?, String::new())),
            rng: RefCell::new(Rng::with_seed(options.seed)),
            nodes: Vec::new(),
            losable: RefCell::default(),
            journal: RefCell::default(),
            older_program: options.older_program.clone(),
            older: RefCell::default(),
            cluster,
            timeline,
            work,
            network,
        };
        if needs.contains(&Need::OlderRelease) {
            stage.older.get_mut().extend(stage.cluster.daemons());
        }
        for daemon in stage.cluster.daemons().iter() {
            stage.start(daemon)?;
        }
        stage.nodes = stage.cluster.ready().await?;
        if needs.contains(&Need::ShortGrace) {
            stage.losable.get_mut().extend(stage.nodes.iter().map(|node| node.name.clone()));
        }
        let behind = stage.network.as_ref().map(|network| format!(", behind {}", network.name()));
        let servers = SERVERS.len();
        let Uniform { nodes, racks, .. } = MACHINE;
        timeline.note(format!(
            "{servers} servers and {nodes} nodes in {racks} racks are up{}",
            behind.unwrap_or_default()
        ));
        Ok(stage)
    }

    pub(super) fn client(&self) -> &Client {
        &self.submitter.client
    }

    pub(super) fn network(&self) -> Result<&Network> {
        self.network.as_ref().context("this drill has no network of its own")
    }

    /// A stream of choices that depends only on the seed, and on how many were taken before.
    pub(super) fn rng(&self) -> Rng {
        self.rng.borrow_mut().fork()
    }

    /// All that tasks have written so far.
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

fn blueprint(work: &Path, needs: &[Need], options: &Options) -> Result<ClusterSpec> {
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
