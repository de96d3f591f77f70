//! A real etcd and kube-apiserver on loopback. There is no kubelet, and controllers run only if a test starts
//! them, so the tests do their part.

use std::fs::File;
use std::net::TcpListener;
use std::process::Child;

use futures_util::StreamExt;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::config::Kubeconfig;
use kube::core::Request;

use crate::harness::*;

pub(crate) const PODS: &str = "/api/v1/namespaces/default/pods";
pub(crate) const NODES: &str = "/api/v1/nodes";

/// A child process that is killed when this value is dropped.
pub(crate) struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

impl Process {
    pub(crate) fn start(shell: &Shell, log: &str, line: &str) -> Self {
        let log = File::options().create(true).append(true).open(shell.path(log)).unwrap();
        Self(
            shell
                .command(&format!("exec {line}"))
                .stdout(log.try_clone().unwrap())
                .stderr(log)
                .spawn()
                .unwrap(),
        )
    }
}

pub(crate) struct Plane {
    pub(crate) api_server: Option<Process>,
    _etcd: Process,
    client: Option<kube::Client>,
    runtime: tokio::runtime::Runtime,
    ports: [u16; 3],
    pub(crate) shell: Shell,
}

/// A free TCP port from a range below the ports that the kernel hands out, and apart from the ports of local
/// clusters.
fn free_port() -> TcpListener {
    (0..100).find_map(|_| TcpListener::bind(("127.0.0.1", fastrand::u16(30_000..32_700))).ok()).unwrap()
}

impl Plane {
    pub(crate) fn start() -> Self {
        let shell = Shell::new();
        let key = rcgen::KeyPair::generate().unwrap();
        let ports = [(); 3].map(|()| free_port()).map(|socket| socket.local_addr().unwrap().port());
        let token = uuid::Uuid::new_v4();
        let [_, clients, peers] = ports.map(|port| format!("http://127.0.0.1:{port}"));
        shell.sh("command -v etcd kube-apiserver").ok();
        shell.write("signing.key", key.serialize_pem());
        shell.write("signing.pub", key.public_key_pem());
        shell.write("tokens", format!("{token},tester,tester,system:masters\n"));
        let line = format!(
            "etcd --data-dir etcd --listen-client-urls {clients} --advertise-client-urls {clients} --listen-peer-urls {peers} \
             --initial-advertise-peer-urls {peers} --initial-cluster default={peers} --experimental-watch-progress-notify-interval 1s"
        );
        let _etcd = Process::start(&shell, "etcd.log", &line);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let mut plane = Self { api_server: None, _etcd, client: None, runtime, ports, shell };
        plane.write_kubeconfig("kubeconfig", &token.to_string());
        plane.start_api_server();
        let account = json!({"metadata": {"name": "default"}});
        until("there is a namespace", || {
            plane.try_create("/api/v1/namespaces/default/serviceaccounts", &account).is_ok()
        });
        plane
    }

    /// Writes a kubeconfig that uses this token, and returns its path.
    pub(crate) fn write_kubeconfig(&self, name: &str, token: &str) -> String {
        let cluster = json!({"server": format!("https://127.0.0.1:{}", self.ports[0]), "certificate-authority": self.shell.path("apiserver.crt")});
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "own",
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
            "clusters": [{"name": "own", "cluster": cluster}], "users": [{"name": "own", "user": {"token": token}}],
        });
        self.shell.write(name, config.to_string());
        self.shell.path(name).display().to_string()
    }

    pub(crate) fn kubeconfig(&self) -> String {
        self.shell.path("kubeconfig").display().to_string()
    }

    pub(crate) fn start_api_server(&mut self) {
        let [port, etcd, _] = self.ports;
        let line = format!(
            "kube-apiserver --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port} --cert-dir . \
             --etcd-servers http://127.0.0.1:{etcd} --token-auth-file tokens --authorization-mode RBAC --anonymous-auth=false \
             --service-account-issuer https://127.0.0.1 --service-account-signing-key-file signing.key \
             --service-account-key-file signing.pub --service-cluster-ip-range 10.96.0.0/24 --endpoint-reconciler-type none"
        );
        self.api_server = Some(Process::start(&self.shell, "api.log", &line));
        until("the API server is ready", || {
            let ended = self.api_server.as_mut().unwrap().0.try_wait().unwrap();
            assert_eq!(ended, None, "{:#?}", self.shell.lines("api.log"));
            self.client = self.runtime.block_on(async {
                let file = Kubeconfig::read_from(self.kubeconfig()).unwrap();
                let choice = Default::default();
                let client: kube::Client =
                    kube::Config::from_custom_kubeconfig(file, &choice).await.ok()?.try_into().ok()?;
                client
                    .request_text(Request::new("").get("readyz", &Default::default()).unwrap())
                    .await
                    .ok()?;
                Some(client)
            });
            self.client.is_some()
        });
    }

    /// Starts kube-scheduler with its limit on the rate of requests lifted.
    pub(crate) fn start_kube_scheduler(&self) -> Process {
        let line = "kube-scheduler --kubeconfig kubeconfig --secure-port 0 --kube-api-qps 5000 --kube-api-burst 5000";
        Process::start(&self.shell, "scheduler.log", line)
    }

    /// Starts Kubernetes's controllers of Jobs, volumes and claims.
    pub(crate) fn start_controllers(&self) -> Process {
        let line = "kube-controller-manager --kubeconfig kubeconfig --secure-port 0 --leader-elect=false \
            --kube-api-qps 5000 --kube-api-burst 5000 --pvclaimbinder-sync-period 1s --controllers \
            job-controller,persistentvolume-binder-controller,ephemeral-volume-controller,resourceclaim-controller";
        Process::start(&self.shell, "controllers.log", line)
    }

    pub(crate) fn client(&self) -> &kube::Client {
        self.client.as_ref().unwrap()
    }

    pub(crate) fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(work)
    }

    async fn post(&self, path: &str, object: &Value) -> kube::Result<Value> {
        self.client()
            .request(Request::new(path).create(&PostParams::default(), object.to_string().into()).unwrap())
            .await
    }

    pub(crate) fn try_create(&self, path: &str, object: &Value) -> kube::Result<Value> {
        self.block_on(self.post(path, object))
    }

    #[track_caller]
    pub(crate) fn create(&self, path: &str, object: Value) -> Value {
        self.try_create(path, &object).unwrap()
    }

    /// Creates objects under an API path, several at a time.
    pub(crate) fn create_all(&self, path: &str, objects: impl IntoIterator<Item = Value>) {
        let create = async |object| _ = self.post(path, &object).await.unwrap();
        self.block_on(futures_util::stream::iter(objects).for_each_concurrent(16, create));
    }

    pub(crate) fn get(&self, path: &str) -> Value {
        let (parent, name) = path.rsplit_once('/').unwrap();
        let request = Request::new(parent).get(name, &Default::default()).unwrap();
        self.block_on(self.client().request(request)).unwrap()
    }

    pub(crate) fn list(&self, path: &str) -> Vec<Value> {
        self.get(path)["items"].as_array().unwrap().clone()
    }

    #[track_caller]
    pub(crate) fn patch(&self, path: &str, name: &str, patch: Value) {
        let path = format!("{path}/{name}");
        let (parent, name) = path.rsplit_once('/').unwrap();
        let request = Request::new(parent).patch(name, &PatchParams::default(), &Patch::Merge(patch));
        self.block_on(self.client().request_text(request.unwrap())).unwrap();
    }

    /// Deletes a pod with no grace period, as a kubelet does once the pod's containers have stopped.
    #[track_caller]
    pub(crate) fn delete(&self, path: &str, name: &str) {
        let request = Request::new(path).delete(name, &DeleteParams::default().grace_period(0));
        self.block_on(self.client().request_text(request.unwrap())).unwrap();
    }

    /// Adds nodes with these numbers, named `n0`, `n1` and so on, with `per_rack` of them in each rack.
    pub(crate) fn add_nodes(&self, numbers: std::ops::Range<usize>, per_rack: usize, cpu: u32) {
        let node = |number: usize| {
            let name = format!("n{number}");
            let has = json!({"cpu": cpu.to_string(), "memory": "16Gi", "pods": "110"});
            let labels = json!({"kubernetes.io/hostname": name, "topology.kubernetes.io/rack": format!("r{}", number / per_rack)});
            json!({"metadata": {"name": name, "labels": labels}, "status": {"capacity": has, "allocatable": has}})
        };
        self.create_all(NODES, numbers.clone().map(node));
        numbers
            .for_each(|number| self.patch(NODES, &format!("n{number}"), json!({"spec": {"taints": null}})));
    }
}

pub(crate) fn pod(name: &str, scheduler: &str, cpu: &str) -> Value {
    let container = json!({"name": "main", "image": "none", "resources": {"requests": {"cpu": cpu}}});
    json!({"metadata": {"name": name}, "spec": {"schedulerName": scheduler, "containers": [container]}})
}
