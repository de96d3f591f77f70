//! What a certificate says of its holder. It is written there as one URI.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use berth_sched::job::Uid;
use berth_sched::text::idset;
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};

use crate::ServerId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Server(ServerId),
    /// With the name of its node.
    Agent(String),
    /// The agent of a host that has users, but no resources.
    Login(String),
    /// Plays the agent of every node, in a local cluster.
    Simulator,
    Admin,
    /// The holder of a token, who may only join.
    Invited(Invitation),
    /// No certificate has this: an agent has vouched for one call.
    User(Uid),
}

/// What a token lets its holder become. Agents are named by a hostlist.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Invitation {
    Server,
    Agent(String),
    Login(String),
}

/// The users that an agent may vouch for, as an idset.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uids(String);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertIdentity {
    pub role: Role,
    pub uids: Uids,
    /// Of the ledger's members, when its holder joined.
    pub epoch: u64,
    /// In Unix seconds.
    pub expires: Option<u64>,
    /// An admin's name, or the serial number of a server's token. The first release ignores it, and gives none.
    pub label: String,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Server(id) => write!(f, "server {id}"),
            Self::Agent(node) => write!(f, "agent {node}"),
            Self::Login(host) => write!(f, "login node {host}"),
            Self::Simulator => write!(f, "the simulated agents"),
            Self::Admin => write!(f, "an admin"),
            Self::Invited(_) => write!(f, "a token"),
            Self::User(user) => write!(f, "user {}", user.0),
        }
    }
}

impl Role {
    pub(crate) fn speaks_for(&self, node: &str) -> bool {
        matches!(self, Self::Agent(own) if own == node) || *self == Self::Simulator
    }

    /// An agent's name, with or without resources.
    pub fn host(&self) -> Option<&str> {
        if let Self::Agent(name) | Self::Login(name) = self { Some(name) } else { None }
    }
}

impl Uids {
    pub fn everyone() -> Self {
        Self(format!("0-{}", u32::MAX - 1))
    }

    pub fn all_but_root() -> Self {
        Self(format!("1-{}", u32::MAX - 1))
    }

    pub(crate) fn contains(&self, user: Uid) -> bool {
        idset::ranges(&self.0).is_ok_and(|ranges| ranges.iter().any(|range| range.contains(&user.0.into())))
    }
}

impl FromStr for Uids {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        idset::ranges(text).map(|_| Self(text.trim().to_owned()))
    }
}

impl From<Role> for CertIdentity {
    /// One that lasts for good, and vouches for nobody.
    fn from(role: Role) -> Self {
        Self { role, uids: Uids::default(), epoch: 0, expires: None, label: String::new() }
    }
}

/// By the system's clock, which TLS goes by too.
fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl CertIdentity {
    /// The name of the admin who founds a cluster.
    pub const FIRST_ADMIN: &str = "admin";

    pub fn admin_name(&self) -> &str {
        if self.label.is_empty() { Self::FIRST_ADMIN } else { &self.label }
    }

    pub fn lasting(self, lifetime: Duration) -> Self {
        Self { expires: Some(unix_time().saturating_add(lifetime).as_secs().saturating_add(1)), ..self }
    }

    /// `None` if it never expires.
    pub fn time_left(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.expires?).saturating_sub(unix_time()))
    }

    pub fn has_expired(&self) -> bool {
        self.time_left().is_some_and(|left| left.is_zero())
    }

    /// The name comes last, so that nothing in it can pass for another field.
    pub(crate) fn uri(&self) -> String {
        let (kind, name) = match &self.role {
            Role::Server(id) => ("server", id.to_string()),
            Role::Agent(name) => ("agent", name.clone()),
            Role::Login(name) => ("login", name.clone()),
            Role::Simulator => ("simulator", String::new()),
            Role::Admin => ("admin", self.label.clone()),
            Role::Invited(Invitation::Server) => ("new-server", self.label.clone()),
            Role::Invited(Invitation::Agent(names)) => ("new-agent", names.clone()),
            Role::Invited(Invitation::Login(names)) => ("new-login", names.clone()),
            Role::User(_) => ("nobody", String::new()),
        };
        let uids = self.uids.0.replace('/', "");
        let expires = self.expires.unwrap_or(0);
        format!("berth:{kind}/{}/{expires}/{uids}/{name}", self.epoch)
    }

    pub(crate) fn from_uri(uri: &str) -> Option<Self> {
        let fields = Vec::from_iter(uri.strip_prefix("berth:")?.splitn(5, '/'));
        let [kind, epoch, expires, uids, name] = fields[..] else { return None };
        let role = match kind {
            "server" => Role::Server(name.parse().ok()?),
            "agent" => Role::Agent(name.into()),
            "login" => Role::Login(name.into()),
            "simulator" => Role::Simulator,
            "admin" => Role::Admin,
            "new-server" => Role::Invited(Invitation::Server),
            "new-agent" => Role::Invited(Invitation::Agent(name.into())),
            "new-login" => Role::Invited(Invitation::Login(name.into())),
            _ => return None,
        };
        let expires = Some(expires.parse().ok()?).filter(|&expires| expires != 0);
        let has_label = matches!(role, Role::Admin | Role::Invited(Invitation::Server));
        let label = if has_label { name.into() } else { String::new() };
        Some(Self { role, uids: Uids(uids.into()), epoch: epoch.parse().ok()?, expires, label })
    }

    pub(crate) fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        webpki::EndEntityCert::try_from(certificate).ok()?.valid_uri_names().find_map(Self::from_uri)
    }
}
