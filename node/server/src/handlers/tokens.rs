//! Creating, listing, checking and revoking the tokens of the HTTP API.

use berth_net::RpcError;
use berth_net::api::permissions::{check_user, needs_admin};
use berth_net::api::tokens::{CheckToken, CreateToken, RenewToken, RevokeToken, USUAL_LIFETIME};
use berth_net::api::view;
use berth_sched::job::Uid;
use berth_sched::ledger::{ApiToken, Command, Ledger, Refusal, Reply, TokenChange};
use berth_sched::time::Timestamp;
use berth_sched::version::Version;
use uuid::Uuid;

use super::Server;
use super::common::request_key;
use super::views::seconds;

impl Server {
    pub(super) async fn create_token(
        &self,
        caller: Option<Uid>,
        admin: Option<String>,
        call: CreateToken,
    ) -> Result<u64, RpcError> {
        let _permit = self.enter_throttle(caller)?;
        let key = request_key(call.user, Uuid::from_bytes(call.hash), &call)?;
        let CreateToken { hash, name, user, is_admin, lifetime } = call;
        let created = berth_net::now();
        if let Some(caller) = caller.filter(|_| is_admin) {
            return Err(needs_admin(caller));
        }
        check_user(caller, user)?;
        let lifetime = lifetime.or(is_admin.then_some(USUAL_LIFETIME));
        let is_upgraded = self.read(|ledger| Ok(ledger.version() >= Version(2))).await?;
        let maker = admin.filter(|_| is_upgraded);
        let token = ApiToken { name, user, is_admin, created, expires: created.after(lifetime), maker };
        match self.replica.propose(Some(key), Command::Tokens(TokenChange::Create(hash, token))).await? {
            Reply::Numbered(id) => Ok(id),
            _ => Err(Refusal::RequestReused(key.id).into()),
        }
    }

    pub(super) async fn revoke_token(&self, caller: Option<Uid>, call: RevokeToken) -> Result<(), RpcError> {
        let _permit = self.enter_throttle(caller)?;
        check_user(caller, call.user)?;
        let key = request_key(call.user, call.id, &call)?;
        let id = call.token;
        self.replica.propose(Some(key), Command::Tokens(TokenChange::Revoke { id, caller })).await.map(drop)
    }

    pub(super) async fn renew_token(&self, caller: Option<Uid>, call: RenewToken) -> Result<(), RpcError> {
        let _permit = self.enter_throttle(caller)?;
        let expires = berth_net::now().after(Some(call.lifetime));
        self.replica
            .propose(None, Command::Tokens(TokenChange::Renew { id: call.token, caller, expires }))
            .await
            .map(drop)
    }

    pub(super) async fn list_tokens(&self, caller: Option<Uid>) -> Result<Vec<view::Token>, RpcError> {
        let view = |(id, token): &(u64, ApiToken)| view::Token {
            id: *id,
            name: token.name.clone(),
            user: token.user.0,
            admin: token.is_admin,
            created: seconds(token.created),
            expires: (token.expires < Timestamp::SOME_DAY).then(|| seconds(token.expires)),
        };
        let list = |ledger: &Ledger| {
            let live = ledger.tokens().live(berth_net::now());
            Ok(Vec::from_iter(live.filter(|(_, token)| token.is_in_reach_of(caller)).map(view)))
        };
        let mut tokens = self.read(list).await?;
        tokens.sort_by_key(|token| token.id);
        Ok(tokens)
    }

    pub(super) async fn check_token(
        &self,
        CheckToken(hash): CheckToken,
    ) -> Result<Option<ApiToken>, RpcError> {
        self.read(|ledger| Ok(ledger.tokens().find(&hash, berth_net::now()).cloned())).await
    }
}
