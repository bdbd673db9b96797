import type { DescMethod } from "@bufbuild/protobuf";
import type { Right } from "../api/access/access.js";

/**
 * Who may make a call: anyone ("open"), holders of the cluster key ("node"), any principal, or a principal with a right
 * on what the request names or on the whole cluster. The gate sees to the first three, and the operation to the rest.
 */
export type RpcRule = "open" | "node" | "principal" | Right | "cluster inspect" | "cluster admin";

/** A test makes every call in the descriptors, and holds it to its row. */
export const RPC_RULES: Readonly<Record<string, Readonly<Record<string, RpcRule>>>> = {
  "grpc.health.v1.Health": { Check: "open", Watch: "open" },
  "gantry.v1.Producer": {
    Send: "send",
    SendStream: "send",
    EndTransaction: "send",
    EndTransactions: "send",
    CheckTransactions: "send",
    CancelDelayed: "send",
  },
  "gantry.v1.Consumer": {
    Pull: "consume",
    Read: "consume",
    Ack: "consume",
    Nack: "consume",
    Extend: "consume",
    Release: "consume",
  },
  "gantry.v1.Admin": {
    CreateTopic: "admin",
    ListTopics: "inspect",
    DescribeTopic: "inspect",
    UpdateTopic: "admin",
    PurgeTopic: "admin",
    DeleteTopic: "admin",
    CreateGroup: "admin",
    ListGroups: "inspect",
    DescribeGroup: "inspect",
    UpdateGroup: "admin",
    SeekGroup: "admin",
    DeleteGroup: "admin",
    DeleteMember: "admin",
    RetryMessages: "admin",
    SkipMessages: "admin",
    ListDeadLetters: "consume",
    RedriveDeadLetters: "admin",
    PurgeDeadLetters: "admin",
    ListTransactions: "inspect",
    FindMessages: "consume",
    FindOffsets: "inspect",
  },
  "gantry.v1.NameServer": {
    GetRoute: "inspect",
    DescribeCluster: "inspect",
    WatchCluster: "inspect",
    DrainBroker: "cluster admin",
    RemoveBroker: "cluster admin",
    ForceLeader: "cluster admin",
    ConfigureCluster: "cluster admin",
  },
  "gantry.v1.Access": {
    CreatePrincipal: "cluster admin",
    ListPrincipals: "cluster admin",
    DescribePrincipal: "cluster admin",
    UpdatePrincipal: "cluster admin",
    DeletePrincipal: "cluster admin",
    CreateCredential: "cluster admin",
    RevokeCredential: "cluster admin",
    WhoAmI: "principal",
  },
  "gantry.peer.v1.Registry": { Session: "node" },
  "gantry.peer.v1.Replication": { Follow: "node", Repair: "node" },
  "gantry.peer.v1.Forwarding": { Forward: "node" },
};

export function ruleOfPath(path: string): RpcRule | undefined {
  const [, service = "", name = ""] = path.split("/");
  return service.startsWith("grpc.reflection.") ? "open" : RPC_RULES[service]?.[name];
}

export function ruleOf({ parent, name }: DescMethod): RpcRule | undefined {
  return RPC_RULES[parent.typeName]?.[name];
}
