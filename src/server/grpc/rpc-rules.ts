import type { DescMethod } from "@bufbuild/protobuf";
import { Access } from "../../../gen/gantry/v1/access_pb.js";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { Consumer } from "../../../gen/gantry/v1/consumer_pb.js";
import { NameServer } from "../../../gen/gantry/v1/name_server_pb.js";
import { MethodRule_Right } from "../../../gen/gantry/v1/options_pb.js";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { ruleOf } from "../../common/model/method-rules.js";
import { methodPath } from "../../common/rpc/codec.js";

/** Whom the gate lets through: anyone, any principal, or only holders of the cluster key. */
export type Audience = "anyone" | "principals" | "nodes";

/** These are gRPC's own services, whose .proto files cannot carry Gantry's options. */
const STANDARD_PATH = /^\/grpc\.(health|reflection)\./;

function isForPrincipals(method: DescMethod): boolean {
  const { right } = ruleOf(method);
  return right !== MethodRule_Right.UNSPECIFIED && right !== MethodRule_Right.CLUSTER_KEY;
}

const PRINCIPAL_PATHS: ReadonlySet<string> = new Set(
  [Producer, Consumer, Admin, NameServer, Access]
    .flatMap(({ methods }) => methods)
    .filter(isForPrincipals)
    .map(methodPath),
);

/** A method that declares no right is for nodes alone. */
export function audienceOf(path: string): Audience {
  if (PRINCIPAL_PATHS.has(path)) return "principals";
  return STANDARD_PATH.test(path) ? "anyone" : "nodes";
}
