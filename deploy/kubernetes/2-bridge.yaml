# Two bridges, of which one stands by. They wait for the secret `berth-admin`: see docs/deploy.md.
apiVersion: v1
kind: ServiceAccount
metadata: { name: berth-kube, namespace: berth }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: berth-kube }
rules:
  # It deletes the victims of preemption, canceled jobs, and groups that cannot be completed.
  - { apiGroups: [""], resources: [pods], verbs: [get, list, watch, delete] }
  - { apiGroups: [""], resources: [pods/binding, events], verbs: [create] }
  - { apiGroups: [""], resources: [pods/status], verbs: [patch] }
  - { apiGroups: [""], resources: [nodes, namespaces], verbs: [list, watch] }
  - { apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch] }
  - { apiGroups: [scheduling.x-k8s.io], resources: [podgroups], verbs: [list, watch] }
  - { apiGroups: [scheduling.k8s.io], resources: [podgroups, workloads], verbs: [list, watch] }
  # It gives volumes to claims, and tells provisioners for which node to make one.
  - { apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [list, watch, patch] }
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csidrivers, csistoragecapacities, volumeattachments]
    verbs: [list, watch]
  # It allocates devices to claims.
  - { apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceslices, resourceclaims], verbs: [list, watch] }
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceclaims/status, resourceclaims/binding]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: berth-kube }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-kube }
subjects:
  - { kind: ServiceAccount, name: berth-kube, namespace: berth }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: berth-kube, namespace: berth }
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: berth-kube }
  template:
    metadata:
      labels: { app.kubernetes.io/name: berth-kube }
    spec:
      serviceAccountName: berth-kube
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7464
        runAsGroup: 7464
        fsGroup: 7464
        seccompProfile: { type: RuntimeDefault }
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: { app.kubernetes.io/name: berth-kube }
      containers:
        - name: bridge
          image: berth:0.2.0
          args: [kube]
          resources:
            requests: { cpu: 250m, memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: admin, mountPath: /var/lib/berth, readOnly: true }
      volumes:
        - name: admin
          secret: { secretName: berth-admin, defaultMode: 0440 }
