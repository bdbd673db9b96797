# Three brokers, two name servers and three members of etcd. docs/deployment.md says how to start it.
name: gantry

x-etcd: &etcd
  build: { context: .., target: etcd }
  restart: unless-stopped
  networks: [metadata]

x-etcd-settings: &etcd-settings
  ETCD_DATA_DIR: /data/etcd
  ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
  ETCD_LISTEN_PEER_URLS: http://0.0.0.0:2380
  ETCD_INITIAL_CLUSTER: e1=http://etcd-1:2380,e2=http://etcd-2:2380,e3=http://etcd-3:2380
  ETCD_AUTO_COMPACTION_RETENTION: 1h
  ETCD_PRE_VOTE: "true"

x-gantry: &gantry
  build: { context: .., target: gantry }
  restart: unless-stopped
  secrets: [cluster-key]
  stop_grace_period: 30s
  environment:
    GANTRY_CLUSTER_KEY: /run/secrets/cluster-key
    GANTRY_ETCD: etcd-1:2379,etcd-2:2379,etcd-3:2379
    GANTRY_NAMESERVER: nameserver-1:7440,nameserver-2:7440

services:
  etcd-1:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: e1
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-1:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-1:2380
    volumes: [etcd-1:/data]
  etcd-2:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: e2
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-2:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-2:2380
    volumes: [etcd-2:/data]
  etcd-3:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: e3
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-3:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-3:2380
    volumes: [etcd-3:/data]
  nameserver-1:
    <<: *gantry
    command: [nameserver, --advertise, nameserver-1:7440]
    networks: [default, metadata]
  nameserver-2:
    <<: *gantry
    command: [nameserver, --advertise, nameserver-2:7440]
    networks: [default, metadata]
  broker-a:
    <<: *gantry
    command: [broker, --name, a, --advertise, broker-a:7440]
    ports: ["127.0.0.1:7440:7440", "127.0.0.1:7441:7441"]
    volumes: [broker-a:/data]
  broker-b:
    <<: *gantry
    command: [broker, --name, b, --advertise, broker-b:7440]
    ports: ["127.0.0.1:7450:7440", "127.0.0.1:7451:7441"]
    volumes: [broker-b:/data]
  broker-c:
    <<: *gantry
    command: [broker, --name, c, --advertise, broker-c:7440]
    ports: ["127.0.0.1:7460:7440", "127.0.0.1:7461:7441"]
    volumes: [broker-c:/data]

# etcd asks for no password here, so only the name servers can reach it.
networks:
  metadata: { internal: true }

secrets:
  cluster-key: { file: ./gantry.key }

volumes: { etcd-1: {}, etcd-2: {}, etcd-3: {}, broker-a: {}, broker-b: {}, broker-c: {} }
