//! Watches the Kubernetes objects that placement depends on, and sends their changes to the event loop. The
//! `kube` crate resumes a broken watch, and lists the objects again if the watch has expired.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use berth_sched::pods::{DisruptionBudget, Host};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::resource::v1 as resource;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, PartialObjectMeta};
use kube::runtime::watcher;
use kube::runtime::watcher::Event;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::Sender;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::read::{
    Attachment, DeviceClass, Group, Namespace, NativeGroup, Pod, ResourceClaim, ResourceSlice,
    StorageCapacity, StorageClass, Volume, VolumeClaim,
};
use crate::{Options, read};

/// How long a watch waits after an error before it tries again.
pub(crate) const PAUSE: Duration = Duration::from_millis(500);
/// How often to check again whether an optional kind is served, and may be read.
const PAUSE_IF_ABSENT: Duration = Duration::from_secs(2);
/// The timeout of one watch request, in seconds. It bounds how long a dead connection goes unnoticed.
const WATCH_TIMEOUT: u32 = 30;
/// The API group of Kubernetes's own PodGroups and Workloads.
const SCHEDULING: &str = "scheduling.k8s.io";

/// The kinds of Kubernetes object that the bridge watches. Those from `Groups` on are optional: if the
/// cluster lacks one or forbids reading it, only the pods that need it wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Kind {
    Pods,
    Nodes,
    Namespaces,
    Budgets,
    Groups,
    NativeGroups,
    Workloads,
    VolumeClaims,
    Volumes,
    StorageClasses,
    CsiNodes,
    CsiDrivers,
    StorageCapacities,
    Attachments,
    ResourceClaims,
    ResourceSlices,
    DeviceClasses,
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
    Namespaces(Update<Namespace>),
    Budgets(Update<DisruptionBudget>),
    Groups(Update<Group>),
    NativeGroups(Update<NativeGroup>),
    Workloads(Update<BTreeMap<String, NativeGroup>>),
    VolumeClaims(Update<VolumeClaim>),
    Volumes(Update<Volume>),
    StorageClasses(Update<StorageClass>),
    CsiNodes(Update<BTreeMap<String, u32>>),
    CsiDrivers(Update<bool>),
    StorageCapacities(Update<StorageCapacity>),
    Attachments(Update<Attachment>),
    ResourceClaims(Update<ResourceClaim>),
    ResourceSlices(Update<ResourceSlice>),
    DeviceClasses(Update<DeviceClass>),
    /// The watch has begun to list this kind again. What the bridge knows of the kind is out of date until
    /// `Listed` or `Absent` arrives.
    Listing(Kind),
    Listed(Kind),
    /// The cluster does not serve this optional kind, or forbids reading it.
    Absent(Kind),
    /// A watch has failed. While it keeps failing, this event repeats after each [`PAUSE`].
    Failed,
}

impl Kind {
    pub(crate) const VOLUMES: [Self; 7] = [
        Self::VolumeClaims,
        Self::Volumes,
        Self::StorageClasses,
        Self::CsiNodes,
        Self::CsiDrivers,
        Self::StorageCapacities,
        Self::Attachments,
    ];
    pub(crate) const DEVICES: [Self; 3] = [Self::ResourceClaims, Self::ResourceSlices, Self::DeviceClasses];

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let others = [
            Self::Pods,
            Self::Nodes,
            Self::Namespaces,
            Self::Budgets,
            Self::Groups,
            Self::NativeGroups,
            Self::Workloads,
        ];
        others.into_iter().chain(Self::VOLUMES).chain(Self::DEVICES)
    }

    /// The kind's name in a ClusterRole and in `kubectl`.
    pub(crate) fn plural(self) -> &'static str {
        match self {
            Self::Pods => "pods",
            Self::Nodes => "nodes",
            Self::Namespaces => "namespaces",
            Self::Budgets => "poddisruptionbudgets",
            Self::Groups | Self::NativeGroups => "podgroups",
            Self::Workloads => "workloads",
            Self::VolumeClaims => "persistentvolumeclaims",
            Self::Volumes => "persistentvolumes",
            Self::StorageClasses => "storageclasses",
            Self::CsiNodes => "csinodes",
            Self::CsiDrivers => "csidrivers",
            Self::StorageCapacities => "csistoragecapacities",
            Self::Attachments => "volumeattachments",
            Self::ResourceClaims => "resourceclaims",
            Self::ResourceSlices => "resourceslices",
            Self::DeviceClasses => "deviceclasses",
        }
    }
}

/// `namespace/name`, or the name alone for an object that has no namespace.
pub(crate) fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}/{name}"))
}

/// The tasks of the watches, and what each new one needs.
struct Watches {
    client: Client,
    sender: Sender<WatchEvent>,
    tasks: JoinSet<()>,
}

/// Makes an event of an update.
type Wrap<T> = fn(Update<T>) -> WatchEvent;

/// Starts one task for each watch. The tasks end when the returned set is dropped.
pub(crate) fn start(client: &Client, options: &Options, sender: &Sender<WatchEvent>) -> JoinSet<()> {
    use WatchEvent as To;

    let Options { scheduler_name, rack_label, .. } = options.clone();
    let pod = move |object| Box::new(read::pod(object, &scheduler_name));
    let namespace = |object: PartialObjectMeta<core::Namespace>| read::namespace(object.metadata);
    let groups = ApiResource::from_gvk(&GroupVersionKind::gvk("scheduling.x-k8s.io", "v1alpha1", "PodGroup"));
    let mut all = Watches { client: client.clone(), sender: sender.clone(), tasks: JoinSet::new() };
    all.add(Kind::Pods, ApiResource::erase::<core::Pod>(&()), pod, To::Pods);
    all.add(Kind::Nodes, (), move |object| read::host(object, &rack_label), To::Nodes);
    all.add(Kind::Namespaces, (), namespace, To::Namespaces);
    all.add(Kind::Budgets, (), read::budget, To::Budgets);
    all.add(Kind::Groups, groups, read::group, To::Groups);
    all.add(Kind::VolumeClaims, (), read::volume_claim, To::VolumeClaims);
    all.add(Kind::Volumes, (), read::volume, To::Volumes);
    all.add(Kind::StorageClasses, (), read::storage_class, To::StorageClasses);
    all.add(Kind::CsiNodes, (), read::attach_limits, To::CsiNodes);
    all.add(Kind::CsiDrivers, (), read::publishes_capacity, To::CsiDrivers);
    all.add(Kind::StorageCapacities, (), read::storage_capacity, To::StorageCapacities);
    all.add(Kind::Attachments, (), read::attachment, To::Attachments);
    all.add(
        Kind::ResourceClaims,
        ApiResource::erase::<resource::ResourceClaim>(&()),
        read::resource_claim,
        To::ResourceClaims,
    );
    all.add(
        Kind::ResourceSlices,
        ApiResource::erase::<resource::ResourceSlice>(&()),
        read::resource_slice,
        To::ResourceSlices,
    );
    all.add(
        Kind::DeviceClasses,
        ApiResource::erase::<resource::DeviceClass>(&()),
        read::device_class,
        To::DeviceClasses,
    );
    all.add_discovered(Kind::NativeGroups, read::native_group, To::NativeGroups);
    all.add_discovered(Kind::Workloads, read::workload, To::Workloads);
    all.tasks
}

impl Watches {
    /// Starts the watch of one kind. `read` reduces each object.
    fn add<K, T>(
        &mut self,
        kind: Kind,
        resource: K::DynamicType,
        read: impl Fn(K) -> T + Send + Sync + 'static,
        wrap: Wrap<T>,
    ) where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
        T: Send + 'static,
    {
        let api = Api::all_with(self.client.clone(), &resource);
        let mut watch = Watch { kind, sender: self.sender.clone(), wrap, is_absent: false };
        self.tasks.spawn(async move {
            loop {
                watch.follow(api.clone(), &read).await;
                sleep(PAUSE_IF_ABSENT).await;
            }
        });
    }

    /// Starts the watch of a kind in [`SCHEDULING`], in whichever version the cluster serves at the time.
    fn add_discovered<T: Send + 'static>(&mut self, kind: Kind, read: fn(DynamicObject) -> T, wrap: Wrap<T>) {
        let client = self.client.clone();
        let mut watch = Watch { kind, sender: self.sender.clone(), wrap, is_absent: false };
        self.tasks.spawn(async move {
            loop {
                match discover(&client, kind.plural()).await {
                    Some(resource) => watch.follow(Api::all_with(client.clone(), &resource), &read).await,
                    None => watch.note_absent().await,
                }
                sleep(PAUSE_IF_ABSENT).await;
            }
        });
    }
}

/// The resource with this plural name in [`SCHEDULING`], in the version that the API server prefers among
/// those that have it.
async fn discover(client: &Client, plural: &str) -> Option<ApiResource> {
    let group =
        client.list_api_groups().await.ok()?.groups.into_iter().find(|group| group.name == SCHEDULING)?;
    for version in group.versions {
        let served = client.list_api_group_resources(&version.group_version).await.ok()?;
        if let Some(resource) = served.resources.iter().find(|resource| resource.name == plural) {
            let kind = GroupVersionKind::gvk(SCHEDULING, &version.version, &resource.kind);
            return Some(ApiResource::from_gvk_with_plural(&kind, plural));
        }
    }
    None
}

/// The watch of one kind.
struct Watch<T> {
    kind: Kind,
    sender: Sender<WatchEvent>,
    wrap: Wrap<T>,
    is_absent: bool,
}

impl<T> Watch<T> {
    async fn send(&self, event: WatchEvent) {
        // Sending fails only while the bridge is exiting.
        let _ = self.sender.send(event).await;
    }

    async fn note_absent(&mut self) {
        if !std::mem::replace(&mut self.is_absent, true) {
            self.send(WatchEvent::Absent(self.kind)).await;
        }
    }

    /// Sends the changes to the objects. It returns only if the kind is optional and absent.
    async fn follow<K>(&mut self, api: Api<K>, read: &impl Fn(K) -> T)
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let Self { kind, wrap, .. } = *self;
        let key = |object: &K| match kind {
            Kind::Pods => object.uid().unwrap_or_default(),
            _ => full_name(object.meta().namespace.as_deref(), &object.name_any()),
        };
        let mut events = pin!(watcher(api, watcher::Config::default().timeout(WATCH_TIMEOUT)));
        let mut listed = Vec::new();
        let mut last_error = None;
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) if self.is_absent => listed.clear(),
                Ok(Event::Init) => {
                    listed.clear();
                    self.send(WatchEvent::Listing(kind)).await;
                }
                Ok(Event::InitApply(object)) => listed.push((key(&object), read(object))),
                Ok(Event::InitDone) => {
                    last_error = None;
                    self.is_absent = false;
                    self.send(wrap(Update::All(std::mem::take(&mut listed)))).await;
                    self.send(WatchEvent::Listed(kind)).await;
                }
                Ok(Event::Apply(object)) => {
                    self.send(wrap(Update::One(key(&object), Some(read(object))))).await
                }
                Ok(Event::Delete(object)) => self.send(wrap(Update::One(key(&object), None))).await,
                Err(error) if kind >= Kind::Groups && matches!(code(&error), Some(403 | 404)) => {
                    if !self.is_absent && code(&error) == Some(403) {
                        tracing::warn!("may not read {}, so the pods that need them wait", kind.plural());
                    }
                    return self.note_absent().await;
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
                    self.send(WatchEvent::Failed).await;
                    sleep(PAUSE).await;
                }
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
