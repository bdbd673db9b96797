import { GantryError } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import type { AccessRules, Principal, Resource, Right } from "./access.js";

const REQUEST_CHARACTERS_MAX = 2000;
/** Operations that need an administrator and change nothing. */
const READS = /^(list|describe)/;
/** A token, a secret or a cluster key may be pasted into any field by mistake. */
const SECRET_LIKE = /gantry_[0-9a-f]{16}_\w+|[0-9a-f]{48,}/gi;
/** Longer than any id. */
const ID_CHARACTERS_MAX = 31;

/** For operations that can be asked what they would do: whether a request only asks. */
const DRY_RUNS: Readonly<Record<string, (request: Record<string, unknown>) => boolean>> = {
  "groups.seek": ({ dryRun }) => dryRun === true,
  "changes.forceLeader": ({ acceptLossAtEpoch }) => acceptLossAtEpoch === undefined,
};

type Operation = (principal: Principal, ...rest: unknown[]) => unknown;

function summarise(value: unknown): string {
  const plain = (key: string, field: unknown): unknown => {
    if (key.startsWith("$") || field === "" || field instanceof Uint8Array) return undefined;
    if (key === "id" && typeof field === "string" && field.length > ID_CHARACTERS_MAX) return "[hidden]";
    return typeof field === "bigint" ? Number(field) : field;
  };
  return (JSON.stringify(value, plain) ?? "").replace(SECRET_LIKE, "[hidden]").slice(0, REQUEST_CHARACTERS_MAX);
}

/**
 * Logs every operation that asks for the right "admin", with its principal and its outcome. So neither a new operation
 * nor a new front has to remember to. Operations ask before their first `await`.
 */
export class Audit {
  /** The rules for the operations to ask. */
  readonly access: AccessRules;
  private readonly logger: Logger;
  private adminChecks: number = 0;

  constructor(access: AccessRules, logger: Logger) {
    this.logger = logger;
    this.access = {
      enforced: access.enforced,
      identify: access.identify.bind(access),
      identifyAccessKey: access.identifyAccessKey.bind(access),
      rulesOf: access.rulesOf.bind(access),
      allows: access.allows.bind(access),
      watch: access.watch.bind(access),
      check: (principal: Principal, right: Right, resource: Resource): void => {
        if (right === "admin") this.adminChecks++;
        access.check(principal, right, resource);
      },
    };
  }

  /** Takes objects of operations, by area. */
  cover<Areas extends object>(areas: Areas): Areas {
    if (!this.access.enforced) return areas;
    const covered = Object.entries(areas).map(([area, target]: [string, Record<string, Operation>]) => {
      const names = Object.getOwnPropertyNames(Object.getPrototypeOf(target)).filter((name) => name !== "constructor");
      const operations = names.map((name: string) => {
        const run = target[name]!.bind(target);
        return [name, READS.test(name) ? run : this.logged(`${area}.${name}`, run)];
      });
      return [area, Object.fromEntries(operations) as unknown];
    });
    return Object.fromEntries(covered) as Areas;
  }

  /** A send or a pull needs no administrator, but may create what it names. */
  logFirstUse(operation: "topics.create" | "groups.create", principal: Principal, request: object): void {
    if (this.access.enforced) this.log(operation, principal, { ...request, firstUse: true }, undefined);
  }

  private logged(operation: string, run: Operation): Operation {
    return (principal: Principal, ...rest: unknown[]): unknown => {
      const before = this.adminChecks;
      let result: unknown;
      try {
        result = run(principal, ...rest);
      } catch (caught) {
        if (this.adminChecks > before) this.log(operation, principal, rest[0], GantryError.from(caught));
        throw caught;
      }
      if (this.adminChecks > before) {
        Promise.resolve(result).then(
          (response: unknown): void => this.log(operation, principal, rest[0], response),
          (caught: unknown): void => this.log(operation, principal, rest[0], GantryError.from(caught)),
        );
      }
      return result;
    };
  }

  private log(operation: string, { name, credential }: Principal, request: unknown, result: unknown): void {
    const error = result instanceof GantryError;
    const isDryRun = DRY_RUNS[operation]?.(request as Record<string, unknown>) ?? false;
    if (isDryRun && !error) return;
    const outcome = error ? result.code : "OK";
    // The credential that was made or revoked. Nothing else of a response is logged.
    const subject = (result as { credential?: { id: string } } | undefined)?.credential?.id;
    const fields = {
      audit: true,
      principal: name,
      credential,
      operation,
      request: summarise(request),
      subject,
      outcome,
    };
    if (error) this.logger.warn(fields, isDryRun ? "A dry run failed" : "An admin change failed");
    else this.logger.info(fields, "An admin change was made");
  }
}
