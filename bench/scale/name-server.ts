// The `gantry` command, which also prints the largest transaction that it has sent to etcd.
import { type TxnResponse, TxnRequestSchema } from "../../gen/etcd/etcd_pb.js";
import { createProgram } from "../../src/cli/program.js";
import { EtcdClient } from "../../src/cluster/nameserver/etcd/etcd-client.js";
import type { EtcdTransaction } from "../../src/cluster/nameserver/etcd/etcd.js";
import { encode } from "../../src/common/rpc/codec.js";

const largest = { operations: 0, bytes: 0 };
const { transact } = EtcdClient.prototype;
EtcdClient.prototype.transact = function (this: EtcdClient, request: EtcdTransaction): Promise<TxnResponse> {
  largest.operations = Math.max(largest.operations, request.success?.length ?? 0);
  largest.bytes = Math.max(largest.bytes, encode(TxnRequestSchema, request).length);
  return transact.call(this, request);
};
process.once("SIGTERM", (): void => console.log(`largest ${largest.operations} ${largest.bytes}`));

// The built main.js is a bundle, with an EtcdClient of its own.
await createProgram().parseAsync();
