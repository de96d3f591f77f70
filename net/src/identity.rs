//! Certificates: one authority per cluster, and a role in each certificate that it signs.

use std::fmt;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    SanType,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::ServerId;

/// The TLS names that callers expect. Only certificates of that role carry them.
pub(crate) const SERVER_NAME: &str = "server.berth";
pub(crate) const AGENT_NAME: &str = "agent.berth";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Server(ServerId),
    /// With the name of its node.
    Agent(String),
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Server(id) => write!(f, "server {id}"),
            Self::Agent(node) => write!(f, "agent {node}"),
            Self::Admin => write!(f, "an admin"),
        }
    }
}

impl Role {
    fn uri(&self) -> String {
        match self {
            Self::Server(id) => format!("berth:server/{id}"),
            Self::Agent(node) => format!("berth:agent/{node}"),
            Self::Admin => "berth:admin/".into(),
        }
    }

    pub(crate) fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
        certificate.valid_uri_names().find_map(|uri| match uri.strip_prefix("berth:")?.split_once('/')? {
            ("server", id) => id.parse().ok().map(Self::Server),
            ("agent", node) => Some(Self::Agent(node.to_owned())),
            ("admin", _) => Some(Self::Admin),
            _ => None,
        })
    }
}

/// A cluster's certificate authority.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn generate() -> io::Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, format!("berth cluster {}", uuid::Uuid::new_v4()));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        KeyPair::generate()
            .and_then(|key| CertifiedIssuer::self_signed(params, key))
            .map(Self)
            .map_err(io::Error::other)
    }

    /// Writes a private file with a new key, its certificate and the authority's certificate.
    pub fn issue(&self, role: &Role, path: &Path) -> io::Result<()> {
        let pem = self.sign(role).map_err(io::Error::other)?;
        std::fs::OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(path)?
            .write_all(pem.as_bytes())
    }

    fn sign(&self, role: &Role) -> Result<String, rcgen::Error> {
        let name = match role {
            Role::Server(_) => Some(SERVER_NAME.to_owned()),
            Role::Agent(_) => Some(AGENT_NAME.to_owned()),
            Role::Admin => None,
        };
        let mut params = CertificateParams::new(Vec::from_iter(name))?;
        params.distinguished_name.push(DnType::CommonName, role.to_string());
        params.subject_alt_names.push(SanType::URI(role.uri().try_into()?));
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate()?;
        Ok(key.serialize_pem() + &params.signed_by(&key, &self.0)?.pem() + &self.0.pem())
    }
}

/// A key, its certificate, and the authority to trust.
pub struct Credentials {
    pub(crate) key: PrivateKeyDer<'static>,
    pub(crate) certificate: CertificateDer<'static>,
    pub(crate) authority: CertificateDer<'static>,
    role: Role,
}

impl Credentials {
    pub fn load(path: &Path) -> io::Result<Self> {
        let problem = |why: &dyn fmt::Display| {
            io::Error::other(format!(
                "{}: {why}; point `credentials` at a file issued for this cluster",
                path.display()
            ))
        };
        let pem = std::fs::read(path).map_err(|error| problem(&error))?;
        let key = PrivateKeyDer::from_pem_slice(&pem).map_err(|_| problem(&"it holds no private key"))?;
        let certificates: Vec<_> = CertificateDer::pem_slice_iter(&pem).flatten().collect();
        let Ok([certificate, authority]) = <[_; 2]>::try_from(certificates) else {
            return Err(problem(&"it must hold a certificate, followed by that of the cluster's authority"));
        };
        let role = Role::of(&certificate).ok_or_else(|| problem(&"its certificate names no berth role"))?;
        Ok(Self { key, certificate, authority, role })
    }

    pub fn role(&self) -> &Role {
        &self.role
    }
}
