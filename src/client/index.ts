export { connect } from "./client.js";
export { GiveUpError, RetryLaterError } from "./handler-errors.js";
export { type ErrorCode, GantryError } from "../model/errors.js";
export type * from "./types.js";
