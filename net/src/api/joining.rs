//! Join tokens, and the calls by which members join the cluster, renew their certificates and are removed.

use std::fmt;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use berth_sched::graph::Hardware;
use berth_sched::ledger::Revocations;
use berth_sched::version::{NewIn, ShownSince};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Role::{Admin, Agent, Invited, Login, Server};
use crate::config::ServerAddress;
use crate::transport::codec::Format;
use crate::{Authority, Certificate, Credentials, Invitation, PublicKey, ServerId, Uids, call};

const TOKEN_FORMAT: Format = Format::new("token");
const DAMAGED: &str = "the token is cut short or damaged; copy all that `berth cluster token` prints";
/// The start of every join token's text, which goes on in base64.
const PREFIX: &str = "berth-";

/// What a new server or agent needs in order to join: the servers' addresses, and a short-lived certificate
/// with its key. Even joining thus uses mutual TLS, and the joiner trusts only this cluster's authority.
#[derive(Clone)]
pub struct JoinToken {
    pub credentials: Credentials,
    pub servers: Vec<ServerAddress>,
}

impl JoinToken {
    /// Parses one or more tokens, as a token file has them. Each token may be broken over several lines.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, String> {
        let text: String = text.trim_start_matches('\u{feff}').split_whitespace().collect();
        let bodies = text.strip_prefix(PREFIX).ok_or(DAMAGED)?.split(PREFIX);
        bodies.map(|body| format!("{PREFIX}{body}").parse()).collect()
    }
}

impl fmt::Display for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Credentials { key, certificate, authorities, .. } = &self.credentials;
        let servers = Vec::from_iter(self.servers.iter().map(|server| (server.id, &server.address)));
        let contents = (key, certificate, &authorities[0], servers);
        let bytes = TOKEN_FORMAT.encode_lowest(&contents).map_err(|_| fmt::Error)?;
        write!(f, "{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl std::str::FromStr for JoinToken {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A terminal or a mail program may have broken the token over several lines.
        let text: String = text.trim_start_matches('\u{feff}').split_whitespace().collect();
        let bytes = text.strip_prefix(PREFIX).and_then(|text| URL_SAFE_NO_PAD.decode(text).ok());
        let bytes = bytes.ok_or(DAMAGED)?;
        let (format, body) = TOKEN_FORMAT.open(&bytes).map_err(|error| error.to_string())?;
        let (key, certificate, authority, servers): (_, _, _, Vec<_>) =
            format.last(body).map_err(|_| DAMAGED)?;
        Ok(Self {
            credentials: Credentials::new(certificate, key, vec![authority]).map_err(|_| DAMAGED)?,
            servers: servers.into_iter().map(|(id, address)| ServerAddress { id, address }).collect(),
        })
    }
}

/// Asks the leader for a [`JoinToken`]. The reply is the token's text.
#[derive(Debug, Serialize, Deserialize)]
pub struct Invite {
    pub invitation: Invitation,
    /// The users on whose behalf the invited agents may relay calls.
    pub uids: Uids,
    /// How long the token can be used.
    pub lifetime: Duration,
}

call!(Invite, "invite" -> String, by Admin);

/// Exchanges a join token for a member's certificate. The caller connects with the token's certificate.
#[derive(Debug, Serialize, Deserialize)]
pub struct Join {
    /// The request id, so that a retry by a new server gets the same server id.
    pub id: Uuid,
    /// The public key that the new certificate is for.
    pub key: PublicKey,
    pub joiner: Joiner,
}

/// What kind of member asks to join.
#[derive(Debug, Serialize, Deserialize)]
pub enum Joiner {
    Server {
        /// The `HOST:PORT` at which the other members will reach the server.
        address: String,
    },
    /// An agent, of a compute node or a login node. `rack` and `hardware` are used to add a compute node that
    /// the inventory does not list yet.
    Agent { name: String, rack: Option<String>, hardware: Hardware },
}

/// The new member's certificate, and what it needs in order to trust the other members.
#[derive(Serialize, Deserialize)]
pub struct JoinReply {
    pub certificate: Certificate,
    /// The authority with its private key. Only a server gets it, because servers issue certificates.
    pub authority: Option<Authority>,
    /// The certificates of the authorities to trust, newest first.
    #[serde(with = "ShownSince::<2>")]
    pub authorities: Vec<Certificate>,
}

call!(Join, "join" -> JoinReply, by Invited(_));

/// Asks any server for a new certificate for this key, with the caller's identity and a later expiry.
#[derive(Debug, Serialize, Deserialize)]
pub struct Renew(pub PublicKey);

/// A certificate that a server has just issued.
#[derive(Debug, Serialize, Deserialize)]
pub struct Issued {
    pub certificate: Certificate,
    /// The certificates of the authorities to trust, newest first.
    #[serde(with = "ShownSince::<2>")]
    pub authorities: Vec<Certificate>,
}

call!(Renew, "renew" -> Issued, by Admin | Agent(_) | Login(_));

/// Asks for a certificate for a named admin. The certificate can later be revoked by that name.
#[derive(Debug, Serialize, Deserialize)]
pub struct IssueAdmin {
    #[serde(with = "NewIn::<2>")]
    pub name: String,
    pub key: PublicKey,
}

call!(IssueAdmin, "issue-admin" -> Issued, by Admin);

/// Gives the cluster a new authority, with a new key. Nothing changes if an earlier replacement is
/// unfinished, which is so until [`RetireAuthorities`].
#[derive(Debug, Serialize, Deserialize)]
pub struct ReplaceAuthority(#[serde(with = "NewIn::<2>")] pub ());

call!(ReplaceAuthority, "replace-authority" -> (), by Admin);

/// Makes the cluster stop trusting every authority but its newest.
#[derive(Debug, Serialize, Deserialize)]
pub struct RetireAuthorities {
    /// Whether to go ahead although some servers or nodes are not known to have new certificates.
    #[serde(with = "NewIn::<2>")]
    pub force: bool,
    /// Whether only to check, so that the caller can renew its own certificate first.
    pub is_dry_run: bool,
}

call!(RetireAuthorities, "retire-authorities" -> (), by Admin);

/// Asks another server for the private key of the authority with this certificate. The reply is `None` if
/// that server lacks the key. Keys travel this way so that they stay out of the log and out of backups.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetAuthority(#[serde(with = "NewIn::<2>")] pub Certificate);

call!(GetAuthority, "share-authority" -> Option<Authority>, by Server(_));

/// Asks a server or an agent for the certificate of the authority that signed its current certificate.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowIssuer(#[serde(with = "NewIn::<2>")] pub ());

call!(ShowIssuer, "issuer" -> Certificate, by Server(_));

/// Sends the hardware that a starting agent has found. The leader drains a node that has less than the
/// inventory says.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReportHardware {
    pub node: String,
    pub hardware: Hardware,
}

call!(ReportHardware, "declare" -> (), by Agent(node) if call => *node == call.node);

/// Adds a server that has its certificate to the Raft membership: first as a learner, and as a voter once it
/// has caught up. An admin may make this call, and so may that server itself.
#[derive(Debug, Serialize, Deserialize)]
pub struct AddServer(pub ServerAddress);

impl crate::Call for AddServer {
    const METHOD: &'static str = "seat";
    type Reply = ();

    fn permits(&self, caller: &crate::Role) -> bool {
        [Admin, Server(self.0.id)].contains(caller)
    }
}

/// Removes a member from the cluster, and revokes its certificates.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveMember {
    /// The request id, by which the ledger recognizes a retry.
    pub id: Uuid,
    pub member: MemberRef,
}

/// Names the member that [`RemoveMember`] removes.
#[derive(Debug, Serialize, Deserialize)]
pub enum MemberRef {
    Server(ServerId),
    /// The agent of the node or login host with this name.
    Agent(String),
    /// Every admin certificate that has been issued under this name so far.
    Admin(#[serde(with = "NewIn::<2>")] String),
}

call!(RemoveMember, "expel" -> (), by Admin);

/// Asks any server for its [`Roster`], which may lag behind the leader's.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowRoster;

/// The cluster's servers, and the record of which certificates no longer count.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Roster {
    pub servers: Vec<ServerAddress>,
    pub revocations: Revocations,
}

call!(ShowRoster, "roster" -> Roster, by Admin | Agent(_) | Login(_));
