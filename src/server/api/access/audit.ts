import type { DescMethod } from "@bufbuild/protobuf";
import type { GantryError } from "../../../common/model/errors.js";
import { ruleOf } from "../../../common/model/method-rules.js";
import type { Logger } from "../../../common/util/logger.js";
import type { Principal } from "./access.js";

const REQUEST_CHARACTERS_MAX = 2000;
/** A token, a secret or a cluster key may be pasted into any field by mistake. */
const SECRET_LIKE = /gantry_[0-9a-f]{16}_\w+|[0-9a-f]{48,}/gi;
/** Longer than any id. */
const ID_CHARACTERS_MAX = 31;

export interface AuditedCall {
  /** The name that the method's rule gives it. */
  readonly operation: string;
  readonly principal: Principal;
  readonly request: object;
  readonly isDryRun?: boolean;
}

function summarise(value: unknown): string {
  const plain = (key: string, field: unknown): unknown => {
    if (key.startsWith("$") || field === "" || field instanceof Uint8Array) return undefined;
    if (key === "id" && typeof field === "string" && field.length > ID_CHARACTERS_MAX) return "[hidden]";
    return typeof field === "bigint" ? Number(field) : field;
  };
  return (JSON.stringify(value, plain) ?? "").replace(SECRET_LIKE, "[hidden]").slice(0, REQUEST_CHARACTERS_MAX);
}

/** Writes the audit log: who asked for which change, and how it ended. No line holds a secret. */
export class Audit {
  constructor(
    private readonly logger: Logger,
    private readonly enabled: boolean,
  ) {}

  logSuccess(call: AuditedCall, response?: unknown): void {
    if (!this.enabled || call.isDryRun) return;
    // The credential that was made or revoked. Nothing else of a response is logged.
    const subject = (response as { credential?: { id: string } } | undefined)?.credential?.id;
    this.logger.info({ ...fieldsOf(call), subject, outcome: "OK" }, "An admin change was made");
  }

  logFailure(call: AuditedCall, { code }: GantryError): void {
    if (!this.enabled) return;
    this.logger.warn(
      { ...fieldsOf(call), outcome: code },
      call.isDryRun ? "A dry run failed" : "An admin change failed",
    );
  }

  /** A send or a pull has created the topic or group that it names, as `method` would have. */
  logFirstUse(method: DescMethod, principal: Principal, request: object): void {
    this.logSuccess({ operation: ruleOf(method).audit, principal, request: { ...request, firstUse: true } });
  }
}

function fieldsOf({ operation, principal, request }: AuditedCall): object {
  return {
    audit: true,
    principal: principal.name,
    credential: principal.credential,
    operation,
    request: summarise(request),
  };
}
