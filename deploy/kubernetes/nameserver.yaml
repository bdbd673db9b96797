apiVersion: v1
kind: Service
metadata: { name: gantry-nameserver }
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: gantry-nameserver }
  ports: [{ name: grpc, port: 7440 }, { name: http, port: 7441 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: gantry-nameserver }
spec:
  serviceName: gantry-nameserver
  replicas: 2
  podManagementPolicy: Parallel
  selector: { matchLabels: { app: gantry-nameserver } }
  template:
    metadata: { labels: { app: gantry-nameserver } }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - { topologyKey: kubernetes.io/hostname, labelSelector: { matchLabels: { app: gantry-nameserver } } }
      containers:
        - name: nameserver
          image: gantry:0.1.0
          env: [{ name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }]
          args:
            - nameserver
            - --advertise=$(POD).gantry-nameserver:7440
            - --etcd=gantry-etcd-0.gantry-etcd:2379,gantry-etcd-1.gantry-etcd:2379,gantry-etcd-2.gantry-etcd:2379
            - --etcd-ca=/etc/gantry-etcd/ca.pem
            - --etcd-cert=/etc/gantry-etcd/node.pem
            - --etcd-key=/etc/gantry-etcd/node.key
            - --cluster-key=/etc/gantry/gantry.key
            - --tls-dir=/etc/gantry
          readinessProbe: { httpGet: { path: /readyz, port: 7441, scheme: HTTPS } }
          livenessProbe:
            { httpGet: { path: /healthz, port: 7441, scheme: HTTPS }, timeoutSeconds: 5, failureThreshold: 6 }
          resources: { requests: { cpu: 100m, memory: 256Mi } }
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true }
          volumeMounts: [{ name: key, mountPath: /etc/gantry }, { name: etcd, mountPath: /etc/gantry-etcd }]
      volumes: [{ name: key, secret: { secretName: gantry } }, { name: etcd, secret: { secretName: gantry-etcd } }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: gantry-nameserver }
spec:
  maxUnavailable: 1
  selector: { matchLabels: { app: gantry-nameserver } }
