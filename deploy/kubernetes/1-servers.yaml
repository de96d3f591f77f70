# Three servers. berth-0 founds the cluster, and the others wait for the secret `berth-join`: see docs/deploy.md.
apiVersion: v1
kind: Namespace
metadata:
  name: berth
  labels: { pod-security.kubernetes.io/enforce: restricted, pod-security.kubernetes.io/warn: restricted }
---
apiVersion: v1
kind: Service
metadata: { name: berth, namespace: berth }
spec:
  clusterIP: None
  # A server is ready only once it has found the others.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: berth-server }
  ports:
    - { name: quic, port: 7464, protocol: UDP }
    - { name: https, port: 8443 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: berth, namespace: berth }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: berth-server }
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: berth, namespace: berth }
spec:
  serviceName: berth
  replicas: 3
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: { app.kubernetes.io/name: berth-server }
  template:
    metadata:
      labels: { app.kubernetes.io/name: berth-server }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7464
        runAsGroup: 7464
        fsGroup: 7464
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: { app.kubernetes.io/name: berth-server }
      containers:
        - name: server
          image: berth:0.2.0
          args: [server]
          env:
            - { name: BERTH_FOUNDER, value: berth-0 }
            - { name: BERTH_DOMAIN, value: berth.berth.svc }
            - { name: BERTH__HTTP__LISTEN, value: "0.0.0.0:8443" }
            - { name: BERTH__HTTP__SELF_SIGNED, value: "true" }
          ports:
            - { name: quic, containerPort: 7464, protocol: UDP }
            - { name: https, containerPort: 8443 }
          readinessProbe:
            httpGet: { path: /readyz, port: https, scheme: HTTPS }
            periodSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /var/lib/berth }
            - { name: join, mountPath: /tokens/server, readOnly: true }
      volumes:
        - name: join
          secret: { secretName: berth-join, optional: true, defaultMode: 0440 }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 10Gi }
