apiVersion: v1
kind: Service
metadata: { name: gantry-etcd }
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: gantry-etcd }
  ports: [{ name: client, port: 2379 }, { name: peer, port: 2380 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: gantry-etcd }
spec:
  serviceName: gantry-etcd
  replicas: 3
  podManagementPolicy: Parallel
  selector: { matchLabels: { app: gantry-etcd } }
  template:
    metadata: { labels: { app: gantry-etcd } }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - { topologyKey: kubernetes.io/hostname, labelSelector: { matchLabels: { app: gantry-etcd } } }
      containers:
        - name: etcd
          image: gantry-etcd:0.1.0
          env: [{ name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }]
          args:
            - --name=$(POD)
            - --data-dir=/data/etcd
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --advertise-client-urls=https://$(POD).gantry-etcd:2379
            - --initial-advertise-peer-urls=https://$(POD).gantry-etcd:2380
            - --initial-cluster=gantry-etcd-0=https://gantry-etcd-0.gantry-etcd:2380,gantry-etcd-1=https://gantry-etcd-1.gantry-etcd:2380,gantry-etcd-2=https://gantry-etcd-2.gantry-etcd:2380
            - --auto-compaction-retention=1h
            - --pre-vote
            - --cert-file=/etc/gantry-etcd/node.pem
            - --key-file=/etc/gantry-etcd/node.key
            - --trusted-ca-file=/etc/gantry-etcd/ca.pem
            - --client-cert-auth
            - --peer-cert-file=/etc/gantry-etcd/node.pem
            - --peer-key-file=/etc/gantry-etcd/node.key
            - --peer-trusted-ca-file=/etc/gantry-etcd/ca.pem
            - --peer-client-cert-auth
            # For the probe, which has no certificate. This port serves only health and metrics.
            - --listen-metrics-urls=http://0.0.0.0:2381
          readinessProbe: { httpGet: { path: /health, port: 2381 } }
          resources: { requests: { cpu: 100m, memory: 256Mi } }
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true }
          volumeMounts: [{ name: data, mountPath: /data }, { name: tls, mountPath: /etc/gantry-etcd }]
      volumes: [{ name: tls, secret: { secretName: gantry-etcd } }]
  volumeClaimTemplates:
    - metadata: { name: data }
      spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 4Gi } } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: gantry-etcd }
spec:
  maxUnavailable: 1
  selector: { matchLabels: { app: gantry-etcd } }
---
# etcd asks for a certificate of its own authority. Besides, only the name servers may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: gantry-etcd }
spec:
  podSelector: { matchLabels: { app: gantry-etcd } }
  ingress:
    - from:
        - podSelector: { matchLabels: { app: gantry-etcd } }
        - podSelector: { matchLabels: { app: gantry-nameserver } }
