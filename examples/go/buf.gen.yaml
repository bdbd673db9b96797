version: v2
inputs:
  - directory: ../../proto
    paths: [../../proto/gantry/v1]
plugins:
  - local: [go, tool, protoc-gen-go]
    out: .
    opt: paths=source_relative
  - local: [go, tool, protoc-gen-go-grpc]
    out: .
    opt: paths=source_relative
