version: v2
inputs:
  - directory: ../../proto
    paths: [../../proto/gantry/v1]
plugins:
  - local: protoc-gen-es
    out: .
    opt: [target=ts, import_extension=js]
