//! The way in for every call: the checks that all callers must pass, and the table that takes each call to
//! its handler.
//!
//! Which roles may make a call is declared with the call, in `berth_net::api`, and checked by
//! `Incoming::answer`.

use std::sync::Arc;

use berth_net::api::accounting::*;
use berth_net::api::agents::*;
use berth_net::api::allocations::{ListAllocations, Match, Release, ShowAllocation};
use berth_net::api::bridge::BridgeSync;
use berth_net::api::control::*;
use berth_net::api::events::ListEvents;
use berth_net::api::jobs::*;
use berth_net::api::joining::{
    AddServer, GetAuthority, Invite, IssueAdmin, Join, RemoveMember, Renew, ReplaceAuthority, ReportHardware,
    RetireAuthorities, ShowIssuer, ShowRoster,
};
use berth_net::api::measurements::ShowMeasurements;
use berth_net::api::overview::ShowOverview;
use berth_net::api::permissions;
use berth_net::api::queues::*;
use berth_net::api::resources::*;
use berth_net::api::servers::*;
use berth_net::api::tokens::{CheckApiToken, CreateApiToken, ListApiTokens, RenewApiToken, RevokeApiToken};
use berth_net::{Call, EncodedReply, Incoming, Role, RpcError};
use berth_raft::Replica;
use tokio::runtime::Handle;

use super::{PAGE, Server, ShowCheckpoint, account_views, formatted, queue_views, stats, views};
use berth_actors::Actors;
use berth_net::api::resources::ListVolumes;

impl Server {
    /// Answers one call, from anyone.
    ///
    /// Raft's calls are answered on the calling thread, which is one of the network's. So are those for the
    /// actors, or a pass would wait behind every agent's report. Any other call may wait for the ledger's lock,
    /// so it moves to the runtime for calls.
    pub async fn answer(self: Arc<Self>, incoming: Incoming) -> EncodedReply {
        // A removed member is refused, except that a removed server may still ask whether it is a member.
        if !Replica::is_membership_check(&incoming)
            && let Err(error) = self
                .replica
                .read_revocations(|revocations| permissions::check_member(revocations, incoming.identity()))
        {
            return incoming.refuse(error);
        }
        if let Err(error) = self.replica.check_caller(&incoming) {
            return incoming.refuse(error);
        }
        if Replica::is_from_raft(&incoming) {
            return Box::pin(self.replica.answer(incoming)).await;
        }
        if Actors::is_for_actor(&incoming) && matches!(incoming.identity().role, Role::Server(_)) {
            return Box::pin(self.actors.answer_for_actor(incoming)).await;
        }
        let calls = self.calls_runtime.clone();
        let answer = async move {
            match self.check_node(&incoming).await {
                // These are most of a large cluster's calls, and each agent has two of them open all the
                // time.
                Ok(()) if Actors::is_from_agent(&incoming) => self.actors.answer_agent(incoming).await,
                // The future of `route` is as large as the largest handler's. Boxed, it is not copied on each
                // move.
                Ok(()) => match admin_name(&incoming) {
                    Some(name) => berth_raft::as_admin(name, Box::pin(self.route(incoming))).await,
                    None => Box::pin(self.route(incoming)).await,
                },
                Err(error) => incoming.refuse(error),
            }
        };
        if Handle::current().id() == calls.id() {
            return answer.await;
        }
        calls
            .spawn(answer)
            .await
            .unwrap_or_else(|error| EncodedReply::refusal(&[], RpcError::unavailable(error)))
    }

    /// Refuses the agent of a node that is not in the inventory. This server may be behind the one that added
    /// the node, so only an up-to-date leader gives a final refusal.
    async fn check_node(&self, incoming: &Incoming) -> Result<(), RpcError> {
        let Role::Agent(node) = &incoming.identity().role else { return Ok(()) };
        if incoming.method() == Probe::METHOD || self.replica.read(|ledger| ledger.node_id(node).is_ok()) {
            return Ok(());
        }
        Box::pin(self.read(|ledger| ledger.node_id(node).map(drop))).await
    }

    /// Passes a call to its handler. A call that is not listed here is for the actors or for Raft.
    async fn route(&self, incoming: Incoming) -> EncodedReply {
        // `None` for every caller that is not a user, such as an admin.
        let caller = incoming.user();
        match incoming.method() {
            Probe::METHOD => incoming.answer(|call| self.probe(call)).await,
            Submit::METHOD => incoming.answer(|call| self.submit(caller, call)).await,
            DryRun::METHOD => incoming.answer(|call| self.dry_run(caller, call)).await,
            Why::METHOD => incoming.answer(|call| self.why(caller, call)).await,
            KeepAlive::METHOD => incoming.answer(|call| self.keep_alive(caller, call)).await,
            Control::METHOD => incoming.answer(|call| self.control(caller, call)).await,
            Match::METHOD => incoming.answer(|call| self.match_now(caller, call)).await,
            Release::METHOD => incoming.answer(|call| self.release(caller, call)).await,
            ShowAllocation::METHOD => incoming.answer(|call| self.show_allocation(call)).await,
            ListAllocations::METHOD => incoming.answer(|call| self.list_allocations(call)).await,
            BridgeSync::METHOD => incoming.answer(|call| self.sync_bridge(call)).await,
            ListJobs::METHOD => incoming.answer(|call| self.list_jobs(caller, call)).await,
            ShowJob::METHOD => incoming.answer(|call| self.show_job(caller, call)).await,
            ShowOverview::METHOD => incoming.answer(|ShowOverview| self.overview()).await,
            ListNodes::METHOD => incoming.answer(|ListNodes| self.list_nodes()).await,
            ListResources::METHOD => incoming.answer(|ListResources| self.read(views::resources)).await,
            ListQuarantine::METHOD => incoming.answer(|ListQuarantine| self.read(views::quarantine)).await,
            ListVolumes::METHOD => incoming.answer(|ListVolumes(())| self.read(views::volumes)).await,
            ListQueues::METHOD => incoming.answer(|ListQueues| self.read(queue_views::queues)).await,
            ShowSettings::METHOD => incoming.answer(|ShowSettings| self.read(queue_views::settings)).await,
            ListUsage::METHOD => incoming.answer(|ListUsage| self.read(queue_views::usage_by_user)).await,
            ListAccounts::METHOD => {
                incoming.answer(|ListAccounts(())| self.read(account_views::accounts)).await
            }
            ListQos::METHOD => incoming.answer(|ListQos(())| self.read(account_views::qos)).await,
            ListDelays::METHOD => incoming.answer(|ListDelays(())| self.read(account_views::delays)).await,
            SumUse::METHOD => incoming.answer(|call| self.sum_use(caller, call)).await,
            ListAdminActions::METHOD => incoming.answer(|call| self.list_admin_actions(call)).await,
            FetchRecords::METHOD => {
                let is_for_admin = incoming.identity().role == Role::Admin;
                incoming.answer(|call| self.fetch_records(is_for_admin, call)).await
            }
            ShowSite::METHOD => incoming.answer(|ShowSite(())| self.show_site()).await,
            ReportHealth::METHOD => incoming.answer(|call| self.report_health(call)).await,
            ListReservations::METHOD => {
                incoming.answer(|ListReservations| self.read(queue_views::reservations)).await
            }
            ListForeign::METHOD => {
                let page = |after: Option<String>| {
                    move |ledger: &_| queue_views::foreign(ledger, after.as_deref(), PAGE)
                };
                incoming.answer(|ListForeign { after }| self.read(page(after))).await
            }
            Draw::METHOD => {
                incoming
                    .answer(|Draw(drawing)| self.read(move |ledger| formatted::draw(ledger, drawing)))
                    .await
            }
            ShowGrant::METHOD => {
                incoming
                    .answer(|ShowGrant(job, format)| {
                        self.read(move |ledger| formatted::write_grant(ledger, job, format))
                    })
                    .await
            }
            CountJobs::METHOD => {
                incoming.answer(async |CountJobs| Ok(self.replica.read(stats::job_counts))).await
            }
            ShowMeasurements::METHOD => {
                incoming.answer(async |ShowMeasurements(())| Ok(self.replica.measurements().clone())).await
            }
            ShowProcessStats::METHOD => {
                incoming.answer(async |ShowProcessStats| Ok(stats::process_stats())).await
            }
            Audit::METHOD => incoming.answer(|Audit| self.audit()).await,
            ShowCheckpoint::METHOD => incoming.answer(|call| self.show_checkpoint(call)).await,
            ListEvents::METHOD => incoming.answer(|call| self.list_events(call)).await,
            CreateApiToken::METHOD => {
                let identity = incoming.identity();
                let admin = match identity.role {
                    Role::Admin => Some(identity.admin_name().to_owned()),
                    _ => None,
                };
                incoming.answer(|call| self.create_token(caller, admin, call)).await
            }
            RevokeApiToken::METHOD => incoming.answer(|call| self.revoke_token(caller, call)).await,
            RenewApiToken::METHOD => incoming.answer(|call| self.renew_token(caller, call)).await,
            ListApiTokens::METHOD => incoming.answer(|ListApiTokens| self.list_tokens(caller)).await,
            CheckApiToken::METHOD => incoming.answer(|call| self.check_token(call)).await,
            Invite::METHOD => incoming.answer(|call| self.invite(call)).await,
            Join::METHOD => {
                let token = incoming.identity().clone();
                incoming.answer(|call| self.join(token, call)).await
            }
            Renew::METHOD => {
                let identity = incoming.identity().clone();
                incoming.answer(async |call| self.renew(identity, call)).await
            }
            ReportHardware::METHOD => incoming.answer(|call| self.report_hardware(call)).await,
            AddServer::METHOD => incoming.answer(|call| self.add_server(call)).await,
            RemoveMember::METHOD => incoming.answer(|call| self.remove_member(call)).await,
            ShowRoster::METHOD => {
                let version = incoming.version();
                incoming.answer(async |ShowRoster| Ok(self.roster(version))).await
            }
            IsAgent::METHOD => incoming.answer(async |IsAgent(address)| Ok(self.is_agent(&address))).await,
            IssueAdmin::METHOD => incoming.answer(|call| self.issue_admin(call)).await,
            ReplaceAuthority::METHOD => incoming.answer(|call| self.replace_authority(call)).await,
            RetireAuthorities::METHOD => incoming.answer(|call| self.retire_authorities(call)).await,
            GetAuthority::METHOD => incoming.answer(async |call| Ok(self.share_authority(&call))).await,
            ShowIssuer::METHOD => incoming.answer(async |ShowIssuer(())| Ok((self.signed_by)())).await,
            _ => self.actors.answer(incoming).await,
        }
    }
}

/// Who makes a call, for the log of admins' actions. `None` unless it is an admin.
fn admin_name(incoming: &Incoming) -> Option<String> {
    let identity = incoming.identity();
    match identity.role {
        _ if incoming.user().is_some() => None,
        Role::Admin => Some(identity.admin_name().to_owned()),
        // A server makes an admin's call only for a request with an admin's token.
        Role::Server(_) if incoming.method() == Control::METHOD => Some("an admin's API token".to_owned()),
        _ => None,
    }
}
