// In the bundles of dist/lib, these take the place of the globals of the same names. A user's test may fake those, and
// neither the SDK, the server nor grpc-js can work while time stands still.

/** Fakes that were installed before this was loaded, by Jest, Vitest or Sinon, keep the original on their clock. */
function real(owner, name) {
  return owner[name].clock?.[`_${name}`] ?? owner[name];
}

const timers = process.getBuiltinModule("node:timers");

export const setTimeout = real(timers, "setTimeout");
export const clearTimeout = real(timers, "clearTimeout");
export const setInterval = real(timers, "setInterval");
export const clearInterval = real(timers, "clearInterval");
export const setImmediate = real(timers, "setImmediate");
export const clearImmediate = real(timers, "clearImmediate");
export const queueMicrotask = real(globalThis, "queueMicrotask");
export const Date = real(globalThis, "Date");
export const { performance } = process.getBuiltinModule("node:perf_hooks");

const nextTick = real(process, "nextTick");
export { nextTick as "process.nextTick" };

/** For `setTimeout` of node:timers/promises. */
export const sleep = process.getBuiltinModule("node:util").promisify(setTimeout);
