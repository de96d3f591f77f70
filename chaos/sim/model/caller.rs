//! A person's command line: the real client, which finds the leader and retries. The answer to every write
//! that has a request id is checked against the log.

use std::sync::{Arc, Mutex};

use berth_net::api::control::Control;
use berth_net::api::jobs::Submit;
use berth_net::api::joining::RemoveMember;
use berth_net::api::tokens::CreateApiToken;
use berth_net::codec::Format;
use berth_net::{Call, CertIdentity, Client, Role, RpcError, codec, lock};
use berth_sched::job::{JobId, Uid};
use berth_sched::ledger::{Reply, RequestKey};
use serde::Serialize;
use tokio::time::timeout;
use uuid::Uuid;

use super::Host;
use super::network::Socket;
use crate::dice::{any_scale, one_in};
use crate::trace;
use crate::world::World;

/// The name in the certificate of every simulated admin.
pub(super) const ADMIN_NAME: &str = "ada";

/// A call that has a request id, so that the ledger carries it out at most once.
pub(crate) trait Write: Call {
    /// The key that the log entry of this call must have.
    fn key(&self) -> RequestKey;

    /// The ledger's reply that the handler must have had, to give this reply.
    fn ledger_reply(_: &Self::Reply) -> Reply {
        Reply::Done
    }
}

fn request_key(user: Uid, id: Uuid, payload: &impl Serialize) -> RequestKey {
    let digest = codec::digest(&Format::new("request").encode_lowest(payload).unwrap());
    RequestKey { user, id, digest }
}

impl Write for Submit {
    fn key(&self) -> RequestKey {
        request_key(self.user, self.id, &self.job)
    }

    fn ledger_reply(job: &JobId) -> Reply {
        Reply::Submitted(*job)
    }
}

impl Write for Control {
    fn key(&self) -> RequestKey {
        request_key(self.user, self.id, &self.action)
    }
}

impl Write for CreateApiToken {
    fn key(&self) -> RequestKey {
        request_key(self.user, Uuid::from_bytes(self.hash), self)
    }

    fn ledger_reply(token: &u64) -> Reply {
        Reply::Numbered(*token)
    }
}

impl Write for RemoveMember {
    fn key(&self) -> RequestKey {
        request_key(Uid(0), self.id, &self.member)
    }
}

/// Makes calls with the rights of one user, or of an admin.
#[derive(Clone)]
pub(crate) struct Caller {
    socket: Socket,
    /// It is kept from call to call, so it often tries a deposed leader first.
    client: Arc<Mutex<Client>>,
}

impl Caller {
    pub(crate) fn user(world: &Arc<World>, uid: Uid) -> Self {
        Self::new(world, Role::User(uid).into())
    }

    pub(crate) fn admin(world: &Arc<World>) -> Self {
        // The highest epoch keeps the certificate valid, as if it were issued again after each revocation.
        Self::new(world, CertIdentity { label: ADMIN_NAME.into(), epoch: u64::MAX, ..Role::Admin.into() })
    }

    fn new(world: &Arc<World>, identity: CertIdentity) -> Self {
        let socket = Socket::new(world, Host::Client, identity, world.environment.clone());
        let client = Client::over(socket.clone(), &world.setup.client_config);
        Self { socket, client: Arc::new(Mutex::new(client)) }
    }

    /// Makes a call until it has a final answer. Now and then it interrupts the call and makes it again, as
    /// an impatient person would.
    pub(super) async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, RpcError> {
        let client = lock(&self.client).clone();
        if one_in(5)
            && let Ok(answer) = timeout(any_scale(1..=30), client.call_without_timeout(call)).await
        {
            return answer;
        }
        self.call_without_interrupting(call).await
    }

    /// Makes a call until it has a final answer.
    pub(super) async fn call_without_interrupting<C: Call>(&self, call: &C) -> Result<C::Reply, RpcError> {
        let mut client = lock(&self.client).clone();
        loop {
            match client.call(call).await {
                Err(error) if !error.is_final() => {}
                answer => return answer,
            }
            // The client gave up. All the servers that it knew may have left, so start again from the config.
            client = Client::over(self.socket.clone(), &self.socket.world.setup.client_config);
            *lock(&self.client) = client.clone();
        }
    }

    /// Makes a write as [`Self::call`] does, and checks its answer against the log.
    pub(crate) async fn write<W: Write>(&self, write: &W) -> Result<W::Reply, RpcError> {
        let checker = &self.socket.world.checker;
        let committed_before = lock(checker).history.committed();
        let answer = self.call(write).await;
        let ledger_answer = answer.as_ref().map(W::ledger_reply);
        trace::event(format!("{} is told {ledger_answer:?} for `{}`", self.socket.identity.role, W::METHOD));
        lock(checker).history.check_answer(write.key(), committed_before, ledger_answer);
        answer
    }
}
