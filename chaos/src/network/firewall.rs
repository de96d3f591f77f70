//! Drops packets with nftables, in a private network namespace. The host's own rules are never touched.

use std::marker::PhantomData;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::thread::UnshareFlags;

use super::NetworkFault;

/// Creates the table, the counter and the chain. Packets are dropped on arrival, because a sender gets an
/// error for a packet that is dropped on its way out.
const TABLE: &str = "add table ip drill; add counter ip drill dropped; \
                     add chain ip drill arrival { type filter hook input priority 0; }";

/// Proof that this thread is in a private network namespace. It cannot be sent to another thread, so every
/// `nft` that it starts runs in that namespace.
pub(crate) struct Firewall(PhantomData<*const ()>);

impl Firewall {
    /// Tests whether a firewall can be set up on this host, and otherwise says why not. It uses a temporary
    /// thread, because the thread stays in the namespace.
    pub(crate) fn try_out() -> Result<()> {
        let anywhere = SocketAddr::from(([127, 0, 0, 1], 1));
        let trial = move || {
            let firewall = Self::enter_namespace()?;
            firewall.set(&NetworkFault { cuts: vec![(anywhere, anywhere)], loss: 1 })?;
            firewall.dropped().map(drop)
        };
        thread::spawn(trial).join().map_err(|_| anyhow!("the trial failed"))?
    }

    /// Moves this thread permanently into a new network namespace. The threads and processes that it starts
    /// afterwards are in that namespace too.
    pub(crate) fn enter_namespace() -> Result<Self> {
        #[expect(deprecated, reason = "only unsharing the file table is unsound")]
        rustix::thread::unshare(UnshareFlags::NEWNET).context("a network namespace needs root")?;
        run("ip", &["link", "set", "lo", "up"])?;
        run("nft", &[TABLE])?;
        Ok(Self(PhantomData))
    }

    /// Replaces all rules with the rules for this fault.
    pub(super) fn set(&self, NetworkFault { cuts, loss }: &NetworkFault<SocketAddr>) -> Result<()> {
        let end = |side: char, address: &SocketAddr| match address.port() {
            0 => format!("ip {side}addr {}", address.ip()),
            port => format!("ip {side}addr {} udp {side}port {port}", address.ip()),
        };
        let mut matches =
            Vec::from_iter(cuts.iter().map(|(from, to)| format!("{} {}", end('s', from), end('d', to))));
        if *loss > 0 {
            matches.push(format!("numgen random mod 100 < {loss}"));
        }
        let mut script = "flush chain ip drill arrival".to_owned();
        for expression in matches {
            script += &format!("; add rule ip drill arrival {expression} counter name dropped drop");
        }
        run("nft", &[&script]).map(drop)
    }

    pub(super) fn dropped(&self) -> Result<u64> {
        let listing = run("nft", &["list counter ip drill dropped"])?;
        let count = listing.split_whitespace().skip_while(|&word| word != "packets").nth(1);
        count.and_then(|count| count.parse().ok()).context("nft lists no count of packets")
    }
}

/// Runs a program that must succeed, and returns its standard output.
fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run `{program}`"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{program}` failed: {}", complaint.lines().next().unwrap_or_default());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
