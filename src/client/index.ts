export { connect } from "./client.js";
export { DeferError, GiveUpError, RetryLaterError } from "./consumer/handler-errors.js";
export { SendBatchError } from "./producer/batch-results.js";
export { InvalidBodyError } from "./messages/checked-json.js";
export { type ErrorCode, GantryError } from "../common/model/errors.js";
export type * from "./types.js";
