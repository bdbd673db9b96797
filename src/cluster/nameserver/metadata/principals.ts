import type { PrincipalRecord } from "../../../../gen/gantry/store/v1/principals_pb.js";
import type { Catalog } from "../store/catalog.js";
import type { Decision, Metadata } from "./metadata.js";

export type PrincipalRecords = ReadonlyMap<string, PrincipalRecord>;

export function isPrincipalKey(key: string): boolean {
  return key.startsWith("principals/");
}

/** The principals in the metadata, each with its rules and credentials in one record. */
export class Principals {
  constructor(private readonly metadata: Metadata) {}

  /** By name. */
  get records(): PrincipalRecords {
    return this.metadata.catalog.principals;
  }

  /** Returns the function that ends the watch. */
  watch(changed: () => void): () => void {
    return this.metadata.watch((keys: readonly string[]): void => void (keys.some(isPrincipalKey) && changed()));
  }

  /** `decide` runs again if another writer got there first. */
  change<Result>(decide: (records: PrincipalRecords) => Decision<Result>): Promise<Result> {
    return this.metadata.change(({ principals }: Catalog): Decision<Result> => decide(principals));
  }
}
