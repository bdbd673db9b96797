version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  except:
    # The services are called Producer, Consumer, Admin and NameServer.
    - SERVICE_SUFFIX
  ignore:
    # Standard protocols, whose names are not ours to choose.
    - proto/apache
    - proto/grpc
    - proto/google
    - proto/etcd
breaking:
  use:
    - FILE
