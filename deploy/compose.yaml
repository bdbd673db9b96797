# Three brokers, two name servers and three members of etcd. docs/deployment.md says how to start it.
name: gantry

x-etcd: &etcd
  build: { context: .., target: etcd }
  restart: unless-stopped
  networks: [metadata]
  secrets: [etcd-ca.pem, etcd.pem, etcd.key]

x-etcd-settings: &etcd-settings
  ETCD_DATA_DIR: /data/etcd
  ETCD_LISTEN_CLIENT_URLS: https://0.0.0.0:2379
  ETCD_LISTEN_PEER_URLS: https://0.0.0.0:2380
  ETCD_INITIAL_CLUSTER: e1=https://etcd-1:2380,e2=https://etcd-2:2380,e3=https://etcd-3:2380
  ETCD_AUTO_COMPACTION_RETENTION: 1h
  ETCD_PRE_VOTE: "true"
  ETCD_CERT_FILE: /run/secrets/etcd.pem
  ETCD_KEY_FILE: /run/secrets/etcd.key
  ETCD_TRUSTED_CA_FILE: /run/secrets/etcd-ca.pem
  ETCD_CLIENT_CERT_AUTH: "true"
  ETCD_PEER_CERT_FILE: /run/secrets/etcd.pem
  ETCD_PEER_KEY_FILE: /run/secrets/etcd.key
  ETCD_PEER_TRUSTED_CA_FILE: /run/secrets/etcd-ca.pem
  ETCD_PEER_CLIENT_CERT_AUTH: "true"

x-gantry: &gantry
  build: { context: .., target: gantry }
  restart: unless-stopped
  secrets: [gantry.key, ca.pem, node.pem, node.key]
  stop_grace_period: 30s
  environment: &gantry-settings
    GANTRY_CLUSTER_KEY: /run/secrets/gantry.key
    GANTRY_TLS_DIR: /run/secrets
    GANTRY_NAMESERVER: nameserver-1:7440,nameserver-2:7440

x-nameserver: &nameserver
  <<: *gantry
  networks: [default, metadata]
  secrets: [gantry.key, ca.pem, node.pem, node.key, etcd-ca.pem, etcd.pem, etcd.key]
  environment:
    <<: *gantry-settings
    GANTRY_ETCD: etcd-1:2379,etcd-2:2379,etcd-3:2379
    GANTRY_ETCD_CA: /run/secrets/etcd-ca.pem
    GANTRY_ETCD_CERT: /run/secrets/etcd.pem
    GANTRY_ETCD_KEY: /run/secrets/etcd.key

services:
  etcd-1:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: e1
      ETCD_ADVERTISE_CLIENT_URLS: https://etcd-1:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: https://etcd-1:2380
    volumes: [etcd-1:/data]
  etcd-2:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: e2
      ETCD_ADVERTISE_CLIENT_URLS: https://etcd-2:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: https://etcd-2:2380
    volumes: [etcd-2:/data]
  etcd-3:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: e3
      ETCD_ADVERTISE_CLIENT_URLS: https://etcd-3:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: https://etcd-3:2380
    volumes: [etcd-3:/data]
  nameserver-1:
    <<: *nameserver
    command: [nameserver, --advertise, nameserver-1:7440]
  nameserver-2:
    <<: *nameserver
    command: [nameserver, --advertise, nameserver-2:7440]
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

# Only the name servers can reach etcd.
networks:
  metadata: { internal: true }

# etcd has an authority of its own, so that no certificate of a broker or a client opens it.
secrets:
  gantry.key: { file: ./gantry.key }
  ca.pem: { file: ./tls/ca.pem }
  node.pem: { file: ./tls/node.pem }
  node.key: { file: ./tls/node.key }
  etcd-ca.pem: { file: ./etcd-tls/ca.pem }
  etcd.pem: { file: ./etcd-tls/node.pem }
  etcd.key: { file: ./etcd-tls/node.key }

volumes: { etcd-1: {}, etcd-2: {}, etcd-3: {}, broker-a: {}, broker-b: {}, broker-c: {} }
