//! Certificates: one authority per cluster, and a role in each certificate that it signs.

use std::fmt;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, SanType,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::{ServerId, codec};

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
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// In PEM.
    certificate: String,
}

impl Authority {
    pub fn generate() -> io::Result<Self> {
        let generate = || {
            let key = KeyPair::generate()?;
            Ok(Self::new(Self::params(&key).self_signed(&key)?.pem(), key))
        };
        generate().map_err(|error: rcgen::Error| io::Error::other(error))
    }

    fn new(certificate: String, key: KeyPair) -> Self {
        Self { issuer: Issuer::new(Self::params(&key), key), certificate }
    }

    /// Its name follows from its key, so loading it needs no certificate parser.
    fn params(key: &KeyPair) -> CertificateParams {
        let mut params = CertificateParams::default();
        let name = uuid::Uuid::from_bytes(codec::digest(key.public_key_raw()));
        params.distinguished_name.push(DnType::CommonName, format!("berth cluster {name}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params
    }

    pub fn save(&self, path: &Path) -> io::Result<()> {
        write_private(path, &(self.issuer.key().serialize_pem() + &self.certificate))
    }

    pub fn load(path: &Path) -> io::Result<Self> {
        let pem = std::fs::read_to_string(path)?;
        let (key, certificate) = pem.split_at(pem.find("-----BEGIN CERTIFICATE").unwrap_or(0));
        Ok(Self::new(certificate.to_owned(), KeyPair::from_pem(key).map_err(io::Error::other)?))
    }

    /// Writes a private file with a new key, its certificate and the authority's certificate.
    pub fn issue(&self, role: &Role, path: &Path) -> io::Result<()> {
        write_private(path, &self.sign(role).map_err(io::Error::other)?)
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
        Ok(key.serialize_pem() + &params.signed_by(&key, &self.issuer)?.pem() + &self.certificate)
    }
}

fn write_private(path: &Path, pem: &str) -> io::Result<()> {
    std::fs::OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path)?
        .write_all(pem.as_bytes())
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
