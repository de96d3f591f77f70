//! What a user may do without the admin's certificate, and which certificates no longer count.

use std::fmt::Display;

use berth_sched::job::Uid;
use berth_sched::ledger::Members;
use berth_sched::policy::Queues;

use crate::{Badge, Fault, Ground, Invitation, Role};

/// Refuses a member that has been removed, and the token that it came with.
pub fn check_member(members: &Members, badge: &Badge) -> Result<(), Fault> {
    let Badge { role, epoch, .. } = badge;
    let is_in = match role {
        Role::Server(id) => members.admits_server(*id),
        Role::Agent(name) | Role::Login(name) => members.admits_agent(name, *epoch),
        Role::Invited(Invitation::Server) => members.admits_new_server(*epoch),
        Role::Admin => members.admits_admin(badge.admin_name(), *epoch),
        Role::Invited(_) | Role::Simulator | Role::User(_) => true,
    };
    match role {
        _ if is_in => Ok(()),
        Role::Invited(_) => Err(stale_token("a server")),
        Role::Admin => {
            Err(Fault::Refused(format!("the certificate of admin `{}` is revoked", badge.admin_name())))
        }
        _ => Err(Fault::Removed(role.to_string())),
    }
}

pub fn stale_token(removed: &str) -> Fault {
    Fault::Refused(format!("this token is older than the removal of {removed}; ask for a new one"))
}

fn forbidden(why: String) -> Fault {
    Fault::Declined(Ground::Forbidden, why)
}

pub fn needs_admin(user: Uid) -> Fault {
    forbidden(format!("that needs the admin's certificate, which user {} lacks", user.0))
}

/// An admin asks as nobody in particular.
pub fn check_owner(job: impl Display, owner: Uid, asker: Option<Uid>) -> Result<(), Fault> {
    match asker.is_none_or(|asker| asker == owner) {
        true => Ok(()),
        false => Err(forbidden(format!("job {job} belongs to user {}", owner.0))),
    }
}

/// Another user sees only a job's program, since its arguments may hold a password.
pub fn hide_arguments(job: &mut super::view::Job, asker: Option<Uid>) {
    if asker.is_some_and(|asker| asker != Uid(job.user)) {
        job.command.truncate(1);
    }
}

pub fn check_user(asker: Option<Uid>, user: Uid) -> Result<(), Fault> {
    match asker.filter(|&asker| asker != user) {
        None => Ok(()),
        Some(asker) => Err(forbidden(format!("user {} cannot act as user {}", asker.0, user.0))),
    }
}

/// `queue` is empty for the default one.
pub fn check_urgency(queues: &Queues, queue: &str, urgency: Option<u8>) -> Result<(), Fault> {
    if urgency > Some(queues.highest_urgency(queue)) {
        return Err(forbidden(queues.describe_highest_urgency(queue)));
    }
    Ok(())
}
