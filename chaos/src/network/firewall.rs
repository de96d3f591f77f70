//! nftables, in a network namespace of the calling thread's own. The host's rules are never touched.

use std::marker::PhantomData;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::thread::UnshareFlags;

use super::Damage;

/// Packets are dropped on arrival, because a sender is told of those that are dropped on the way out.
const TABLE: &str = "add table ip drill; add counter ip drill dropped; \
                     add chain ip drill arrival { type filter hook input priority 0; }";

/// It cannot leave the thread that made it, so every `nft` that it starts is in the namespace.
pub(crate) struct Firewall(PhantomData<*const ()>);

impl Firewall {
    /// Says why there can be none here. There is no way back out of a namespace, so a spare thread tries.
    pub(crate) fn try_out() -> Result<()> {
        let anywhere = SocketAddr::from(([127, 0, 0, 1], 1));
        let trial = move || {
            let firewall = Self::enter_namespace()?;
            firewall.set(&Damage { cuts: vec![(anywhere, anywhere)], loss: 1 })?;
            firewall.dropped().map(drop)
        };
        thread::spawn(trial).join().map_err(|_| anyhow!("the trial failed"))?
    }

    /// Moves this thread to a new namespace for good. What it starts from now on is there too.
    pub(crate) fn enter_namespace() -> Result<Self> {
        #[expect(deprecated, reason = "only unsharing the file table is unsound")]
        rustix::thread::unshare(UnshareFlags::NEWNET).context("a network namespace needs root")?;
        run("ip", &["link", "set", "lo", "up"])?;
        run("nft", &[TABLE])?;
        Ok(Self(PhantomData))
    }

    pub(super) fn set(&self, Damage { cuts, loss }: &Damage<SocketAddr>) -> Result<()> {
        let end = |side: char, address: &SocketAddr| match address.port() {
            0 => format!("ip {side}addr {}", address.ip()),
            port => format!("ip {side}addr {} udp {side}port {port}", address.ip()),
        };
        let cuts = cuts.iter().map(|(from, to)| format!("{} {}", end('s', from), end('d', to)));
        let loss = (*loss > 0).then(|| format!("numgen random mod 100 < {loss}"));
        let rules: String = cuts
            .chain(loss)
            .map(|test| format!("; add rule ip drill arrival {test} counter name dropped drop"))
            .collect();
        run("nft", &[&format!("flush chain ip drill arrival{rules}")]).map(drop)
    }

    pub(super) fn dropped(&self) -> Result<u64> {
        let listing = run("nft", &["list counter ip drill dropped"])?;
        let count = listing.split_whitespace().skip_while(|&word| word != "packets").nth(1);
        count.and_then(|count| count.parse().ok()).context("nft lists no count of packets")
    }
}

fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run `{program}`"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{program}` failed: {}", complaint.lines().next().unwrap_or_default());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
