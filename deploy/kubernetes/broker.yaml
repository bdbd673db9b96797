apiVersion: v1
kind: Service
metadata: { name: gantry-broker }
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: gantry-broker }
  ports: [{ name: grpc, port: 7440 }, { name: http, port: 7441 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: gantry-broker }
spec:
  serviceName: gantry-broker
  replicas: 3
  podManagementPolicy: Parallel
  selector: { matchLabels: { app: gantry-broker } }
  template:
    metadata: { labels: { app: gantry-broker } }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - { topologyKey: kubernetes.io/hostname, labelSelector: { matchLabels: { app: gantry-broker } } }
      containers:
        - name: broker
          image: gantry:0.1.0
          env: [{ name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }]
          args:
            - broker
            - --name=$(POD)
            - --advertise=$(POD).gantry-broker:7440
            - --nameserver=gantry-nameserver-0.gantry-nameserver:7440,gantry-nameserver-1.gantry-nameserver:7440
            - --http-hosts=gantry
            - --cluster-key=/etc/gantry/gantry.key
            - --tls-dir=/etc/gantry
          readinessProbe: { httpGet: { path: "/readyz?in-sync", port: 7441, scheme: HTTPS } }
          livenessProbe:
            { httpGet: { path: /healthz, port: 7441, scheme: HTTPS }, timeoutSeconds: 5, failureThreshold: 6 }
          resources: { requests: { cpu: "1", memory: 1Gi } }
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true }
          volumeMounts: [{ name: data, mountPath: /data }, { name: key, mountPath: /etc/gantry }]
      volumes: [{ name: key, secret: { secretName: gantry } }]
  volumeClaimTemplates:
    - metadata: { name: data }
      spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 50Gi } } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: gantry-broker }
spec:
  maxUnavailable: 1
  selector: { matchLabels: { app: gantry-broker } }
---
# The one address for clients. Any broker takes any call.
apiVersion: v1
kind: Service
metadata: { name: gantry }
spec:
  selector: { app: gantry-broker }
  ports: [{ name: grpc, port: 7440 }, { name: http, port: 7441 }]
