//! Who may call, and which handler each call goes to.

use std::sync::Arc;

use berth_net::api::agents::*;
use berth_net::api::allocations::{ListAllocations, Match, Release, ShowAllocation};
use berth_net::api::bridge::Confer;
use berth_net::api::control::*;
use berth_net::api::events::ListEvents;
use berth_net::api::jobs::*;
use berth_net::api::joining::{
    Declare, Expel, Invite, IssueAdmin, Join, Renew, ReplaceAuthority, RetireAuthorities, Seat,
    ShareAuthority, ShowIssuer, ShowRoster,
};
use berth_net::api::overview::ShowOverview;
use berth_net::api::permissions;
use berth_net::api::queues::*;
use berth_net::api::resources::*;
use berth_net::api::servers::*;
use berth_net::api::tokens::{CheckToken, CreateToken, ListTokens, RenewToken, RevokeToken};
use berth_net::{Call, Fault, Incoming, Responded, Role};
use berth_raft::Replica;
use tokio::runtime::Handle;

use super::{PAGE, Server, ShowCheckpoint, formatted, queue_views, stats, views};

impl Server {
    /// Raft is answered on the network's threads. Any other call may wait for the ledger, so it leaves them.
    pub(crate) async fn answer(self: Arc<Self>, incoming: Incoming) -> Responded {
        if !Replica::is_roll_call(&incoming)
            && let Err(fault) =
                self.replica.read_members(|all| permissions::check_member(all, incoming.badge()))
        {
            return incoming.refuse(fault);
        }
        if let Err(fault) = self.replica.check_caller(&incoming) {
            return incoming.refuse(fault);
        }
        if Replica::is_from_raft(&incoming) {
            return self.replica.answer(incoming).await;
        }
        let calls = self.calls.clone();
        let answer = async move {
            match self.check_node(&incoming).await {
                // It is as large as the largest handler, and would be copied each time that this future moves.
                Ok(()) => Box::pin(self.route(incoming)).await,
                Err(fault) => incoming.refuse(fault),
            }
        };
        if Handle::current().id() == calls.id() {
            return answer.await;
        }
        calls.spawn(answer).await.unwrap_or_else(|error| Responded::refusal(&[], Fault::unavailable(error)))
    }

    /// The agent of a node that has left the inventory speaks for nobody. This server may be behind the one
    /// that let a node in, so only the leader's refusal is final.
    async fn check_node(&self, incoming: &Incoming) -> Result<(), Fault> {
        let Role::Agent(node) = &incoming.badge().role else { return Ok(()) };
        if incoming.method() == Probe::METHOD || self.replica.read(|ledger| ledger.node_id(node).is_ok()) {
            return Ok(());
        }
        self.read(|ledger| ledger.node_id(node).map(drop)).await
    }

    async fn route(&self, incoming: Incoming) -> Responded {
        let asker = incoming.user();
        match incoming.method() {
            Probe::METHOD => incoming.answer(|call| self.probe(call)).await,
            Submit::METHOD => incoming.answer(|call| self.submit(asker, call)).await,
            DryRun::METHOD => incoming.answer(|call| self.dry_run(asker, call)).await,
            Why::METHOD => incoming.answer(|call| self.why(asker, call)).await,
            KeepAlive::METHOD => incoming.answer(|call| self.keep_alive(asker, call)).await,
            Control::METHOD => incoming.answer(|call| self.control(asker, call)).await,
            Match::METHOD => incoming.answer(|call| self.match_now(asker, call)).await,
            Release::METHOD => incoming.answer(|call| self.release(asker, call)).await,
            ShowAllocation::METHOD => incoming.answer(|call| self.show_allocation(call)).await,
            ListAllocations::METHOD => incoming.answer(|call| self.list_allocations(call)).await,
            Confer::METHOD => incoming.answer(|call| self.confer(call)).await,
            ListJobs::METHOD => incoming.answer(|call| self.list_jobs(asker, call)).await,
            ShowJob::METHOD => incoming.answer(|call| self.show_job(asker, call)).await,
            ShowOverview::METHOD => incoming.answer(|ShowOverview| self.overview()).await,
            ListNodes::METHOD => incoming.answer(|ListNodes| self.list_nodes()).await,
            ListResources::METHOD => incoming.answer(|ListResources| self.read(views::resources)).await,
            ListQuarantine::METHOD => incoming.answer(|ListQuarantine| self.read(views::quarantine)).await,
            ListQueues::METHOD => incoming.answer(|ListQueues| self.read(queue_views::queues)).await,
            ShowSettings::METHOD => incoming.answer(|ShowSettings| self.read(queue_views::settings)).await,
            ListAccounts::METHOD => incoming.answer(|ListAccounts| self.read(queue_views::accounts)).await,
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
            TakeCensus::METHOD => {
                incoming.answer(async |TakeCensus| Ok(self.replica.read(stats::take))).await
            }
            ShowCost::METHOD => incoming.answer(async |ShowCost| Ok(stats::cost())).await,
            Audit::METHOD => incoming.answer(|Audit| self.audit()).await,
            ShowCheckpoint::METHOD => incoming.answer(|call| self.show_checkpoint(call)).await,
            ListEvents::METHOD => incoming.answer(|call| self.list_events(call)).await,
            CreateToken::METHOD => {
                let badge = incoming.badge();
                let admin = (badge.role == Role::Admin).then(|| badge.admin_name().to_owned());
                incoming.answer(|call| self.create_token(asker, admin, call)).await
            }
            RevokeToken::METHOD => incoming.answer(|call| self.revoke_token(asker, call)).await,
            RenewToken::METHOD => incoming.answer(|call| self.renew_token(asker, call)).await,
            ListTokens::METHOD => incoming.answer(|ListTokens| self.list_tokens(asker)).await,
            CheckToken::METHOD => incoming.answer(|call| self.check_token(call)).await,
            Invite::METHOD => incoming.answer(|call| self.invite(call)).await,
            Join::METHOD => {
                let token = incoming.badge().clone();
                incoming.answer(|call| self.join(token, call)).await
            }
            Renew::METHOD => {
                let badge = incoming.badge().clone();
                incoming.answer(async |call| self.renew(badge, call)).await
            }
            Declare::METHOD => incoming.answer(|call| self.declare(call)).await,
            Seat::METHOD => incoming.answer(|call| self.seat(call)).await,
            Expel::METHOD => incoming.answer(|call| self.expel(call)).await,
            ShowRoster::METHOD => {
                let version = incoming.version();
                incoming.answer(async |ShowRoster| Ok(self.roster(version))).await
            }
            IsAgent::METHOD => incoming.answer(async |IsAgent(address)| Ok(self.is_agent(&address))).await,
            IssueAdmin::METHOD => incoming.answer(|call| self.issue_admin(call)).await,
            ReplaceAuthority::METHOD => incoming.answer(|call| self.replace_authority(call)).await,
            RetireAuthorities::METHOD => incoming.answer(|call| self.retire_authorities(call)).await,
            ShareAuthority::METHOD => incoming.answer(async |call| Ok(self.share_authority(&call))).await,
            ShowIssuer::METHOD => incoming.answer(async |ShowIssuer(())| Ok(self.endpoint.issuer())).await,
            _ => self.actors.answer(incoming).await,
        }
    }
}
