//! Tests that join tokens, admins' certificates, API tokens and the authority's key each expire or can be
//! replaced.

use std::io::ErrorKind;
use std::net::UdpSocket;

use berth_net::api::servers::Probe;
use berth_net::config::Config;
use berth_net::{Client, Credentials};

use crate::harness::*;
use crate::site::{Site, free_address};

fn credentials(site: &Site, path: &str) -> Credentials {
    Credentials::load(&site.path(path)).unwrap()
}

/// Writes a client's config for the certificate in `head1/NAME.pem`, and returns the command that uses it.
fn admin(site: &Site, name: &str) -> String {
    site.sh(&format!("sed s/admin.pem/{name}.pem/ head1/berth.toml > head1/{name}.toml")).ok();
    format!("berth --config head1/{name}.toml")
}

#[test]
fn a_servers_token_works_once_and_every_join_leaves_an_event() {
    let mut site = Site::found("");
    site.join_server("head2", "");
    site.await_voters(&[1, 2]);
    let again =
        format!("berth server --join @head2.token --config thief/server.toml --address {}", free_address());
    site.sh(&again).failed(1, "token");
    assert!(!site.path("thief/server-authority.pem").exists());
    site.sh("berth cluster token server --count 2 > more; cat head2.token more > several").ok();
    site.start(
        "head3",
        &format!("server --join @several --config head3/server.toml --address {}", free_address()),
    );
    site.await_voters(&[1, 2, 3]);
    site.join_agent("node0", "agent", "");
    let events = site.sh("berth events").ok();
    assert!(events.contains("server 2 joined at") && events.contains("agent node0 joined"), "{events}");
}

#[test]
fn an_admins_certificate_expires_renews_itself_and_can_be_revoked() {
    let site = Site::found("");
    assert!(credentials(&site, "head1/admin.pem").identity().expires.is_some());
    site.sh("berth cluster admin issue ada head1/server.pem").failed(1, "is in the way");
    site.sh("berth cluster admin issue ada head1/ada.pem && chmod 640 head1/ada.pem").ok();
    let ada = admin(&site, "ada");

    // A client renews when less than half of `admin_lifetime` is left. Raising that setting makes the renewal
    // due at once.
    let issued = site.lines("head1/ada.pem");
    site.sh(&format!("{ada} audit")).ok();
    assert_eq!(site.lines("head1/ada.pem"), issued);
    site.sh(&format!("echo \"certificates.admin_lifetime = '1000d'\" >> head1/ada.toml; {ada} audit")).ok();
    assert_ne!(site.lines("head1/ada.pem"), issued);
    assert_eq!(site.sh("stat -c %a head1/ada.pem").ok(), "640\n");

    site.sh("berth cluster admin revoke admin").failed(1, "your own certificate");
    site.sh("berth cluster admin revoke eda").failed(1, "the admins are ada, admin");
    site.sh(&format!("berth token create --admin && {ada} token create --admin --name hers")).ok();
    site.sh(&format!("{ada} cluster admin revoke admin")).ok();
    let tokens: Value = serde_json::from_str(&site.sh(&format!("{ada} token list --json")).ok()).unwrap();
    assert_eq!((tokens.as_array().unwrap().len(), &tokens[0]["name"]), (1, &json!("hers")));
    site.sh("berth jobs").failed(1, "revoked");
    site.sh("berth cluster admin renew").failed(1, "revoked");
    site.sh("berth cluster admin issue admin head1/admin.pem --authority head1/server-authority.pem").ok();
    site.sh("berth jobs").ok();
}

#[test]
fn an_admins_token_expires_by_default_and_can_be_renewed() {
    let cluster = Cluster::simulated(1, &[]);
    cluster.sh("berth token create --admin").ok();
    let expiry = || cluster.json("token list")[0]["expires"].as_f64().unwrap();
    let first = expiry();
    cluster.sh("berth token renew 1 --expires 400d").ok();
    assert!(expiry() > first + 30.0 * 86_400.0);
}

#[test]
fn the_authoritys_key_is_replaced_under_a_running_job() {
    let mut site = Site::found("");
    site.join_server("head2", "");
    site.await_voters(&[1, 2]);
    let restart = site.join_agent("node0", "agent", "");
    site.script("task", "touch started; await go");
    site.sh("berth submit ./task && cp head1/admin.pem head1/old.pem").ok();
    until("it runs", || site.path("started").exists());
    let cluster = credentials(&site, "head1/admin.pem").cluster();
    let old_key = site.lines("head2/server-authority.pem")[1..3].to_vec();

    site.kill("node0");
    site.sh("berth cluster authority replace").ok();
    site.sh("berth cluster authority retire").failed(1, "node0 may not have a new certificate");
    site.start("node0", &restart);
    until("all have renewed", || site.sh("berth cluster authority retire").code == 0);
    let old = admin(&site, "old");
    for member in ["head1/server.pem", "head2/server.pem", "node0/agent.pem", "head1/admin.pem"] {
        until("it trusts only the new key", || credentials(&site, member).authorities().len() == 1);
        assert_eq!(credentials(&site, member).cluster(), cluster);
    }
    assert_ne!(site.sh(&format!("{old} jobs")).code, 0);
    assert_ne!(site.lines("head2/server-authority.pem")[1..3], old_key);

    site.sh("berth cluster step-down").ok();
    site.join_agent("node1", "agent", "");
    site.await_node("node1", "up");
    site.sh("touch go; berth wait 1 && berth audit").ok();
}

#[test]
fn a_joining_agent_keeps_the_socket_that_it_is_given() {
    let site = Site::found("");
    let join =
        "berth agent --join $(berth cluster token agent far) --join-only --config far/agent.toml --name far";
    site.sh(&format!("{join} --address 192.0.2.7 --set socket=mine.sock")).ok();
    let config = site.lines("far/agent.toml");
    assert!(config.iter().any(|line| line.starts_with("socket") && line.contains("mine.sock")), "{config:?}");
    assert!(config.contains(&r#"listen = "192.0.2.7:7463""#.into()), "{config:?}");
}

#[test]
fn a_users_call_is_relayed_only_to_members() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = stranger.local_addr().unwrap().to_string();
    let config = Config::load(&cluster.local.dir().join("node0.toml")).unwrap();
    block_on(async {
        let client = Client::new(&config).unwrap();
        for peer in [client.dialer().server(&address), client.dialer().agent(&address)] {
            peer.call(&Probe { await_term_after: None }, WAIT_TIMEOUT).await.unwrap_err();
        }
    });
    stranger.set_nonblocking(true).unwrap();
    assert_eq!(stranger.recv(&mut [0; 2000]).unwrap_err().kind(), ErrorKind::WouldBlock);
}
