//! Measures how fast `berth kube` binds pods, beside kube-scheduler and beside a client that only sends
//! Bindings. Each run has a fresh control plane.

#[allow(dead_code)]
mod objects;
#[allow(dead_code)]
mod plane;

use std::pin::pin;
use std::time::{Duration, Instant};

use berth_sched::formats::graph::Uniform;
use futures_util::{AsyncBufReadExt, StreamExt};
use kube::api::{ListParams, PostParams, WatchParams};
use kube::core::Request;

use self::harness::*;
use self::objects::{DEVICE_CLASSES, RESOURCE_CLAIMS, SLICES, gpu_claim_spec, gpu_class, gpu_slice, named};
use self::plane::{PODS, Plane, Process, pod};

#[allow(dead_code, unused_imports)]
#[path = "../harness.rs"]
mod harness;

const NODES: usize = 500;
const COUNT: usize = 3000;
const ROUNDS: usize = 3;

/// Runs `begin`, and returns the time at which each of the next `count` pods is bound. It watches unbound
/// pods, so a Binding shows as a pod leaving the watch.
fn bindings<T>(plane: &Plane, count: usize, begin: impl AsyncFnOnce() -> T) -> (Vec<Instant>, T) {
    let list = Request::new(PODS).list(&ListParams::default().limit(1)).unwrap();
    let list: Value = plane.block_on(plane.client().request(list)).unwrap();
    let mut version = list["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
    let watch = async {
        let mut times = Vec::new();
        let unbound = WatchParams::default().fields("spec.nodeName=");
        while times.len() < count {
            let request = Request::new(PODS).watch_metadata(&unbound, &version).unwrap();
            let mut lines = pin!(plane.client().request_stream(request).await.unwrap().lines());
            while times.len() < count
                && let Some(Ok(line)) = lines.next().await
            {
                let event: Value = line.parse().unwrap();
                version = event["object"]["metadata"]["resourceVersion"].as_str().unwrap().into();
                times.extend((event["type"] == "DELETED").then(Instant::now));
            }
        }
        times
    };
    plane.block_on(async {
        tokio::time::timeout(WAIT_TIMEOUT, async { tokio::join!(watch, begin()) }).await.unwrap()
    })
}

/// A control plane with waiting pods. With `has_claims`, each pod claims one GPU.
fn backlog(scheduler: &str, has_claims: bool) -> Plane {
    let plane = Plane::start();
    plane.add_nodes(0..NODES, 16, 8);
    if has_claims {
        plane.create(DEVICE_CLASSES, gpu_class());
        plane.create_all(SLICES, (0..NODES).map(|number| gpu_slice(&format!("n{number}"), 8)));
        plane.create_all(
            RESOURCE_CLAIMS,
            (0..COUNT).map(|number| named(&format!("p{number}"), gpu_claim_spec(1))),
        );
    }
    let waiting = |number| {
        let name = format!("p{number}");
        let mut pod = pod(&name, scheduler, "1");
        if has_claims {
            pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": name}]);
        }
        pod
    };
    plane.create_all(PODS, (0..COUNT).map(waiting));
    plane
}

/// Starts berth's servers, and returns them with the command for a bridge.
fn start_berth(plane: &Plane) -> (Cluster, String) {
    let nothing = Uniform { nodes: 0, racks: 0, ..FOUR_NODES };
    (
        Cluster::start_with(3, nothing.to_toml(), &[]),
        format!("berth kube --kubeconfig {}", plane.kubeconfig()),
    )
}

/// The pods with claims that a scheduler binds in a second. The time is from the scheduler's start, because
/// claims are written before the first Binding.
fn rate_with_claims(plane: &Plane, start: impl Fn() -> Process) -> f64 {
    let began = Instant::now();
    let (times, _scheduler) = bindings(plane, COUNT, async || start());
    COUNT as f64 / (times[COUNT - 1] - began).as_secs_f64()
}

fn rate(times: &[Instant]) -> f64 {
    (COUNT - 1) as f64 / (times[COUNT - 1] - times[0]).as_secs_f64()
}

fn ceiling() -> f64 {
    let plane = backlog("none", false);
    let bind = async |number: usize| {
        let binding = json!({"metadata": {"name": format!("p{number}")}, "target": {"name": format!("n{}", number % NODES)}});
        let request = Request::new(format!("{PODS}/p{number}/binding"))
            .create(&PostParams::default(), binding.to_string().into());
        plane.client().request_text(request.unwrap()).await.unwrap();
    };
    rate(
        &bindings(&plane, COUNT, async || {
            futures_util::stream::iter(0..COUNT).for_each_concurrent(32, bind).await
        })
        .0,
    )
}

/// Measures one scheduler. Returns the pods bound per second, from the first Binding to the last, and the
/// time from killing the scheduler until its standby binds a pod.
fn contest(plane: &Plane, scheduler: &str, start: impl Fn() -> Process) -> (f64, Duration) {
    let (times, active) = bindings(plane, COUNT, async || start());
    let _standby = start();
    // The two schedulers have no common way to say that their standby has listed everything, so give it time.
    std::thread::sleep(Duration::from_secs(10));
    let killed = Instant::now();
    drop(active);
    let late =
        Request::new(PODS).create(&PostParams::default(), pod("late", scheduler, "1").to_string().into());
    let (first, _) = bindings(plane, 1, async || plane.client().request_text(late.unwrap()).await.unwrap());
    (rate(&times), first[0] - killed)
}

fn main() {
    println!("pods a second: bare, kube-scheduler, berth, ratio; takeover: kube-scheduler, berth, ratio");
    for _ in 0..ROUNDS {
        let plane = backlog("default-scheduler", true);
        let theirs = rate_with_claims(&plane, || plane.start_kube_scheduler());
        drop(plane);
        let plane = backlog("berth", true);
        let (cluster, line) = start_berth(&plane);
        let ours = rate_with_claims(&plane, || Process::start(&cluster, "bridge.log", &line));
        drop((cluster, plane));
        println!("with claims: {theirs:.0} {ours:.0} {:.2}", ours / theirs);

        let plane = backlog("default-scheduler", false);
        let theirs = contest(&plane, "default-scheduler", || plane.start_kube_scheduler());
        drop(plane);
        let plane = backlog("berth", false);
        let (cluster, line) = start_berth(&plane);
        let ours = contest(&plane, "berth", || Process::start(&cluster, "bridge.log", &line));
        drop((cluster, plane));
        let faster = ours.0 / theirs.0;
        let sooner = theirs.1.div_duration_f64(ours.1);
        println!(
            "{:.0} {:.0} {:.0} {faster:.2}; {:.2?} {:.2?} {sooner:.1}",
            ceiling(),
            theirs.0,
            ours.0,
            theirs.1,
            ours.1
        );
    }
}
