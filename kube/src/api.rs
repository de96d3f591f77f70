//! What the bridge asks of Kubernetes. Every write names a pod's UID or version, so none hits a namesake.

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
use crate::read::{Notice, PodRef};

const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: u32 = 30;
/// Kubernetes refuses an event with more.
const LONGEST_MESSAGE: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ApiRequest {
    Bind {
        pod: PodRef,
        node: String,
    },
    /// Finds the unfinished pods of a node, in case the watch is behind.
    Survey {
        job: JobId,
        node: String,
    },
    /// Finds whichever pod has this one's name.
    LookUp(PodRef),
    Evict(PodRef, Eviction),
    Tell {
        pod: PodRef,
        version: String,
        notice: Notice,
    },
    Announce {
        pod: PodRef,
        node: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Eviction {
    pub(crate) is_preemption: bool,
    pub(crate) message: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Failure {
    Gone,
    /// The pod is no longer as it was seen, and the watch will say how.
    Conflict,
    Refused(String),
    /// Nothing has happened, and nothing should be asked for so long.
    Throttled(Duration),
    /// It may have happened.
    Unsure(String),
}

/// The UIDs of any pods that were found.
pub(crate) type Outcome = Result<Vec<String>, Failure>;

#[derive(Clone)]
pub(crate) struct Kubernetes {
    pub(crate) client: Client,
    scheduler: String,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let Error::Api(status) = error else { return Self::Unsure(error.to_string()) };
        let pause = status.details.as_ref().map_or(1, |own| own.retry_after_seconds.clamp(1, LONGEST_PAUSE));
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
        // A Binding is checked again before each try.
        config.default_retry = false;
        config.connect_timeout = Some(Duration::from_secs(1));
        Ok(Self { client: config.try_into()?, scheduler: options.scheduler_name.clone() })
    }

    pub(crate) async fn carry_out(&self, request: &ApiRequest) -> Outcome {
        match tokio::time::timeout(TIMEOUT, self.ask(request)).await {
            Ok(outcome) => Ok(outcome?),
            Err(_) => Err(Failure::Unsure("the API server did not answer in time".into())),
        }
    }

    async fn ask(&self, request: &ApiRequest) -> Result<Vec<String>, Error> {
        match request {
            ApiRequest::Survey { node, .. } => {
                let fields = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
                let pods = Api::<Pod>::all(self.client.clone());
                let found = pods.list_metadata(&ListParams::default().fields(&fields)).await?;
                return Ok(found.into_iter().filter_map(|pod| pod.metadata.uid).collect());
            }
            ApiRequest::LookUp(PodRef { namespace, name, .. }) => {
                let found =
                    Api::<Pod>::namespaced(self.client.clone(), namespace).get_metadata_opt(name).await?;
                return Ok(found.and_then(|pod| pod.metadata.uid).into_iter().collect());
            }
            ApiRequest::Bind { pod, node } => {
                let metadata = json!({ "name": pod.name, "uid": pod.uid });
                let binding = json!({ "metadata": metadata, "target": { "kind": "Node", "name": node } });
                self.post(pod, &format!("pods/{}/binding", pod.name), binding).await?;
            }
            ApiRequest::Evict(pod, eviction) => self.evict(pod, eviction).await?,
            ApiRequest::Tell { pod, version, notice: Notice { message, nominated } } => {
                let condition = condition("PodScheduled", "False", "Unschedulable", message);
                let status = json!({ "conditions": [condition], "nominatedNodeName": nominated });
                self.patch(pod, json!({ "metadata": { "resourceVersion": version }, "status": status }))
                    .await?;
                self.record(pod, "Warning", "FailedScheduling", message).await?;
            }
            ApiRequest::Announce { pod, node } => {
                let message = format!("Successfully assigned {}/{} to {node}", pod.namespace, pod.name);
                self.record(pod, "Normal", "Scheduled", &message).await?;
            }
        }
        Ok(Vec::new())
    }

    async fn evict(&self, pod: &PodRef, Eviction { is_preemption, message }: &Eviction) -> Result<(), Error> {
        if *is_preemption {
            let status = json!({ "conditions": [condition("DisruptionTarget", "True", "PreemptionByScheduler", message)] });
            self.patch(pod, json!({ "metadata": { "uid": pod.uid }, "status": status })).await?;
        }
        let only_it = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
        let request = within(pod, "pods").delete(&pod.name, &DeleteParams::default().preconditions(only_it));
        self.client.request_text(request.map_err(Error::BuildRequest)?).await?;
        self.record(pod, "Normal", if *is_preemption { "Preempted" } else { "Stopped" }, message).await
    }

    async fn record(&self, pod: &PodRef, kind: &str, reason: &str, message: &str) -> Result<(), Error> {
        let PodRef { uid, namespace, name } = pod;
        let now = Time(Timestamp::now());
        let event = json!({
            "metadata": { "generateName": format!("{}-", &name[..name.floor_char_boundary(200)]) },
            "involvedObject": { "apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid },
            "type": kind,
            "reason": reason,
            "message": message[..message.floor_char_boundary(LONGEST_MESSAGE)],
            "source": { "component": self.scheduler },
            "reportingComponent": self.scheduler,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        self.post(pod, "events", event).await
    }

    /// The answer is not worth parsing.
    async fn post(&self, pod: &PodRef, path: &str, body: Value) -> Result<(), Error> {
        let request = within(pod, path).create(&PostParams::default(), body.to_string().into());
        self.client.request_text(request.map_err(Error::BuildRequest)?).await.map(drop)
    }

    async fn patch(&self, pod: &PodRef, body: Value) -> Result<(), Error> {
        let how = PatchParams::default();
        let patch = Patch::Strategic(body);
        let request = within(pod, "pods").patch_subresource("status", &pod.name, &how, &patch);
        self.client.request_text(request.map_err(Error::BuildRequest)?).await.map(drop)
    }
}

fn within(pod: &PodRef, path: &str) -> Request {
    Request::new(format!("/api/v1/namespaces/{}/{path}", pod.namespace))
}

fn condition(kind: &str, status: &str, reason: &str, message: &str) -> Value {
    let now = Time(Timestamp::now());
    json!({ "type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": now })
}
