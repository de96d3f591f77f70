//! The requests that the bridge sends to the Kubernetes API server.
//!
//! Every write to a pod names the pod's UID or resource version, so it cannot affect a newer pod with the
//! same name.

use std::fmt;
use std::time::Duration;

use berth_sched::job::JobId;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::Request;
use kube::{Api, Client, Config, Error};
use serde_json::{Value, json};

use crate::Options;
use crate::cluster::ObjectKey;
use crate::read::{PendingStatus, PodRef};
use crate::watch::Kind;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The longest pause, in seconds, that the bridge accepts from a throttled reply.
const MAX_THROTTLE_SECONDS: u32 = 30;
/// The longest message of an event, in bytes. Kubernetes refuses an event with a longer one.
const MAX_EVENT_MESSAGE: usize = 1024;

/// One thing that the bridge wants done or looked up in Kubernetes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ApiRequest {
    /// Binds a pod to a node.
    Bind {
        pod: PodRef,
        node: String,
    },
    /// Lists the pods on a node that have not finished, in case the watch is behind. `job` is the job that
    /// waits for the answer.
    ListPodsOnNode {
        job: JobId,
        node: String,
    },
    /// Gets the UID of the pod that has this pod's name now, if there is one.
    LookUp(PodRef),
    /// Deletes a pod, and records an event that says why.
    Evict(PodRef, Eviction),
    /// Writes why a pod is waiting to its status, and records a `FailedScheduling` event.
    UpdateStatus {
        pod: PodRef,
        version: String,
        pending_status: PendingStatus,
    },
    /// Records a `Scheduled` event for a pod that has been bound.
    RecordScheduled {
        pod: PodRef,
        node: String,
    },
    Write(Box<Write>),
}

/// A change to a claim or a volume. It takes effect only if the object has not changed since the bridge saw
/// it.
#[derive(Clone, PartialEq)]
pub(crate) struct Write {
    pub(crate) object: ObjectKey,
    /// The `resourceVersion` that the bridge has seen.
    pub(crate) version: String,
    /// A merge patch for the object, and then one for its status. Either may be null.
    pub(crate) patch: Value,
    pub(crate) status: Value,
    /// The devices that the change allocates.
    pub(crate) devices: Vec<String>,
}

/// Leaves the patches out of the log, since they have users' configuration for drivers.
impl fmt::Debug for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.object.0.plural(), self.object.1)
    }
}

/// Why a pod is being deleted.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Eviction {
    pub(crate) is_preemption: bool,
    pub(crate) message: String,
}

/// How a request to Kubernetes failed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Failure {
    /// The object does not exist.
    Gone,
    /// The pod has changed since the bridge saw it. The watch will deliver the change.
    Conflict,
    /// The API server rejected the request as invalid or forbidden, with this message.
    Refused(String),
    /// The request had no effect, and the API server wants no more requests for this long.
    Throttled(Duration),
    /// The request may or may not have taken effect, as after a timeout.
    Unsure(String),
}

/// The result of a request: the UIDs of the pods that it found, or the versions of an object that a [`Write`]
/// has replaced. It is empty for any other request.
pub(crate) type Outcome = Result<Vec<String>, Failure>;

/// A connection to the Kubernetes API server.
#[derive(Clone)]
pub(crate) struct Kubernetes {
    pub(crate) client: Client,
    /// The scheduler's name, which events give as their source.
    scheduler: String,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let Error::Api(status) = error else { return Self::Unsure(error.to_string()) };
        let pause = status
            .details
            .as_ref()
            .map_or(1, |details| details.retry_after_seconds.clamp(1, MAX_THROTTLE_SECONDS));
        match status.code {
            404 => Self::Gone,
            409 => Self::Conflict,
            429 => Self::Throttled(Duration::from_secs(pause.into())),
            400 | 403 | 422 => Self::Refused(status.message),
            _ => Self::Unsure(status.message),
        }
    }
}

impl Kubernetes {
    pub(crate) async fn connect(options: &Options) -> Result<Self, Box<dyn std::error::Error>> {
        let choice = KubeConfigOptions { context: options.context.clone(), ..KubeConfigOptions::default() };
        let mut config = match (&options.kubeconfig, &options.context) {
            (Some(path), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &choice).await?,
            (None, Some(_)) => Config::from_kubeconfig(&choice).await?,
            (None, None) => Config::infer().await?,
        };
        // The client must not retry by itself, since the bridge checks a Binding again before each try.
        config.default_retry = false;
        config.connect_timeout = Some(Duration::from_secs(1));
        Ok(Self { client: config.try_into()?, scheduler: options.scheduler_name.clone() })
    }

    /// Sends a request, and waits for its result until the timeout.
    pub(crate) async fn carry_out(&self, request: &ApiRequest) -> Outcome {
        match tokio::time::timeout(TIMEOUT, self.send(request)).await {
            Ok(outcome) => Ok(outcome?),
            Err(_) => Err(Failure::Unsure("the API server did not answer in time".into())),
        }
    }

    async fn send(&self, request: &ApiRequest) -> Result<Vec<String>, Error> {
        match request {
            ApiRequest::ListPodsOnNode { node, .. } => {
                let fields = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
                let pods = Api::<Pod>::all(self.client.clone());
                let found = pods.list_metadata(&ListParams::default().fields(&fields)).await?;
                return Ok(found.into_iter().filter_map(|pod| pod.metadata.uid).collect());
            }
            ApiRequest::LookUp(PodRef { namespace, name, .. }) => {
                let found =
                    Api::<Pod>::namespaced(self.client.clone(), namespace).get_metadata_opt(name).await?;
                return Ok(Vec::from_iter(found.and_then(|pod| pod.metadata.uid)));
            }
            ApiRequest::Bind { pod, node } => {
                let metadata = json!({ "name": pod.name, "uid": pod.uid });
                let binding = json!({ "metadata": metadata, "target": { "kind": "Node", "name": node } });
                self.post(pod, &format!("pods/{}/binding", pod.name), binding).await?;
            }
            ApiRequest::Evict(pod, eviction) => self.evict(pod, eviction).await?,
            ApiRequest::Write(write) => return self.write(write).await,
            ApiRequest::UpdateStatus {
                pod,
                version,
                pending_status: PendingStatus { message, nominated },
            } => {
                let condition = condition("PodScheduled", "False", "Unschedulable", message);
                let status = json!({ "conditions": [condition], "nominatedNodeName": nominated });
                self.patch(pod, json!({ "metadata": { "resourceVersion": version }, "status": status }))
                    .await?;
                self.record_event(pod, "Warning", "FailedScheduling", message).await?;
            }
            ApiRequest::RecordScheduled { pod, node } => {
                let message = format!("Successfully assigned {}/{} to {node}", pod.namespace, pod.name);
                self.record_event(pod, "Normal", "Scheduled", &message).await?;
            }
        }
        Ok(Vec::new())
    }

    async fn write(
        &self,
        Write { object: (kind, key), version, patch, status, .. }: &Write,
    ) -> Result<Vec<String>, Error> {
        let api = if *kind == Kind::ResourceClaims { "apis/resource.k8s.io/v1" } else { "api/v1" };
        let (collection, name) = match key.split_once('/') {
            Some((namespace, name)) => (format!("/{api}/namespaces/{namespace}/{}", kind.plural()), name),
            None => (format!("/{api}/{}", kind.plural()), key.as_str()),
        };
        let mut replaced = Vec::new();
        let mut version = version.clone();
        let collection = Request::new(collection);
        let how = PatchParams::default();
        for (is_status, patch) in [(false, patch), (true, status)] {
            if patch.is_null() {
                continue;
            }
            let mut patch = patch.clone();
            patch["metadata"]["resourceVersion"] = version.as_str().into();
            let patch = Patch::Merge(patch);
            let request = if is_status {
                collection.patch_subresource("status", name, &how, &patch)
            } else {
                collection.patch_metadata(name, &how, &patch)
            };
            let written: Value = self.client.request(request.map_err(Error::BuildRequest)?).await?;
            let new = written["metadata"]["resourceVersion"].as_str().unwrap_or_default().to_owned();
            replaced.push(std::mem::replace(&mut version, new));
        }
        Ok(replaced)
    }

    async fn evict(&self, pod: &PodRef, Eviction { is_preemption, message }: &Eviction) -> Result<(), Error> {
        if *is_preemption {
            let condition = condition("DisruptionTarget", "True", "PreemptionByScheduler", message);
            let status = json!({ "conditions": [condition] });
            self.patch(pod, json!({ "metadata": { "uid": pod.uid }, "status": status })).await?;
        }
        let same_uid = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
        let request = within(pod, "pods").delete(&pod.name, &DeleteParams::default().preconditions(same_uid));
        self.client.request_text(request.map_err(Error::BuildRequest)?).await?;
        self.record_event(pod, "Normal", if *is_preemption { "Preempted" } else { "Stopped" }, message).await
    }

    /// Creates a Kubernetes event about a pod. `kind` is `Normal` or `Warning`.
    async fn record_event(&self, pod: &PodRef, kind: &str, reason: &str, message: &str) -> Result<(), Error> {
        let PodRef { uid, namespace, name } = pod;
        let now = Time(Timestamp::now());
        let event = json!({
            "metadata": { "generateName": format!("{}-", &name[..name.floor_char_boundary(200)]) },
            "involvedObject": { "apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid },
            "type": kind,
            "reason": reason,
            "message": message[..message.floor_char_boundary(MAX_EVENT_MESSAGE)],
            "source": { "component": self.scheduler },
            "reportingComponent": self.scheduler,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        self.post(pod, "events", event).await
    }

    /// Creates an object in the pod's namespace. The reply is not parsed, since nothing in it is needed.
    async fn post(&self, pod: &PodRef, path: &str, body: Value) -> Result<(), Error> {
        let request = within(pod, path).create(&PostParams::default(), body.to_string().into());
        self.client.request_text(request.map_err(Error::BuildRequest)?).await.map(drop)
    }

    /// Applies a strategic merge patch to the pod's status.
    async fn patch(&self, pod: &PodRef, body: Value) -> Result<(), Error> {
        let how = PatchParams::default();
        let patch = Patch::Strategic(body);
        let request = within(pod, "pods").patch_subresource("status", &pod.name, &how, &patch);
        self.client.request_text(request.map_err(Error::BuildRequest)?).await.map(drop)
    }
}

/// A request builder for a path within the pod's namespace.
fn within(pod: &PodRef, path: &str) -> Request {
    Request::new(format!("/api/v1/namespaces/{}/{path}", pod.namespace))
}

/// A condition for a pod's status, which changed just now.
fn condition(kind: &str, status: &str, reason: &str, message: &str) -> Value {
    let now = Time(Timestamp::now());
    json!({ "type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": now })
}
