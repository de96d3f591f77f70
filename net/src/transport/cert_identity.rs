//! The role and identity that a certificate states. They are written in the certificate as one URI.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use berth_sched::job::Uid;
use berth_sched::text::idset;
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};

use crate::ServerId;

/// What kind of caller a call comes from. Each call declares the roles that may make it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Server(ServerId),
    /// The agent of the compute node with this name.
    Agent(String),
    /// The agent of the login host with this name. Such a host has users, but no resources.
    Login(String),
    /// A process that plays the agent of every node, in a local test cluster.
    Simulator,
    Admin,
    /// The bearer of a join token, who may do nothing but join.
    Invited(Invitation),
    /// A user, whose call an agent has relayed or a server has made on their behalf. No certificate has this
    /// role.
    User(Uid),
}

/// What a join token lets its bearer become. An `Agent` or a `Login` has a hostlist of the names that it may
/// take.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Invitation {
    Server,
    Agent(String),
    Login(String),
}

/// The users whose calls an agent may relay, as an idset such as `1000-1999`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uids(String);

/// Everything that a certificate says about its owner.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertIdentity {
    pub role: Role,
    pub uids: Uids,
    /// The ledger's revocation epoch when the owner joined. Each removal of a member starts a new epoch, so
    /// this tells whether the certificate is older than a removal.
    pub epoch: u64,
    /// When the certificate expires, in Unix seconds, or `None` if it never does.
    pub expires: Option<u64>,
    /// An admin's name, or the serial number of a server's join token. It is empty in any other certificate,
    /// and in those from release 0.1, which ignores it.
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
    /// Whether this role may act as the agent of a node.
    pub(crate) fn speaks_for(&self, node: &str) -> bool {
        matches!(self, Self::Agent(name) if name == node) || *self == Self::Simulator
    }

    /// The name of the compute node or login host, if this is the role of an agent.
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
        let Ok(ranges) = idset::ranges(&self.0) else { return false };
        ranges.iter().any(|range| range.contains(&user.0.into()))
    }
}

impl FromStr for Uids {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        idset::ranges(text).map(|_| Self(text.trim().to_owned()))
    }
}

impl From<Role> for CertIdentity {
    /// An identity that never expires, and may relay no user's calls.
    fn from(role: Role) -> Self {
        Self { role, uids: Uids::default(), epoch: 0, expires: None, label: String::new() }
    }
}

/// The time since the Unix epoch by the system's clock. TLS goes by that clock too, so this ignores any skew
/// that a drill adds.
fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl CertIdentity {
    /// The name of the admin who founds a cluster.
    pub const FIRST_ADMIN: &str = "admin";

    /// The name by which an admin's certificate can be revoked. One without a label belongs to the first
    /// admin.
    pub fn admin_name(&self) -> &str {
        if self.label.is_empty() { Self::FIRST_ADMIN } else { &self.label }
    }

    /// This identity, set to expire `lifetime` from now, rounded up to the next second.
    pub fn lasting(self, lifetime: Duration) -> Self {
        let end = unix_time().saturating_add(lifetime);
        Self { expires: Some(end.as_secs().saturating_add(1)), ..self }
    }

    /// How long the certificate remains valid, or `None` if it never expires.
    pub fn time_left(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.expires?).saturating_sub(unix_time()))
    }

    pub fn has_expired(&self) -> bool {
        self.time_left().is_some_and(|left| left.is_zero())
    }

    /// Writes the identity as `berth:KIND/EPOCH/EXPIRES/UIDS/NAME`, with 0 for no expiry. The name comes
    /// last, so that a slash in it cannot pass for the start of another field.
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

    /// Reads what [`Self::uri`] writes. Returns `None` for any other URI.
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

    /// Reads the identity in a certificate. Returns `None` if it has none, as with an authority's
    /// certificate.
    pub(crate) fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        webpki::EndEntityCert::try_from(certificate).ok()?.valid_uri_names().find_map(Self::from_uri)
    }
}
