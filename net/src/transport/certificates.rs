//! Keys and certificates. Each cluster has one certificate authority, which signs a [`CertIdentity`] into
//! every member's certificate.

use std::io;
use std::path::Path;
use std::time::Duration;

use berth_sched::version::Since;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    PublicKeyData, SanType,
};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{CertIdentity, Role, codec, pem_file};

/// The TLS name that a caller expects of a server. Only servers' certificates carry it, so that no other
/// member can pose as a server.
pub(crate) const SERVER_NAME: &str = "server.berth";
/// The TLS name that a caller expects of an agent. Only the certificates of agents carry it.
pub(crate) const AGENT_NAME: &str = "agent.berth";
/// The signature algorithm of every key. P-256 handshakes are several times as fast as those of the default,
/// P-384.
const ALGORITHM: &rcgen::SignatureAlgorithm = &rcgen::PKCS_ECDSA_P256_SHA256;
/// The start of the URI by which the certificate of every authority after the first names its cluster.
const CLUSTER_URI: &str = "berth-cluster:";

/// The expiry of a certificate that should never expire: the year 4000, in Unix seconds.
const END_OF_TIME: u64 = 64_060_588_800;

/// A private key, in PKCS #8.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key(pub(super) Vec<u8>);

/// The raw bytes of a public key, which a member sends in order to have a certificate made for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PublicKey(Vec<u8>);

/// An X.509 certificate, in DER.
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

    /// The id of the cluster that this authority's certificate belongs to. The id is the digest of the first
    /// authority's certificate, and later authorities repeat it in a URI.
    fn cluster(&self) -> Uuid {
        let der = self.der();
        let named = webpki::EndEntityCert::try_from(&der).ok().and_then(|parsed| {
            parsed.valid_uri_names().find_map(|uri| uri.strip_prefix(CLUSTER_URI)?.parse().ok())
        });
        named.unwrap_or_else(|| Uuid::from_bytes(codec::digest(&self.0)))
    }
}

/// A cluster's certificate authority, with its private key.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    key: Key,
    certificate: Certificate,
    /// The certificates of earlier authorities that are still trusted, newest first.
    #[serde(with = "Since::<2>")]
    older: Vec<Certificate>,
}

impl Authority {
    /// Makes the first authority of a new cluster.
    pub fn generate() -> io::Result<Self> {
        let key = Key::generate()?;
        let pair = key.pair()?;
        let certificate = Self::params(&pair).self_signed(&pair).map_err(io::Error::other)?;
        Ok(Self { key, certificate: Certificate(certificate.der().to_vec()), older: Vec::new() })
    }

    /// Makes an authority with a new key to replace this one. This authority signs its successor's
    /// certificate, so that members who know only this authority trust the successor too.
    pub fn successor(&self) -> io::Result<Self> {
        let old_pair = self.key.pair()?;
        let issuer = Issuer::new(Self::params(&old_pair), &old_pair);
        let key = Key::generate()?;
        let pair = key.pair()?;
        let mut params = Self::params(&pair);
        let cluster = format!("{CLUSTER_URI}{}", self.certificate.cluster());
        params.subject_alt_names.push(SanType::URI(cluster.try_into().map_err(io::Error::other)?));
        let signed = params.signed_by(&pair, &issuer).map_err(io::Error::other)?;
        Ok(Self { key, certificate: Certificate(signed.der().to_vec()), older: self.trusted() })
    }

    pub fn certificate(&self) -> &Certificate {
        &self.certificate
    }

    /// The certificates that members should trust: this authority's, and then those of the older authorities.
    pub fn trusted(&self) -> Vec<Certificate> {
        [std::slice::from_ref(&self.certificate), &self.older].concat()
    }

    /// A copy of this authority with another list of older authorities to trust.
    pub fn with_older(&self, older: Vec<Certificate>) -> Self {
        Self { older, ..self.clone() }
    }

    /// The parameters of an authority's certificate. The authority's name is derived from its key, so that a
    /// loaded authority can sign without parsing its own certificate.
    fn params(key: &KeyPair) -> CertificateParams {
        let mut params = CertificateParams::default();
        let name = Uuid::from_bytes(codec::digest(key.public_key_raw()));
        params.distinguished_name.push(DnType::CommonName, format!("berth cluster {name}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
    }

    pub fn save(&self, path: &Path) -> io::Result<()> {
        pem_file::save(path, &self.key, &self.trusted())
    }

    pub fn load(path: &Path) -> io::Result<Self> {
        let read = || {
            let (key, certificate, older) = pem_file::load(path)?;
            if CertIdentity::of(&certificate.der()).is_some() {
                return Err(io::Error::other("it holds a member's certificate"));
            }
            Ok(Self { key, certificate, older })
        };
        read().map_err(|why| with_advice(path, why, "authority"))
    }

    /// Writes a credentials file for a role, with a new key and a certificate that never expires.
    pub fn issue(&self, role: &Role, path: &Path) -> io::Result<()> {
        self.credentials(&role.clone().into())?.save(path)
    }

    /// Makes a new key, and a certificate for it with this identity.
    pub fn credentials(&self, identity: &CertIdentity) -> io::Result<Credentials> {
        let key = Key::generate()?;
        Credentials::new(self.sign(identity, &key.public()?)?, key, self.trusted())
    }

    /// Makes a certificate that binds an identity to a public key.
    pub fn sign(&self, identity: &CertIdentity, key: &PublicKey) -> io::Result<Certificate> {
        let name = match identity.role {
            Role::Server(_) => Some(SERVER_NAME.to_owned()),
            Role::Agent(_) | Role::Simulator => Some(AGENT_NAME.to_owned()),
            _ => None,
        };
        let pair = self.key.pair()?;
        let sign = || {
            let mut params = CertificateParams::new(Vec::from_iter(name))?;
            params.distinguished_name.push(DnType::CommonName, identity.role.to_string());
            params.subject_alt_names.push(SanType::URI(identity.uri().try_into()?));
            params.extended_key_usages =
                vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
            let expires = identity.expires.unwrap_or(END_OF_TIME).min(END_OF_TIME);
            params.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(expires);
            params.signed_by(key, &Issuer::new(Self::params(&pair), &pair))
        };
        Ok(Certificate(sign().map_err(io::Error::other)?.der().to_vec()))
    }
}

/// What a process needs for mutual TLS: its key, its certificate, and the authorities that it trusts.
#[derive(Clone)]
pub struct Credentials {
    pub(crate) key: Key,
    pub(crate) certificate: Certificate,
    /// The certificates of the trusted authorities, newest first. The list is never empty, and its first
    /// authority has signed `certificate`.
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
        pem_file::load(path)
            .and_then(|(key, certificate, authorities)| Self::new(certificate, key, authorities))
            .map_err(|why| with_advice(path, why, "credentials"))
    }

    pub fn save(&self, path: &Path) -> io::Result<()> {
        let certificates = [std::slice::from_ref(&self.certificate), &self.authorities].concat();
        pem_file::save(path, &self.key, &certificates)
    }

    /// New credentials for the same cluster. If `authorities` is empty, the current ones are kept: a server
    /// of release 0.1 sends none, because its authority never changes.
    pub fn with(
        &self,
        key: Key,
        certificate: Certificate,
        authorities: Vec<Certificate>,
    ) -> io::Result<Self> {
        let authorities = if authorities.is_empty() { self.authorities.clone() } else { authorities };
        Self::new(certificate, key, authorities)
    }

    /// These credentials, without any authority but the one that signed their certificate.
    pub fn trusting_only_its_issuer(mut self) -> Self {
        self.authorities.truncate(1);
        self
    }

    pub fn authorities(&self) -> &[Certificate] {
        &self.authorities
    }

    /// The chain to show to a peer: this certificate, and then those of all the authorities but the oldest. A
    /// peer that trusts only an older authority can follow the chain to it.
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

    /// The id of the cluster that issued these credentials.
    pub fn cluster(&self) -> Uuid {
        self.authorities[0].cluster()
    }
}

/// Adds the file's path to an error, and advice to correct the config key that names the file.
fn with_advice(path: &Path, why: io::Error, config_key: &str) -> io::Error {
    let advice = format!("point `{config_key}` at a file issued for this cluster");
    io::Error::new(why.kind(), format!("{}: {why}; {advice}", path.display()))
}
