//! The event loop that does the bridge's I/O: the watches, one call to the berth servers at a time, and
//! concurrent requests to Kubernetes.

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

/// The most requests to Kubernetes that are in flight at once.
const MAX_REQUESTS: usize = 32;
/// The capacity of the channel of watch events, and the most events that one turn of the loop drains from it.
const MAX_WATCH_EVENTS: usize = 1024;

/// Runs the bridge. It keeps going through outages of Kubernetes and of berth, and returns only with an error
/// that retrying cannot fix.
pub async fn run(client: Client, options: Options) -> Error {
    let kubernetes = match Kubernetes::connect(&options).await {
        Ok(kubernetes) => kubernetes,
        Err(error) => return Error::Config(error.to_string()),
    };
    let (sender, mut receiver) = mpsc::channel(MAX_WATCH_EVENTS);
    let _watches = watch::start(&kubernetes.client, &options, &sender);
    let mut bridge = Bridge::new(&options, Instant::now());
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let gap = options.qps.map_or(Duration::ZERO, |qps| Duration::from_secs(1) / qps.max(1));
    let mut call = None;
    let mut requests = JoinSet::new();
    let mut next_request_at = Instant::now();
    let mut events = Vec::new();
    loop {
        bridge.set_time(Instant::now());
        // Handle the events that have arrived first, so that each Binding is checked against the latest
        // state.
        events.extend(std::iter::from_fn(|| receiver.try_recv().ok()).take(MAX_WATCH_EVENTS));
        for event in events.drain(..) {
            bridge.handle_watch_event(event);
        }
        if let Some(sync) = bridge.next_sync() {
            let client = &client;
            call = Some(async move { client.call_without_timeout(&sync).await }.boxed());
        }
        while requests.len() < MAX_REQUESTS
            && next_request_at <= Instant::now()
            && let Some(request) = bridge.next_request()
        {
            next_request_at = Instant::now() + gap;
            let kubernetes = kubernetes.clone();
            requests.spawn(async move { (kubernetes.carry_out(&request).await, request) });
        }
        tokio::select! {
            Some(event) = receiver.recv() => events.push(event),
            Some(reply) = OptionFuture::from(call.as_mut()) => {
                call = None;
                match reply {
                    Ok(reply) => bridge.receive(reply),
                    Err(error) => return Error::Refused(error),
                }
            }
            Some(first) = requests.join_next() => {
                let others = std::iter::from_fn(|| requests.try_join_next());
                for (outcome, request) in std::iter::once(first).chain(others).flatten() {
                    if let Err(Failure::Throttled(pause)) = outcome {
                        next_request_at = Instant::now() + pause;
                    }
                    bridge.handle_outcome(request, outcome);
                }
            }
            _ = ticks.tick() => {}
            () = sleep_until(next_request_at.into()), if next_request_at > Instant::now() => {}
        }
    }
}
