//! `berth kube`: runs the bridge that schedules Kubernetes pods. The bridge itself is the `berth-kube` crate.

use std::path::{Path, PathBuf};

use anyhow::Result;
use berth_net::api::joining::Renew;
use berth_net::config::Config;
use berth_net::{Client, Credentials, Endpoint, Role, renewal};
use berth_sched::job::Uid;
use berth_sched::text::units::parse_size;
use clap::{Args, value_parser};

use crate::daemon::{StopSignals, start_logging};

/// Schedule the pods of a Kubernetes cluster; run two, and one stands by
#[derive(Args)]
#[command(
    after_help = "Example:\n  berth start --agents 0 -- berth kube --rack-label topology.kubernetes.io/zone"
)]
pub(crate) struct Kube {
    /// How to reach Kubernetes [default: $KUBECONFIG, ~/.kube/config, or the pod's own service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Schedule the pods that have this `schedulerName`
    #[arg(long, value_name = "NAME", default_value = "berth")]
    scheduler_name: String,
    /// The node label that names a node's rack
    #[arg(
        long,
        visible_alias = "topology-label",
        value_name = "LABEL",
        default_value = "topology.kubernetes.io/rack"
    )]
    rack_label: String,
    /// The size of the SSD in each rack that berth does not know yet
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    rack_ssd: Option<u64>,
    /// The user that pods count against
    #[arg(long, value_name = "UID", default_value_t = 65534)]
    user: u32,
    /// Make at most this many requests of Kubernetes a second [default: no limit]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    qps: Option<u32>,
}

impl Kube {
    pub(crate) async fn run(self, config: &Path) -> Result<()> {
        start_logging()?;
        let client = renewing_client(&Config::load(config)?)?;
        let mut signals = StopSignals::listen()?;
        let Self { kubeconfig, context, scheduler_name, rack_label, rack_ssd, user, qps } = self;
        let mut options = berth_kube::Options::new(scheduler_name, rack_label, Uid(user));
        options.kubeconfig = kubeconfig;
        options.context = context;
        options.rack_ssd = rack_ssd.unwrap_or(0);
        options.qps = qps;
        tokio::select! {
            error = berth_kube::run(client, options) => Err(error.into()),
            _ = signals.next() => Ok(()),
        }
    }
}

/// A client that renews an admin's certificate in the background, as a daemon renews its own. The bridge runs
/// for longer than such a certificate lasts.
fn renewing_client(config: &Config) -> Result<Client> {
    let plain = Client::new(config)?;
    let credentials =
        Credentials::load(&config.credentials).ok().filter(|credentials| *credentials.role() == Role::Admin);
    let Some(credentials) = credentials else { return Ok(plain) };
    let endpoint = Endpoint::outgoing(&credentials)?;
    let client = Client::over(endpoint.clone(), config);
    let renewer = client.clone();
    let issue = move |_, key| {
        let client = renewer.clone();
        async move { client.call(&Renew(key)).await }
    };
    // Unlike a daemon, the bridge is not told when the cluster's authorities change, so this channel stays
    // silent.
    let (_, authorities) = tokio::sync::watch::channel(Vec::new());
    tokio::spawn(renewal::keep_fresh(
        credentials,
        config.credentials.clone(),
        endpoint,
        issue,
        authorities,
        Vec::clone,
    ));
    Ok(client)
}
