//! The PEM files that store credentials and authorities: one private key, followed by certificates.

use std::path::Path;
use std::{fs, io};

use pem::{EncodeConfig, LineEnding, Pem};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};

use super::{Certificate, Key};
use crate::replace_file;

const ENCODING: EncodeConfig = EncodeConfig::new().set_line_ending(LineEnding::LF);

/// Returns a file's key, its first certificate, and its other certificates.
pub(super) fn load(path: &Path) -> io::Result<(Key, Certificate, Vec<Certificate>)> {
    let text = fs::read(path)?;
    let key =
        PrivatePkcs8KeyDer::from_pem_slice(&text).map_err(|_| io::Error::other("it holds no private key"))?;
    let mut found = CertificateDer::pem_slice_iter(&text).flatten().map(|der| Certificate(der.to_vec()));
    let first = found.next().ok_or_else(|| io::Error::other("it holds no certificate"))?;
    Ok((Key(key.secret_pkcs8_der().to_vec()), first, found.collect()))
}

/// Writes a key and certificates to a file that only its owner can read.
pub(super) fn save(path: &Path, key: &Key, certificates: &[Certificate]) -> io::Result<()> {
    let mut text = pem::encode_config(&Pem::new("PRIVATE KEY", key.0.clone()), ENCODING);
    for certificate in certificates {
        text += &pem::encode_config(&Pem::new("CERTIFICATE", certificate.0.clone()), ENCODING);
    }
    replace_file(path, &text, 0o600)
}

#[test]
fn a_saved_file_has_lines_of_64_characters_that_end_in_line_feeds() {
    let dir = tempfile::TempDir::new().unwrap();
    let path = dir.path().join("saved.pem");
    save(&path, &Key(vec![0; 51]), &[Certificate(vec![255])]).unwrap();
    let expected = format!(
        "-----BEGIN PRIVATE KEY-----\n{}\nAAAA\n-----END PRIVATE KEY-----\n\
         -----BEGIN CERTIFICATE-----\n/w==\n-----END CERTIFICATE-----\n",
        "A".repeat(64)
    );
    assert_eq!(fs::read_to_string(&path).unwrap(), expected);
}
