import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { ShardApi } from "../../common/model/shard-api.js";

/** The replicas in this process. */
export interface LocalShards {
  /** Undefined unless this broker should lead it. Throws a retryable error while it does not serve. */
  shard(id: number): ShardApi | undefined;
  /** Undefined unless this broker follows the shard, in sync. */
  replicaReader(id: number, topic: TopicDefinition): Pick<ShardApi, "read"> | undefined;
  /** Calls `changed` when a shard starts or stops serving. Returns the function that ends the watch. */
  watch(changed: () => void): () => void;
}
