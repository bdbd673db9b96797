/** Release 0.1.0 gave groups an idle limit of 7 days by default, and stored it as if it had been asked for. */
import { type GroupDefinition, IdleLimitOrigin } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { Group } from "../../../../gen/gantry/v1/group_pb.js";

const FORMER_DEFAULT_MS = BigInt(7 * 24 * 60 * 60 * 1000);

/** Replaces the former default with no limit. Every stored definition is read through this. */
export function migrateIdleLimit(group: GroupDefinition): GroupDefinition {
  const { idleLimitOrigin, settings } = group;
  if (idleLimitOrigin !== IdleLimitOrigin.UNSPECIFIED || settings?.maxIdleMs !== FORMER_DEFAULT_MS) return group;
  return { ...group, idleLimitOrigin: IdleLimitOrigin.MIGRATED, settings: { ...settings, maxIdleMs: 0n } };
}

/** The origin to store when a group takes these settings. */
export function idleLimitOriginAfter({ idleLimitOrigin }: GroupDefinition, { maxIdleMs }: Group): IdleLimitOrigin {
  return idleLimitOrigin === IdleLimitOrigin.MIGRATED && maxIdleMs === 0n ? idleLimitOrigin : IdleLimitOrigin.CHOSEN;
}

/** A request to create this group shows that its 7 days were asked for, and should not have been migrated. */
export function reclaimsIdleLimit({ idleLimitOrigin, settings }: GroupDefinition, asked: Group): boolean {
  const wasMigrated = idleLimitOrigin === IdleLimitOrigin.MIGRATED && settings!.maxIdleMs === 0n;
  return wasMigrated && asked.maxIdleMs === FORMER_DEFAULT_MS;
}
