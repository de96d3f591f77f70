//! Follows Kubernetes's objects. kube-rs resumes a watch, and lists again if it has expired.

use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use berth_sched::pods::{DisruptionBudget, Host, Labels};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, PartialObjectMeta};
use kube::runtime::watcher;
use kube::runtime::watcher::Event;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::Sender;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::read::{Group, Pod};
use crate::{Options, read};

pub(crate) const PAUSE: Duration = Duration::from_millis(500);
/// How often it asks whether PodGroups have been installed.
const PAUSE_IF_ABSENT: Duration = Duration::from_secs(2);
/// In seconds. It bounds how long a dead connection goes unnoticed.
const WATCH_TIMEOUT: u32 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Pods,
    Nodes,
    Namespaces,
    Budgets,
    Groups,
}

pub(crate) enum Update<T> {
    /// `None` removes.
    One(String, Option<T>),
    All(Vec<(String, T)>),
}

/// Pods go by their UIDs, and the rest by [`full_name`].
pub(crate) enum WatchEvent {
    Pods(Update<Box<Pod>>),
    Nodes(Update<Host>),
    Namespaces(Update<Labels>),
    Budgets(Update<DisruptionBudget>),
    Groups(Update<Group>),
    /// What is known of a kind is out of date until it has been listed.
    Listing(Kind),
    Listed(Kind),
    /// A watch has failed. While that lasts, this comes again after each [`PAUSE`].
    Trouble,
}

impl Kind {
    pub(crate) const ALL: [Self; 5] =
        [Self::Pods, Self::Nodes, Self::Namespaces, Self::Budgets, Self::Groups];
}

pub(crate) fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}/{name}"))
}

/// They end when the set is dropped.
pub(crate) fn start(client: &Client, options: &Options, sights: &Sender<WatchEvent>) -> JoinSet<()> {
    let Options { scheduler_name, rack_label, .. } = options.clone();
    let mut all = JoinSet::new();
    let pod = move |object| Box::new(read::pod(object, &scheduler_name));
    let host = move |object| read::host(object, &rack_label);
    let labels = |object: PartialObjectMeta<Namespace>| object.metadata.labels.unwrap_or_default();
    let groups = ApiResource::from_gvk(&GroupVersionKind::gvk("scheduling.x-k8s.io", "v1alpha1", "PodGroup"));
    let groups = Api::<DynamicObject>::all_with(client.clone(), &groups);
    let to = || sights.clone();
    all.spawn(follow(Kind::Pods, Api::all(client.clone()), pod, WatchEvent::Pods, to()));
    all.spawn(follow(Kind::Nodes, Api::all(client.clone()), host, WatchEvent::Nodes, to()));
    all.spawn(follow(Kind::Namespaces, Api::all(client.clone()), labels, WatchEvent::Namespaces, to()));
    all.spawn(follow(Kind::Budgets, Api::all(client.clone()), read::budget, WatchEvent::Budgets, to()));
    all.spawn(follow(Kind::Groups, groups, read::group, WatchEvent::Groups, to()));
    all
}

async fn follow<K, T>(
    kind: Kind,
    api: Api<K>,
    read: impl Fn(K) -> T,
    wrap: fn(Update<T>) -> WatchEvent,
    sights: Sender<WatchEvent>,
) where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let key = |object: &K| match kind {
        Kind::Pods => object.uid().unwrap_or_default(),
        _ => full_name(object.meta().namespace.as_deref(), &object.name_any()),
    };
    let send = async |sight| _ = sights.send(sight).await;
    let mut events = pin!(watcher(api, watcher::Config::default().timeout(WATCH_TIMEOUT)));
    let mut listed = Vec::new();
    let mut complaint = None;
    let mut is_absent = false;
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) if is_absent => listed.clear(),
            Ok(Event::Init) => {
                listed.clear();
                send(WatchEvent::Listing(kind)).await;
            }
            Ok(Event::InitApply(object)) => listed.push((key(&object), read(object))),
            Ok(Event::InitDone) => {
                (complaint, is_absent) = (None, false);
                send(wrap(Update::All(std::mem::take(&mut listed)))).await;
                send(WatchEvent::Listed(kind)).await;
            }
            Ok(Event::Apply(object)) => send(wrap(Update::One(key(&object), Some(read(object))))).await,
            Ok(Event::Delete(object)) => send(wrap(Update::One(key(&object), None))).await,
            Err(error) if kind == Kind::Groups && matches!(code(&error), Some(403 | 404)) => {
                if !std::mem::replace(&mut is_absent, true) && code(&error) == Some(403) {
                    tracing::warn!("may not read PodGroups, so only labels give groups their sizes");
                }
                send(WatchEvent::Listed(kind)).await;
                sleep(PAUSE_IF_ABSENT).await;
            }
            Err(error) => {
                let error = Some(error.to_string());
                if std::mem::replace(&mut complaint, error.clone()) != error {
                    tracing::warn!(
                        ?kind,
                        error,
                        "cannot follow Kubernetes; placing nothing until that works again"
                    );
                }
                send(WatchEvent::Trouble).await;
                sleep(PAUSE).await;
            }
        }
    }
}

fn code(error: &watcher::Error) -> Option<u16> {
    match error {
        watcher::Error::InitialListFailed(kube::Error::Api(status))
        | watcher::Error::WatchStartFailed(kube::Error::Api(status)) => Some(status.code),
        _ => None,
    }
}
