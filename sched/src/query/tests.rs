//! Tests `berth query` sessions on small graphs: or-slots and xor-slots, cross edges, updates and releases.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Listing, Mode, Session};
use crate::formats::write::{Format, Writer};
use crate::graph::{Graph, Inventory};
use crate::matcher::{ResourceState, Shape};
use crate::testing::*;
use crate::time::Timestamp;

fn session(inventory: Inventory, policy: &str, format: Format) -> Session {
    Session::new(Graph::new(inventory).unwrap(), policy.parse().unwrap(), true, Writer::new(format, None))
}

/// A machine with `count` cores in each node, either directly in the node or split between two sockets.
fn cores(nodes: usize, count: usize, sockets: bool) -> Inventory {
    let mut jgf = Jgf::default();
    let cluster = jgf.add(None, "cluster", 0, 1);
    for id in 0..nodes {
        let node = jgf.add(Some(cluster), "node", id, 1);
        let parents =
            if sockets { [0, 1].map(|id| jgf.add(Some(node), "socket", id, 1)).to_vec() } else { vec![node] };
        for &parent in parents.iter() {
            jgf.add_many(parent, "core", count / parents.len(), 1);
        }
    }
    jgf.inventory()
}

/// Matches and books a jobspec. Returns the job's id and the printed resources, which are empty if it did not
/// match.
fn allocate(session: &mut Session, resources: &[Value]) -> (u64, String) {
    let compiled = session.compile(jobspec(resources, 60), "test").unwrap();
    let mut out = Vec::new();
    let answer = session.place(&compiled, Mode { later_too: false, keep: true }, &mut out).unwrap();
    (answer.job, String::from_utf8(out).unwrap())
}

fn slot(count: u64, cores: u64) -> Value {
    want("slot", count, &[want("core", cores, &[])])
}

#[test]
fn or_slots_mix_so_that_the_most_fit_however_many() {
    let mut small = session(cores(1, 7, false), "low", Format::Simple);
    assert_eq!(allocate(&mut small, &[slot(3, 3), slot(3, 2)]).1.matches("core").count(), 7);
    let mut wide = session(cores(1, 300, false), "first", Format::Simple);
    assert_eq!(allocate(&mut wide, &[slot(300, 2), slot(300, 1)]).1.matches("core").count(), 300);
}

#[test]
fn nested_or_slots_are_refused_at_once() {
    let nested =
        (0..4).fold(vec![slot(1, 1), slot(1, 1)], |inner, _| vec![want("slot", 1, &inner), slot(1, 1)]);
    let refusal =
        session(cores(1, 64, false), "low", Format::Simple).compile(jobspec(&nested, 0), "test").unwrap_err();
    assert!(refusal.contains("cannot be nested"), "{refusal}");
}

#[test]
fn an_xor_slot_that_cannot_match_falls_back_to_the_next() {
    let options = [want("xor_slot", 1, &[want("gpu", 1, &[])]), want("xor_slot", 1, &[want("core", 2, &[])])];
    assert_eq!(
        allocate(&mut session(cores(1, 4, false), "high", Format::Rlite), &options).1,
        "[{\"children\":{\"core\":\"2-3\"},\"rank\":\"0\"}]\n"
    );
}

#[test]
fn only_a_cluster_looks_for_a_nodes_slots_beneath_its_sockets() {
    let resources = [want("node", 1, &[slot(2, 2)])];
    assert_eq!(allocate(&mut session(cores(1, 4, true), "low", Format::Simple), &resources).1, "");
    let machine = ResourceState::new(Graph::new(cores(1, 4, true)).unwrap().into());
    let shape = Shape::runnable(machine.graph(), jobspec(&resources, 0).request.into()).unwrap();
    assert_eq!(machine.satisfy(&shape.into()).unwrap().resources.len(), 2);
}

#[test]
fn a_second_parent_leads_to_resources_in_the_racks() {
    let mut jgf = Jgf::default();
    let cluster = jgf.add(None, "cluster", 0, 1);
    let rack = jgf.add(Some(cluster), "rack", 0, 1);
    let ssd = jgf.add(Some(rack), "ssd", 0, 8);
    let pool = jgf.add(Some(cluster), "pool", 0, 1);
    let mut document: Value = serde_json::from_str(&jgf.text()).unwrap();
    document["graph"]["edges"]
        .as_array_mut()
        .unwrap()
        .push(json!({ "source": pool.to_string(), "target": ssd.to_string() }));
    let mut session =
        session(Inventory::parse(document.to_string().as_bytes()).unwrap(), "low", Format::Simple);
    let through_pool = allocate(&mut session, &[want("pool", 1, &[want("!ssd", 1, &[])])]).1;
    assert_eq!(
        through_pool.split_whitespace().collect::<Vec<_>>(),
        ["---------ssd0[8:x]", "------pool0[1:s]", "---cluster0[1:s]"]
    );
    assert_eq!(allocate(&mut session, &[want("!ssd", 1, &[])]).1, "");
}

#[test]
fn an_update_never_lets_a_later_match_replace_a_live_job() {
    let mut session = session(cores(3, 1, false), "low", Format::Simple);
    let [first, second] = [(); 2].map(|()| allocate(&mut session, &[slot(1, 1)]).0);
    session.cancel(first).unwrap();
    let rank = |rank: &str| {
        Listing::from_rv1(
            json!({ "execution": { "R_lite": [{ "rank": rank, "children": { "core": "0" } }] } })
                .to_string()
                .as_bytes(),
        )
        .unwrap()
    };
    session.update(first, &rank("0"), "test", Timestamp(0), Duration::from_secs(5), &mut Vec::new()).unwrap();
    assert_eq!(
        (allocate(&mut session, &[slot(1, 1)]).0, session.job(second).unwrap().state()),
        (3, "ALLOCATED")
    );
    assert_eq!(session.release(second, &rank("0")), Err("job 2 holds none of it".into()));
}

#[test]
fn find_writes_every_match_even_in_the_shorthand_format() {
    let mut out = Vec::new();
    session(cores(2, 1, false), "low", Format::JgfShorthand).find("names=node1", &mut out).unwrap();
    assert!(String::from_utf8(out).unwrap().contains("/cluster0/node1"));
}

#[test]
fn a_release_that_names_a_missing_rank_is_refused() {
    let mut session = session(cores(2, 1, false), "low", Format::Simple);
    let job = allocate(&mut session, &[slot(2, 1)]).0;
    let ranks = |ranks: &str| {
        Listing::from_rv1(json!({ "execution": { "R_lite": [{ "rank": ranks }] } }).to_string().as_bytes())
            .unwrap()
    };
    assert_eq!(session.release(job, &ranks("0,1,2")), Err("the graph lacks some of the ranks 0 to 2".into()));
    session.release(job, &ranks("0,1")).unwrap();
    assert_eq!(session.job(job).unwrap().state(), "CANCELED");
}
