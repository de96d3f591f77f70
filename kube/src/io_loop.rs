//! The I/O around the bridge: watches, one call to berth at a time, and requests to Kubernetes.

use std::time::{Duration, Instant};

use berth_net::Client;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep_until};

use crate::api::{Failure, Kubernetes};
use crate::bridge::{Bridge, TICK};
use crate::{Error, Options, watch};

const MOST_REQUESTS: usize = 32;
const MOST_SIGHTS: usize = 1024;

/// It outlasts outages of both sides, and returns only what cannot mend.
pub async fn run(client: Client, options: Options) -> Error {
    let kubernetes = match Kubernetes::connect(&options).await {
        Ok(kubernetes) => kubernetes,
        Err(error) => return Error::Config(error.to_string()),
    };
    let (sender, mut sights) = mpsc::channel(MOST_SIGHTS);
    let _watches = watch::start(&kubernetes.client, &options, &sender);
    let mut bridge = Bridge::new(&options, Instant::now());
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let gap = options.qps.map_or(Duration::ZERO, |qps| Duration::from_secs(1) / qps.max(1));
    let mut call = None;
    let mut requests = JoinSet::new();
    let mut next_turn = Instant::now();
    let mut seen = Vec::new();
    loop {
        bridge.set_time(Instant::now());
        // What has arrived comes first, so that no Binding goes by less than is known.
        seen.extend(std::iter::from_fn(|| sights.try_recv().ok()).take(MOST_SIGHTS));
        for event in seen.drain(..) {
            bridge.see(event);
        }
        if let Some(confer) = bridge.confer() {
            let client = &client;
            call = Some(async move { client.call_patiently(&confer).await }.boxed());
        }
        while requests.len() < MOST_REQUESTS
            && next_turn <= Instant::now()
            && let Some(request) = bridge.next_act()
        {
            next_turn = Instant::now() + gap;
            let kubernetes = kubernetes.clone();
            requests.spawn(async move { (kubernetes.carry_out(&request).await, request) });
        }
        tokio::select! {
            Some(event) = sights.recv() => seen.push(event),
            Some(reply) = OptionFuture::from(call.as_mut()) => {
                call = None;
                match reply {
                    Ok(briefing) => bridge.receive(briefing),
                    Err(fault) => return Error::Refused(fault),
                }
            }
            Some(first) = requests.join_next() => {
                for (outcome, request) in std::iter::once(first).chain(std::iter::from_fn(|| requests.try_join_next())).flatten() {
                    if let Err(Failure::Throttled(pause)) = outcome {
                        next_turn = Instant::now() + pause;
                    }
                    bridge.learn(request, outcome);
                }
            }
            _ = ticks.tick() => {}
            () = sleep_until(next_turn.into()), if next_turn > Instant::now() => {}
        }
    }
}
