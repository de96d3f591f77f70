//! Watches the Kubernetes objects that placement depends on, and sends their changes to the event loop. The
//! `kube` crate resumes a broken watch, and lists the objects again if the watch has expired.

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

/// How long a watch waits after an error before it tries again.
pub(crate) const PAUSE: Duration = Duration::from_millis(500);
/// How often to check again whether PodGroups have been installed, or may be read.
const PAUSE_IF_ABSENT: Duration = Duration::from_secs(2);
/// The timeout of one watch request, in seconds. It bounds how long a dead connection goes unnoticed.
const WATCH_TIMEOUT: u32 = 30;

/// The kinds of Kubernetes object that the bridge watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Pods,
    Nodes,
    Namespaces,
    Budgets,
    Groups,
}

/// A change to the objects of one kind, by their keys.
pub(crate) enum Update<T> {
    /// The new value of one object; `None` if the object was deleted.
    One(String, Option<T>),
    /// The complete list of the objects. Any object that is not in it was deleted.
    All(Vec<(String, T)>),
}

/// What a watch reports. The key of a pod is its UID, and the key of any other object is its [`full_name`].
pub(crate) enum WatchEvent {
    Pods(Update<Box<Pod>>),
    Nodes(Update<Host>),
    Namespaces(Update<Labels>),
    Budgets(Update<DisruptionBudget>),
    Groups(Update<Group>),
    /// The watch has begun to list this kind again. What the bridge knows of the kind is out of date until
    /// `Listed` arrives.
    Listing(Kind),
    Listed(Kind),
    /// A watch has failed. While it keeps failing, this event repeats after each [`PAUSE`].
    Failed,
}

impl Kind {
    pub(crate) const ALL: [Self; 5] =
        [Self::Pods, Self::Nodes, Self::Namespaces, Self::Budgets, Self::Groups];
}

/// `namespace/name`, or the name alone for an object that has no namespace.
pub(crate) fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}/{name}"))
}

/// Starts one task for each watch. The tasks end when the returned set is dropped.
pub(crate) fn start(client: &Client, options: &Options, sender: &Sender<WatchEvent>) -> JoinSet<()> {
    let Options { scheduler_name, rack_label, .. } = options.clone();
    let mut all = JoinSet::new();
    let pod = move |object| Box::new(read::pod(object, &scheduler_name));
    let host = move |object| read::host(object, &rack_label);
    let labels = |object: PartialObjectMeta<Namespace>| object.metadata.labels.unwrap_or_default();
    let groups = ApiResource::from_gvk(&GroupVersionKind::gvk("scheduling.x-k8s.io", "v1alpha1", "PodGroup"));
    let groups = Api::<DynamicObject>::all_with(client.clone(), &groups);
    let to = || sender.clone();
    all.spawn(follow(Kind::Pods, Api::all(client.clone()), pod, WatchEvent::Pods, to()));
    all.spawn(follow(Kind::Nodes, Api::all(client.clone()), host, WatchEvent::Nodes, to()));
    all.spawn(follow(Kind::Namespaces, Api::all(client.clone()), labels, WatchEvent::Namespaces, to()));
    all.spawn(follow(Kind::Budgets, Api::all(client.clone()), read::budget, WatchEvent::Budgets, to()));
    all.spawn(follow(Kind::Groups, groups, read::group, WatchEvent::Groups, to()));
    all
}

/// Runs the watch of one kind. `read` reduces each object, and `wrap` makes an event of an update.
async fn follow<K, T>(
    kind: Kind,
    api: Api<K>,
    read: impl Fn(K) -> T,
    wrap: fn(Update<T>) -> WatchEvent,
    sender: Sender<WatchEvent>,
) where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let key = |object: &K| match kind {
        Kind::Pods => object.uid().unwrap_or_default(),
        _ => full_name(object.meta().namespace.as_deref(), &object.name_any()),
    };
    let send = async |event| _ = sender.send(event).await;
    let mut events = pin!(watcher(api, watcher::Config::default().timeout(WATCH_TIMEOUT)));
    let mut listed = Vec::new();
    let mut last_error = None;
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
                last_error = None;
                is_absent = false;
                send(wrap(Update::All(std::mem::take(&mut listed)))).await;
                send(WatchEvent::Listed(kind)).await;
            }
            Ok(Event::Apply(object)) => send(wrap(Update::One(key(&object), Some(read(object))))).await,
            Ok(Event::Delete(object)) => send(wrap(Update::One(key(&object), None))).await,
            // PodGroups are optional: the cluster may lack their definition, or forbid reading them.
            Err(error) if kind == Kind::Groups && matches!(code(&error), Some(403 | 404)) => {
                if !is_absent && code(&error) == Some(403) {
                    tracing::warn!("may not read PodGroups, so only labels give groups their sizes");
                }
                is_absent = true;
                send(WatchEvent::Listed(kind)).await;
                sleep(PAUSE_IF_ABSENT).await;
            }
            Err(error) => {
                let error = Some(error.to_string());
                if last_error != error {
                    tracing::warn!(
                        ?kind,
                        error,
                        "cannot follow Kubernetes; placing nothing until that works again"
                    );
                }
                last_error = error;
                send(WatchEvent::Failed).await;
                sleep(PAUSE).await;
            }
        }
    }
}

/// The HTTP status code of a list or a watch that the API server refused.
fn code(error: &watcher::Error) -> Option<u16> {
    match error {
        watcher::Error::InitialListFailed(kube::Error::Api(status))
        | watcher::Error::WatchStartFailed(kube::Error::Api(status)) => Some(status.code),
        _ => None,
    }
}
