//! Letting servers and agents in, renewing their certificates, and removing them.

use std::time::Duration;

use berth_net::config::{Member, has_port};
use berth_net::joining::{Declare, Expel, Invite, Join, Joiner, Leaver, Renew, Roster, Seat, Token, Welcome};
use berth_net::{Authority, Badge, Certificate, Fault, Invitation, Role, ServerId};
use berth_sched::graph::Hardware;
use berth_sched::job::Uid;
use berth_sched::ledger::{Command, Ledger, MemberChange, Reply};
use berth_sched::text::hostlist;

use super::Server;
use super::clients::request_key;
use crate::rights::{check_member, stale_token};

/// Whose request ids these are.
const ADMIN: Uid = Uid(0);
const MAX_TOKEN_LIFETIME: Duration = Duration::from_secs(366 * 86_400);

fn refused(why: impl ToString) -> Fault {
    Fault::Refused(why.to_string())
}

impl Server {
    fn authority(&self) -> Result<&Authority, Fault> {
        let id = self.replica.id();
        let missing =
            || refused(format!("server {id} issues no certificates: its config has no `authority`"));
        self.authority.as_ref().ok_or_else(missing)
    }

    pub(super) fn servers(&self) -> Vec<Member> {
        self.replica.addresses().into_iter().map(|(id, address)| Member { id, address }).collect()
    }

    pub(super) fn roster(&self) -> Roster {
        Roster { servers: self.servers(), members: self.replica.read(|ledger| ledger.members().clone()) }
    }

    pub(super) async fn invite(
        &self,
        Invite { invitation, uids, lifetime }: Invite,
    ) -> Result<String, Fault> {
        if let Invitation::Agent(names) | Invitation::Login(names) = &invitation {
            hostlist::expand(names).map_err(refused)?;
        }
        if lifetime.is_zero() || lifetime > MAX_TOKEN_LIFETIME {
            return Err(refused("a token must last for some time, and a year at most"));
        }
        let epoch = self.read(|ledger| Ok(ledger.members().epoch())).await?;
        let badge = Badge { role: Role::Invited(invitation), uids, epoch, expires: None }.lasting(lifetime);
        let credentials = self.authority()?.credentials(&badge).map_err(refused)?;
        Ok(Token { credentials, servers: self.servers() }.to_string())
    }

    pub(super) async fn join(&self, token: Badge, call: Join) -> Result<Welcome, Fault> {
        let (authority, members) =
            (self.authority()?, self.read(|ledger| Ok(ledger.members().clone())).await?);
        check_member(&members, &token)?;
        let check_name = |names: &str, name: &String| match hostlist::expand(names).map_err(refused)? {
            all if !all.contains(name) => {
                Err(refused(format!("this token is for {names}, not `{name}`; see --name")))
            }
            _ if !members.admits_agent(name, token.epoch) => Err(stale_token(name)),
            _ => Ok(name.clone()),
        };
        let role = match (&token.role, &call.joiner) {
            (Role::Invited(Invitation::Server), Joiner::Server { address }) => {
                Role::Server(self.number(&call, address).await?)
            }
            (Role::Invited(Invitation::Login(names)), Joiner::Agent { name, .. }) => {
                Role::Login(check_name(names, name)?)
            }
            (Role::Invited(Invitation::Agent(names)), Joiner::Agent { name, rack, hardware }) => {
                let name = check_name(names, name)?;
                self.list(&name, rack.as_deref(), hardware).await?;
                Role::Agent(name)
            }
            _ => return Err(refused("this token is for another kind of member; see `berth cluster token`")),
        };
        let shared = matches!(role, Role::Server(_)).then(|| authority.clone());
        let badge = Badge { role, epoch: members.epoch(), ..token };
        Ok(Welcome { certificate: self.renew(badge, Renew(call.key))?, authority: shared })
    }

    async fn number(&self, call: &Join, address: &str) -> Result<u64, Fault> {
        if !has_port(address) {
            return Err(refused("a server's address must be HOST:PORT"));
        }
        if let Some(Member { id, .. }) = self.servers().into_iter().find(|server| server.address == address) {
            return Err(refused(format!(
                "server {id} is at {address}; first run `berth cluster remove {id}`"
            )));
        }
        let command = Command::Members(MemberChange::Number(self.highest_id()));
        match self.replica.propose(Some(request_key(ADMIN, call.id, call)?), command).await? {
            Reply::Numbered(id) => Ok(id),
            _ => Err(refused("that request id has been used")),
        }
    }

    /// Adds a node that the inventory lacks, as its agent found it.
    async fn list(&self, name: &str, rack: Option<&str>, hardware: &Hardware) -> Result<(), Fault> {
        let graph = self.read(|ledger| ledger.graph().cloned()).await?;
        if graph.node(name).is_none() {
            let addition = hardware.as_node(&graph, rack, name).map_err(refused)?;
            self.replica.propose(None, Command::Attach(addition)).await?;
        }
        Ok(())
    }

    pub(super) fn renew(&self, badge: Badge, Renew(key): Renew) -> Result<Certificate, Fault> {
        self.authority()?.sign(&badge.lasting(self.certificates.lifetime), &key).map_err(refused)
    }

    pub(super) async fn declare(&self, Declare { node, hardware }: Declare) -> Result<(), Fault> {
        // An admin's own reason for draining it stays.
        let shortfall = |ledger: &Ledger| {
            let id = ledger.node_id(&node)?;
            let is_drained = ledger.nodes().get(&id).is_some_and(|node| node.drained.is_some());
            Ok(hardware.shortfall(ledger.graph()?, id).filter(|_| !is_drained))
        };
        if let Some(reason) = self.read(shortfall).await? {
            self.replica.propose(None, Command::Drain { nodes: vec![node], reason }).await?;
        }
        Ok(())
    }

    pub(super) async fn seat(&self, Seat(Member { id, address }): Seat) -> Result<(), Fault> {
        let members = self.read(|ledger| Ok(ledger.members().clone())).await?;
        check_member(&members, &Role::Server(id).into())?;
        if !members.has_numbered(id) && !self.replica.members().contains(&id) {
            return Err(refused(format!("no server {id} has joined; start one with `berth server --join`")));
        }
        self.replica.add_server(id, &address).await
    }

    fn highest_id(&self) -> ServerId {
        self.replica.members().into_iter().max().unwrap_or(0)
    }

    pub(super) async fn expel(&self, Expel { id, member }: Expel) -> Result<(), Fault> {
        let key = Some(request_key(ADMIN, id, &member)?);
        let change = async |key, change| self.replica.propose(key, Command::Members(change)).await.map(drop);
        let server = match member {
            Leaver::Agent(name) => return change(key, MemberChange::Expel(name)).await,
            Leaver::Server(server) => server,
        };
        if !self.read(|ledger| Ok(ledger.members().has_numbered(server))).await? {
            if !(1..=self.highest_id()).contains(&server) {
                return Err(refused(format!("there is no server {server}; `berth status` lists them")));
            }
            // Its id must not be given out again, even if this goes no further.
            change(None, MemberChange::Reserve(server)).await?;
        }
        self.replica.remove_server(server).await?;
        change(key, MemberChange::Retire(server)).await?;
        // A learner may have asked for its seat again meanwhile.
        self.replica.remove_server(server).await
    }
}
