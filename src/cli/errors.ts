/** The command line itself is wrong. Exit code 2. */
export class UsageError extends Error {}

/** The command could not do its work, for a reason that its message explains. Exit code 1. */
export class CommandError extends Error {}

/** Whoever read stdout has gone, as `head` does. That is no failure, and ends the command quietly. */
export class OutputClosed extends Error {}
