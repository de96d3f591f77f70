//! The checks that `berth doctor` makes of this host's own files, disks and cgroups.

use std::io;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use berth_agent::daemon::{LocalHardware, UNREADABLE, check_storage};
use berth_agent::supervisor::Hierarchies;
use berth_net::config::Config;
use berth_net::daemon::resolve;
use berth_net::{Authority, Credentials, Role};
use berth_sched::text::units::{GIB, format_duration, format_size};
use berth_server::graph_file::read_cluster_graph;
use berth_server::http::Listener;
use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::Report;

/// How many writes are timed to find the median time of a sync.
const SYNCS: usize = 21;

/// How a config reaches the cluster. The smaller variant is preferred for checking the servers, because an
/// agent's socket may not be allowed to make calls for root.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Route {
    /// It calls the servers with its own certificate.
    Direct,
    /// It calls through the socket of this host's agent.
    Socket,
}

/// Whether this is the config of a daemon whose credentials the present user may not read.
pub(super) fn is_another_users(config: &Config) -> bool {
    config.data_dir.is_some() && access(&config.credentials, Access::READ_OK) == Err(Errno::ACCESS)
}

/// Checks what one config names on this host. Returns how the config reaches the cluster, or `None` if its
/// certificate is missing or has expired.
pub(super) fn examine(config: &Config, report: &mut Report) -> Option<Route> {
    let credentials = match Credentials::load(&config.credentials) {
        Ok(credentials) => credentials,
        Err(_)
            if config.data_dir.is_none()
                && let Some(socket) = &config.socket =>
        {
            report.ok("certificate", format_args!("none is needed; calls go through {}", socket.display()));
            return Some(Route::Socket);
        }
        Err(error) => {
            report.fail(
                "certificate",
                error,
                "run this as the daemon's user, or join again with a new token",
            );
            return None;
        }
    };
    certificate(config, &credentials, report);
    if let Some(dir) = &config.data_dir {
        disk(dir, config.raft.heartbeat, report);
        if let Some(Err(error)) = config.listen.as_deref().map(resolve) {
            report.fail("config", format_args!("{error:#}"), "write `listen` as HOST:PORT");
        }
        damaged_files(dir, report);
        match credentials.role() {
            Role::Server(_) => server(config, report),
            Role::Agent(_) => agent(config, report),
            _ => {}
        }
    }
    if credentials.identity().has_expired() {
        return None;
    }
    let is_direct =
        config.data_dir.is_some() || config.socket.is_none() || *credentials.role() == Role::Admin;
    Some(if is_direct { Route::Direct } else { Route::Socket })
}

/// Checks when the certificate expires, and that no file with a key is open to all users.
fn certificate(config: &Config, credentials: &Credentials, report: &mut Report) {
    let identity = credentials.identity();
    let role = credentials.role();
    match identity.time_left() {
        _ if identity.has_expired() => {
            report.fail(
                "certificate",
                format_args!("that of {role} has expired"),
                "check this host's clock, then join again with a new token",
            );
        }
        Some(left) if left < config.certificates.lifetime / 10 => {
            let detail = format!("that of {role} expires in {}", format_duration(left));
            report.warn("certificate", detail, "start its daemon, which renews it");
        }
        Some(left) => {
            report.ok("certificate", format_args!("{role}, for another {} days", left.as_secs() / 86_400))
        }
        None => report.ok("certificate", format_args!("{role}, for good")),
    }
    for key in
        [Some(&config.credentials), config.authority.as_ref(), config.http.key.as_ref()].into_iter().flatten()
    {
        if key.metadata().is_ok_and(|file| file.mode() & 0o007 != 0) {
            report.warn(
                "certificate",
                format_args!("{} has a key, and is open to all", key.display()),
                format_args!("chmod o= {}", key.display()),
            );
        }
    }
}

/// Checks the data directory's free space and how long a sync takes there, since every write waits for one.
fn disk(dir: &Path, heartbeat: Duration, report: &mut Report) {
    let dir = dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir);
    let measure = || {
        let mut file = tempfile::tempfile_in(dir)?;
        let mut times = [Duration::ZERO; SYNCS];
        for time in &mut times {
            let start = Instant::now();
            file.write_all(&[0; 4096]).and_then(|()| file.sync_data())?;
            *time = start.elapsed();
        }
        times.sort();
        let space = rustix::fs::statvfs(dir)?;
        io::Result::Ok((times[SYNCS / 2], space.f_bavail.saturating_mul(space.f_frsize)))
    };
    match measure() {
        Err(error) => report.fail(
            "sync",
            format_args!("cannot write to {}: {error}", dir.display()),
            "run this as the daemon's user, or choose another `data_dir`",
        ),
        Ok((median, free)) => {
            let detail = format!("{median:.1?} in {}", dir.display());
            if median > heartbeat / 2 {
                report.warn("sync", detail, "put `data_dir` on a local SSD, or raise `raft.heartbeat`")
            } else {
                report.ok("sync", detail)
            }
            if free < GIB {
                report.warn(
                    "disk",
                    format_args!("only {} is free there", format_size(free)),
                    "make room, or move `data_dir`",
                );
            }
        }
    }
}

/// Warns of damaged files that a daemon has set aside: those that an agent could not decode, and those that a
/// server had to repair.
fn damaged_files(dir: &Path, report: &mut Report) {
    for kept in [dir.join(UNREADABLE), dir.join(berth_raft::DAMAGED)] {
        if kept.read_dir().is_ok_and(|mut files| files.next().is_some()) {
            let detail = format!("{} has files that could not be read", kept.display());
            report.warn(
                "disk",
                detail,
                "check the disk, see what the daemon's log says of them, and remove them",
            );
        }
    }
}

/// Checks a server's certificate authority, graph file and HTTP settings.
fn server(config: &Config, report: &mut Report) {
    if let Some(Err(error)) = config.authority.as_deref().map(Authority::load) {
        report.fail("certificate", error, "copy the authority's file from another server");
    }
    if let Some(Err(error)) = config.resources.as_deref().map(read_cluster_graph) {
        report.fail(
            "inventory",
            format_args!("{error:#}"),
            "correct it, or drop `resources` if the cluster has been founded",
        );
    }
    if let Err(error) = Listener::check(&config.http) {
        report.fail("http", format_args!("{error:#}"), "correct the `http` table; see docs/http.md");
    }
}

/// Checks an agent's hooks, cgroups and SSD directory.
fn agent(config: &Config, report: &mut Report) {
    let hooks = &config.hooks;
    for hook in [&hooks.prolog, &hooks.epilog, &hooks.ssd_setup, &hooks.ssd_teardown].into_iter().flatten() {
        if !hook.is_file() || access(hook, Access::EXEC_OK).is_err() {
            report.fail(
                "hooks",
                format_args!("{} is not an executable file", hook.display()),
                "correct its path, or `chmod +x` it",
            );
        }
    }

    let has_gpus = LocalHardware::find(config.nodes.gpu_devices.clone()).hardware().gpus > 0;
    let fix = "run the agent as root, with berth-agent.service; its log says what it has there";
    let found = match Hierarchies::find(config.job_cgroup.as_deref()) {
        Ok(found) => found,
        Err(error) => return report.fail("cgroups", error, "make that cgroup, or correct `job_cgroup`"),
    };
    match &found.missing_controllers(has_gpus)[..] {
        _ if !config.jobs.cgroups => report.warn(
            "cgroups",
            "they are turned off, so jobs are not confined",
            "set `jobs.cgroups = true`",
        ),
        _ if !found.has_cgroups() => {
            report.warn("cgroups", "an agent started from here could make none", fix)
        }
        [] => report.ok("cgroups", "memory, cores and processes can be limited"),
        lacking => report.warn(
            "cgroups",
            format_args!("an agent started from here would lack {}", lacking.join(", ")),
            fix,
        ),
    }

    let Some(dir) = &config.ssd_dir else {
        return report.ok("ssd", "no `ssd_dir`, so jobs that ask for SSD fail here");
    };
    let writable = dir.read_dir().and_then(|_| Ok(access(dir, Access::WRITE_OK)?));
    match (writable, check_storage(dir)) {
        (Err(error), _) => report.fail(
            "ssd",
            format_args!("{}: {error}", dir.display()),
            "mount the rack's storage there, or correct `ssd_dir`",
        ),
        (_, Err(why)) => report.fail("ssd", why, format_args!("chmod go-w {}", dir.display())),
        _ => report.ok("ssd", dir.display()),
    }
}
