//! Keys and certificates: one authority per cluster, and a badge in each certificate that it signs.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_sched::version::Since;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    PublicKeyData, SanType,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::codec;
use crate::{CertIdentity, Role};

/// The TLS names that callers expect. Only certificates of that role carry them.
pub(crate) const SERVER_NAME: &str = "server.berth";
pub(crate) const AGENT_NAME: &str = "agent.berth";
/// Its handshakes are several times as fast as those of the default, P-384.
const ALGORITHM: &rcgen::SignatureAlgorithm = &rcgen::PKCS_ECDSA_P256_SHA256;
/// How a later authority's certificate names its cluster.
const CLUSTER_URI: &str = "berth-cluster:";

/// The year 4000.
const END_OF_TIME: u64 = 64_060_588_800;

/// A private key, in PKCS #8.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key(Vec<u8>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PublicKey(Vec<u8>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Certificate(pub Vec<u8>);

impl Key {
    pub fn generate() -> io::Result<Self> {
        Ok(Self(KeyPair::generate_for(ALGORITHM).map_err(io::Error::other)?.serialize_der()))
    }

    fn pair(&self) -> io::Result<KeyPair> {
        KeyPair::try_from(&self.0[..]).map_err(io::Error::other)
    }

    pub fn public(&self) -> io::Result<PublicKey> {
        Ok(PublicKey(self.pair()?.public_key_raw().to_vec()))
    }

    pub(crate) fn der(&self) -> PrivatePkcs8KeyDer<'static> {
        self.0.clone().into()
    }
}

impl PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        ALGORITHM
    }
}

impl Certificate {
    pub(crate) fn der(&self) -> CertificateDer<'static> {
        self.0.clone().into()
    }

    /// Of an authority's. A cluster is named after its first authority, and later ones repeat that name.
    fn cluster(&self) -> Uuid {
        let der = self.der();
        let named = webpki::EndEntityCert::try_from(&der).ok().and_then(|parsed| {
            parsed.valid_uri_names().find_map(|uri| uri.strip_prefix(CLUSTER_URI)?.parse().ok())
        });
        named.unwrap_or_else(|| Uuid::from_bytes(codec::digest(&self.0)))
    }
}

/// A cluster's certificate authority.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    key: Key,
    certificate: Certificate,
    /// Those before it that are still trusted, newest first.
    #[serde(with = "Since::<2>")]
    older: Vec<Certificate>,
}

impl Authority {
    pub fn generate() -> io::Result<Self> {
        let key = Key::generate()?;
        let pair = key.pair()?;
        let certificate = Self::params(&pair).self_signed(&pair).map_err(io::Error::other)?;
        Ok(Self { key, certificate: Certificate(certificate.der().to_vec()), older: Vec::new() })
    }

    /// One with a new key. This one signs its certificate, so that members who know only this one trust it too.
    pub fn successor(&self) -> io::Result<Self> {
        let own = self.key.pair()?;
        let key = Key::generate()?;
        let pair = key.pair()?;
        let mut params = Self::params(&pair);
        let cluster = format!("{CLUSTER_URI}{}", self.certificate.cluster());
        params.subject_alt_names.push(SanType::URI(cluster.try_into().map_err(io::Error::other)?));
        let signed =
            params.signed_by(&pair, &Issuer::new(Self::params(&own), &own)).map_err(io::Error::other)?;
        Ok(Self { key, certificate: Certificate(signed.der().to_vec()), older: self.trusted() })
    }

    pub fn certificate(&self) -> &Certificate {
        &self.certificate
    }

    /// Its own certificate, and then the older ones.
    pub fn trusted(&self) -> Vec<Certificate> {
        [std::slice::from_ref(&self.certificate), &self.older].concat()
    }

    /// The same, trusting only these older ones.
    pub fn with_older(&self, older: Vec<Certificate>) -> Self {
        Self { older, ..self.clone() }
    }

    /// Its name follows from its key, so loading it needs no certificate parser.
    fn params(key: &KeyPair) -> CertificateParams {
        let mut params = CertificateParams::default();
        let name = Uuid::from_bytes(codec::digest(key.public_key_raw()));
        params.distinguished_name.push(DnType::CommonName, format!("berth cluster {name}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
    }

    pub fn save(&self, path: &Path) -> io::Result<()> {
        save(path, &self.key, &self.trusted())
    }

    pub fn load(path: &Path) -> io::Result<Self> {
        let read = || {
            let (key, certificate, older) = load(path)?;
            if CertIdentity::of(&certificate.der()).is_some() {
                return Err(io::Error::other("it holds a member's certificate"));
            }
            Ok(Self { key, certificate, older })
        };
        read().map_err(|why| blame(path, why, "authority"))
    }

    /// Writes a private file with a new key, and a certificate for it that never expires.
    pub fn issue(&self, role: &Role, path: &Path) -> io::Result<()> {
        self.credentials(&role.clone().into())?.save(path)
    }

    pub fn credentials(&self, identity: &CertIdentity) -> io::Result<Credentials> {
        let key = Key::generate()?;
        Credentials::new(self.sign(identity, &key.public()?)?, key, self.trusted())
    }

    pub fn sign(&self, identity: &CertIdentity, key: &PublicKey) -> io::Result<Certificate> {
        let name = match identity.role {
            Role::Server(_) => Some(SERVER_NAME.to_owned()),
            Role::Agent(_) | Role::Simulator => Some(AGENT_NAME.to_owned()),
            _ => None,
        };
        let own = self.key.pair()?;
        let sign = || {
            let mut params = CertificateParams::new(Vec::from_iter(name))?;
            params.distinguished_name.push(DnType::CommonName, identity.role.to_string());
            params.subject_alt_names.push(SanType::URI(identity.uri().try_into()?));
            params.extended_key_usages =
                vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
            let expires = identity.expires.unwrap_or(END_OF_TIME).min(END_OF_TIME);
            params.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(expires);
            params.signed_by(key, &Issuer::new(Self::params(&own), &own))
        };
        Ok(Certificate(sign().map_err(io::Error::other)?.der().to_vec()))
    }
}

/// A key, its certificate, and the authorities to trust.
#[derive(Clone)]
pub struct Credentials {
    pub(crate) key: Key,
    pub(crate) certificate: Certificate,
    /// Newest first, and never empty. The first has signed the certificate.
    pub(crate) authorities: Vec<Certificate>,
    identity: CertIdentity,
}

impl Credentials {
    pub(crate) fn new(certificate: Certificate, key: Key, authorities: Vec<Certificate>) -> io::Result<Self> {
        if authorities.is_empty() {
            return Err(io::Error::other("it holds 1 certificate, and should hold the authority's too"));
        }
        let identity = CertIdentity::of(&certificate.der());
        let identity = identity.ok_or_else(|| io::Error::other("its certificate names no berth role"))?;
        Ok(Self { key, certificate, authorities, identity })
    }

    pub fn load(path: &Path) -> io::Result<Self> {
        load(path)
            .and_then(|(key, certificate, authorities)| Self::new(certificate, key, authorities))
            .map_err(|why| blame(path, why, "credentials"))
    }

    pub fn save(&self, path: &Path) -> io::Result<()> {
        save(path, &self.key, &[std::slice::from_ref(&self.certificate), &self.authorities].concat())
    }

    /// Others from the same cluster. A server of the first release names no authorities, since they never change.
    pub fn with(
        &self,
        key: Key,
        certificate: Certificate,
        authorities: Vec<Certificate>,
    ) -> io::Result<Self> {
        Self::new(
            certificate,
            key,
            if authorities.is_empty() { self.authorities.clone() } else { authorities },
        )
    }

    pub fn trusting_only_its_issuer(mut self) -> Self {
        self.authorities.truncate(1);
        self
    }

    pub fn authorities(&self) -> &[Certificate] {
        &self.authorities
    }

    /// What it shows a peer: its certificate, and each authority's that an older one has signed.
    pub(crate) fn chain(&self) -> Vec<CertificateDer<'static>> {
        let signed = &self.authorities[..self.authorities.len() - 1];
        [&self.certificate].into_iter().chain(signed).map(Certificate::der).collect()
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    pub fn identity(&self) -> &CertIdentity {
        &self.identity
    }

    pub fn role(&self) -> &Role {
        &self.identity.role
    }

    /// Names the cluster, by its authority.
    pub fn cluster(&self) -> Uuid {
        self.authorities[0].cluster()
    }
}

fn blame(path: &Path, why: io::Error, key: &str) -> io::Error {
    let advice = format!("point `{key}` at a file issued for this cluster");
    io::Error::new(why.kind(), format!("{}: {why}; {advice}", path.display()))
}

/// A file's key, its first certificate and the others.
fn load(path: &Path) -> io::Result<(Key, Certificate, Vec<Certificate>)> {
    let pem = fs::read(path)?;
    let key =
        PrivatePkcs8KeyDer::from_pem_slice(&pem).map_err(|_| io::Error::other("it holds no private key"))?;
    let mut found = CertificateDer::pem_slice_iter(&pem).flatten().map(|der| Certificate(der.to_vec()));
    let first = found.next().ok_or_else(|| io::Error::other("it holds no certificate"))?;
    Ok((Key(key.secret_pkcs8_der().to_vec()), first, found.collect()))
}

fn save(path: &Path, key: &Key, certificates: &[Certificate]) -> io::Result<()> {
    let block = |(label, der): (&str, &Vec<u8>)| {
        let lines: String = der.chunks(48).map(|line| STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
    };
    let blocks = certificates.iter().map(|certificate| ("CERTIFICATE", &certificate.0));
    let pem: String = [("PRIVATE KEY", &key.0)].into_iter().chain(blocks).map(block).collect();
    replace_file(path, &pem, 0o600)
}

/// A crash leaves the old contents or the new. The mode holds whatever the umask is.
pub fn replace_file(path: &Path, contents: &str, mode: u32) -> io::Result<()> {
    let draft = path.with_added_extension(Uuid::new_v4().simple().to_string());
    let write = || {
        let mut file = File::options().write(true).create_new(true).mode(mode).open(&draft)?;
        file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(mode))?;
        file.write_all(contents.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    write().map_err(|error| {
        let _ = fs::remove_file(&draft);
        io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
    })
}
