//! Tests of founding a cluster, and of servers and agents joining and leaving it.

use std::os::unix::fs::PermissionsExt;

use berth_net::api::agents::SendReport;
use berth_net::api::control::{Action, Control};
use berth_net::api::joining::{AddServer, Invite};
use berth_net::api::servers::Probe;
use berth_net::config::Config;
use berth_net::{Call, Credentials, Dialer, Endpoint, Invitation, RpcError, Uids, call};
use berth_sched::job::Uid;
use serde::{Deserialize, Serialize};

use crate::harness::*;
use crate::site::Site;

/// The arguments for an agent's token that may vouch for every uid, so that a test which runs as root can act
/// as a user too.
const ANYONE: &str = "agent --uids 0-4294967294";

/// Makes one call to the first server, with a member's own certificate.
fn call_as<C: Call>(site: &Site, member: &str, call: &C) -> Result<C::Reply, RpcError> {
    let config = Config::load(&site.path("head1/berth.toml"));
    let credentials = Credentials::load(&site.path(member));
    block_on(async {
        let server =
            Endpoint::outgoing(&credentials.unwrap()).unwrap().server(&config.unwrap().servers[0].address);
        server.call(call, WAIT_TIMEOUT).await
    })
}

#[test]
fn every_server_is_replaced_under_load_and_nothing_is_lost() {
    let mut site = Site::found("--set nodes.grace=1h");
    site.join_agent("node0", ANYONE, "--set nodes.grace=1h");
    site.await_node("node0", "up");
    site.script("load", "while [ ! -e stop ] && [ -e load ]; do berth submit sh -c 'echo $BERTH_JOB_ID >> ran' >> told || exit; sleep 0.05; done");
    let mut load = site.command("BERTH_CONFIG=node0/berth.toml ./load").spawn().unwrap();
    let await_more = |site: &Site| {
        let before = site.lines("ran").len();
        until("more jobs have run", || site.lines("ran").len() > before + 1);
    };
    for (name, voters) in [("head2", &[1, 2][..]), ("head3", &[1, 2, 3])] {
        site.join_server(name, "");
        site.await_voters(voters);
        await_more(&site);
    }
    let restart = site.join_server("head4", "");
    site.await_voters(&[1, 2, 3, 4]);
    until("the agent knows them all", || site.lines("node0/known-servers").concat().contains("id = 4"));
    site.sh("berth cluster remove 1").ok();
    assert!(site.last_words("head1").contains("server 1 is no longer in the group"));
    site.await_voters(&[2, 3, 4]);
    site.sh("berth cluster recover --yes --config head1/server.toml").failed(1, "stop every server first");
    await_more(&site);

    // A server whose disk is gone must be refused under its old id, and may come back only under a new one.
    site.kill("head4");
    site.sh("rm -r head4/server").ok();
    site.sh("berth server --config head4/server.toml").failed(78, "server 4 has held the log before");
    site.sh(&format!("berth {restart}")).failed(1, "this token is older than the removal of a server");
    site.sh("berth cluster token server > head4.token").ok();
    site.sh(&format!("berth {restart}")).failed(1, "first run `berth cluster remove 4`");
    site.sh("berth cluster remove 4 && berth cluster token server > head4.token").ok();
    site.start("head4", &restart);
    site.await_voters(&[2, 3, 5]);
    site.kill("head4");
    site.sh("rm head4.token && echo 'pid_file = \"pid\"' >> head4/server.toml").ok();
    site.start("head4", &restart);
    site.await_voters(&[2, 3, 5]);
    await_more(&site);

    site.write("stop", "");
    assert!(load.wait().unwrap().success());
    site.sh("berth wait --all").ok();
    assert_eq!(sorted(site.lines("ran")), sorted(site.lines("told")));
    assert!(site.sh("berth audit").ok().starts_with("clean: compared 3 servers"));
    assert_eq!(site.json("status")["servers"][2]["version"], env!("CARGO_PKG_VERSION"));
    site.sh("berth cluster remove 9").failed(1, "there is no server 9");
    site.sh("berth cluster add 9 127.0.0.1:1").failed(1, "no server 9 has joined");
    site.sh("berth cluster add 1 127.0.0.1:1").failed(1, "server 1 has been removed");
}

#[test]
fn a_token_admits_only_whom_it_names_until_it_expires_and_a_removed_agent_stays_out() {
    let mut site = Site::found("");
    let join = |token: &str, name: &str| {
        site.sh(&format!("berth agent --join {token} --config no/agent.toml --name {name}"))
    };
    site.sh("berth cluster token agent 'node[0-1]' > pair && berth cluster token server > server").ok();
    join("@pair", "node2").failed(1, "this token is for node[0-1], not `node2`");
    join("@server", "node0").failed(1, "this token is for another kind of member");
    join("$(cut -c1-900 pair)", "node0").failed(1, "the token is cut short or damaged");
    site.sh("berth cluster token agent node0 --expires 1s > brief").ok();
    until("the token has expired", || join("@brief", "node9").err.contains("the token has expired"));
    site.sh("mkdir -m 1777 all; berth cluster init --dir odd --data-dir all --address 127.0.0.1:1 && berth server --config odd/server.toml").failed(1, "is shared with others");
    site.sh("berth cluster init --dir head1").failed(1, "server.toml is in the way");

    let restart = site.join_agent("node0", ANYONE, "--rack rack7");
    assert_eq!(site.await_node("node0", "up")["rack"], "rack7");
    assert_eq!(site.sh("berth --config node0/berth.toml run printenv BERTH_NODE").ok(), "node0\n");
    for private in [
        "head1/server",
        "head1/server.pem",
        "head1/server-authority.pem",
        "head1/admin.pem",
        "node0/agent",
        "node0/agent.pem",
    ] {
        assert_eq!(site.path(private).metadata().unwrap().permissions().mode() & 0o077, 0, "{private}");
    }

    site.sh("berth cluster remove nodeO").failed(1, "there is no node `nodeO`");
    site.script("task", "echo $$ > pid; await never");
    site.sh("berth submit ./task").ok();
    until("it runs", || site.lines("pid").len() == 1);
    assert!(site.arguments("node0").ends_with("agent\0--config\0node0/agent.toml\0"), "no token is on show");
    site.kill("node0");
    site.sh("berth cluster remove node0 && berth wait 2").failed(1, "node0 was removed from the cluster");
    site.await_node("node0", "down");
    let refusal = call_as(&site, "node0/agent.pem", &Probe { await_term_after: None }).unwrap_err();
    assert!(refusal.to_string().contains("agent node0 has been removed"), "{refusal}");
    site.sh(&format!("berth {restart}")).failed(78, "agent node0 has been removed");
    assert!(!is_alive(&site.lines("pid")[0]));
    site.sh("berth agent --join @pair --config no/agent.toml --name node0")
        .failed(1, "older than the removal of node0");
    site.sh("berth cluster token agent node0 > node0.token").ok();
    site.start("node0", &restart);
    site.await_node("node0", "up");
}

#[test]
fn members_outlive_their_first_certificates() {
    let mut site = Site::found("--set certificates.lifetime=8s --set nodes.grace=1h");
    site.join_server("head2", "--set certificates.lifetime=8s");
    site.await_voters(&[1, 2]);
    let restart = site.join_agent("node0", ANYONE, "");
    let first = ["head1/server.pem", "head2/server.pem", "node0/agent.pem"]
        .map(|member| Credentials::load(&site.path(member)).unwrap());
    until("they have expired", || first.iter().all(|member| member.identity().has_expired()));
    assert_eq!(site.sh("berth --config node0/berth.toml run echo on").ok(), "on\n");
    first[2].save(&site.path("old.pem")).unwrap();
    let refusal = call_as(&site, "old.pem", &Probe { await_term_after: None }).unwrap_err();
    assert!(refusal.to_string().contains("expired"), "{refusal}");

    site.kill("node0");
    site.sh("cp old.pem node0/agent.pem && berth agent --config node0/agent.toml")
        .failed(78, "has expired; join again");
    site.start("node0", &restart);
    assert_eq!(site.sh("berth run echo back").ok(), "back\n");
}

#[test]
fn a_node_with_less_than_its_inventory_is_drained_and_a_login_node_only_serves_users() {
    let mut site = Site::found("");
    site.write("more.toml", "[[nodes]]\nnames = 'big'\ncores = 4000\ngpus = 2\nmemory = '900T'\n[[nodes]]\nnames = 'small'\ncores = 1");
    site.sh("berth resources add more.toml").ok();
    site.join_agent("big", "agent", "--set nodes.gpu_devices=/dev/zero");
    let restart = site.join_agent("small", "agent --uids 4000000000", "");
    site.join_agent("door", "login --uids 0-4294967294", "");
    let node = site.await_node("big", "drained");
    for lack in ["of 4000 cores", "1 of 2 gpus", "of 900 TiB of memory"] {
        assert!(node["reason"].as_str().unwrap().contains(lack), "{node}");
    }
    assert_eq!(
        site.sh("echo hello | berth --config door/berth.toml run sh -c 'cat; echo $BERTH_NODE'").ok(),
        "hello\nsmall\n"
    );
    assert_eq!(site.json("node list").as_array().unwrap().len(), 2);
    site.sh("berth --config small/berth.toml jobs").failed(1, "agent small may not vouch for user");
    site.kill("small");
    site.sh(&format!("berth cluster token {ANYONE} small > small.token")).ok();
    site.start("small", &restart);
    until("it has taken the wider token", || site.sh("berth --config small/berth.toml jobs").code == 0);
    assert_eq!(site.sh("berth submit --hold true").ok(), "2\n");
    for admins in [
        "node drain small",
        "submit --urgency 17 true",
        "update 2 --urgency 17",
        "audit",
        "cluster token server",
        "cluster step-down",
    ] {
        site.sh(&format!("berth --config door/berth.toml {admins}"))
            .failed(1, "needs the admin's certificate");
    }
    site.sh("berth cluster remove --login door").ok();
    site.sh("berth --config door/berth.toml jobs").failed(1, "login node door has been removed");
}

#[test]
fn an_agents_certificate_cannot_vote_report_for_another_node_or_act_as_admin() {
    /// A Raft vote request in the layout that servers send: the cluster's incarnation, the term, and the
    /// candidate's last log entry.
    #[derive(Serialize, Deserialize)]
    struct Vote([u8; 7]);
    call!(Vote, "raft.vote" -> (), by _);

    let mut site = Site::found("");
    site.join_agent("node0", ANYONE, "");
    let agent = "node0/agent.pem";
    let id = uuid::Uuid::new_v4();
    let add_server = AddServer(berth_net::config::ServerAddress { id: 2, address: "127.0.0.1:1".into() });
    let refusals = [
        ("raft.vote", call_as(&site, agent, &Vote([0, 99, 2, 0, 0, 0, 1]))),
        ("tell", call_as(&site, agent, &SendReport { node: "node1".into(), report: Default::default() })),
        (
            "control",
            call_as(
                &site,
                agent,
                &Control { id, user: Uid(0), action: Action::Undrain(vec!["node0".into()]) },
            ),
        ),
        (
            "invite",
            call_as(
                &site,
                agent,
                &Invite { invitation: Invitation::Server, uids: Uids::default(), lifetime: WAIT_TIMEOUT },
            )
            .map(drop),
        ),
        ("seat", call_as(&site, agent, &add_server)),
    ];
    for (method, refusal) in refusals {
        assert_eq!(
            refusal,
            Err(RpcError::Refused(format!("the certificate of agent node0 does not permit `{method}`")))
        );
    }
    assert_eq!(
        call_as(&site, agent, &SendReport { node: "node0".into(), report: Default::default() }),
        Ok(())
    );
}
