/** `gantrymq/v1`: what buf generates from proto/gantry/v1, and a client for any of its services. */
export * from "../../../gen/gantry/v1/access_pb.js";
export * from "../../../gen/gantry/v1/admin_pb.js";
export * from "../../../gen/gantry/v1/consumer_pb.js";
export * from "../../../gen/gantry/v1/error_pb.js";
export * from "../../../gen/gantry/v1/group_pb.js";
export * from "../../../gen/gantry/v1/diagnosis_pb.js";
export * from "../../../gen/gantry/v1/message_pb.js";
export * from "../../../gen/gantry/v1/name_server_pb.js";
export * from "../../../gen/gantry/v1/options_pb.js";
export * from "../../../gen/gantry/v1/producer_pb.js";
export * from "../../../gen/gantry/v1/topic_pb.js";
export * from "../../../gen/gantry/v1/transaction_pb.js";
export { type ErrorCode, GantryError } from "../../common/model/errors.js";
export { createClient } from "./service-client.js";
export type * from "./types.js";
