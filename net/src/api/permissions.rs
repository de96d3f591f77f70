//! What a user may do without the admin's certificate, and which certificates no longer count.

use std::fmt::Display;

use berth_sched::job::Uid;
use berth_sched::ledger::Revocations;
use berth_sched::policy::Queues;

use crate::{CertIdentity, Invitation, RefusalKind, Role, RpcError};

/// Refuses a member that has been removed, and the token that it came with.
pub fn check_member(members: &Revocations, identity: &CertIdentity) -> Result<(), RpcError> {
    let CertIdentity { role, epoch, .. } = identity;
    let is_in = match role {
        Role::Server(id) => members.admits_server(*id),
        Role::Agent(name) | Role::Login(name) => members.admits_agent(name, *epoch),
        Role::Invited(Invitation::Server) => members.admits_new_server(*epoch),
        Role::Admin => members.admits_admin(identity.admin_name(), *epoch),
        Role::Invited(_) | Role::Simulator | Role::User(_) => true,
    };
    match role {
        _ if is_in => Ok(()),
        Role::Invited(_) => Err(stale_token("a server")),
        Role::Admin => {
            Err(RpcError::Refused(format!("the certificate of admin `{}` is revoked", identity.admin_name())))
        }
        _ => Err(RpcError::Removed(role.to_string())),
    }
}

pub fn stale_token(removed: &str) -> RpcError {
    RpcError::Refused(format!("this token is older than the removal of {removed}; ask for a new one"))
}

fn forbidden(why: String) -> RpcError {
    RpcError::Declined(RefusalKind::Forbidden, why)
}

pub fn needs_admin(user: Uid) -> RpcError {
    forbidden(format!("that needs the admin's certificate, which user {} lacks", user.0))
}

/// An admin asks as nobody in particular.
pub fn check_owner(job: impl Display, owner: Uid, caller: Option<Uid>) -> Result<(), RpcError> {
    if caller.is_none_or(|caller| caller == owner) {
        Ok(())
    } else {
        Err(forbidden(format!("job {job} belongs to user {}", owner.0)))
    }
}

/// Another user sees only a job's program, since its arguments may hold a password.
pub fn hide_arguments(job: &mut super::view::Job, caller: Option<Uid>) {
    if caller.is_some_and(|caller| caller != Uid(job.user)) {
        job.command.truncate(1);
    }
}

pub fn check_user(caller: Option<Uid>, user: Uid) -> Result<(), RpcError> {
    match caller.filter(|&caller| caller != user) {
        None => Ok(()),
        Some(caller) => Err(forbidden(format!("user {} cannot act as user {}", caller.0, user.0))),
    }
}

/// `queue` is empty for the default one.
pub fn check_urgency(queues: &Queues, queue: &str, urgency: Option<u8>) -> Result<(), RpcError> {
    if urgency > Some(queues.highest_urgency(queue)) {
        return Err(forbidden(queues.describe_highest_urgency(queue)));
    }
    Ok(())
}
