/**
 * A cluster has one stored format version, which says what its nodes may write and say to each other. It rises once every
 * node has reported that it knows the next one, and never falls. That is what lets a cluster upgrade one process at a time.
 */

/** The newest version that this release knows. It reads all earlier ones. */
export const FORMAT_VERSION = 2;

/** The first release stored no version, so a field that is absent means 1. */
export function formatVersionOf(record: { readonly formatVersion: number } | undefined): number {
  return record?.formatVersion || 1;
}
