import { Admin, type ImportProgressRequest } from "../../../../gen/gantry/v1/admin_pb.js";
import { Mode } from "../../../../gen/gantry/v1/group_pb.js";
import { shardsOf, writeEach } from "../../../cluster/routing/shard-lookup.js";
import { LIMITS } from "../../../common/model/limits.js";
import { checkName } from "../../../common/model/names.js";
import type { Principal } from "../access/access.js";
import { checkCount, checkFormat, checkQueues, checkRange, invalidField, TIME_MS_MAX } from "../checks.js";
import type { ApiContext } from "../context.js";

function checkProgress({ settled, deadLetters }: ImportProgressRequest): void {
  checkCount("settled", settled.length, 2 * LIMITS.pageSize, "offsets");
  if (settled.length % 2 !== 0 || settled.some((offset, at) => at > 0 && offset <= settled[at - 1]!))
    throw invalidField("settled", "it is not a list of rising pairs", "Give the start and the end of each range.");
  checkRange("settled", settled.at(-1));
  checkCount("dead_letters", deadLetters.length, LIMITS.pageSize, "dead letters");
  for (const { offset, attempts, error, diedAtMs } of deadLetters) {
    checkRange("dead_letters.offset", offset, 0, 2 ** 48 - 2);
    checkRange("dead_letters.attempts", attempts, 0, LIMITS.attempts);
    checkRange("dead_letters.died_at_ms", diedAtMs, 0, TIME_MS_MAX);
    checkCount("dead_letters.error", Buffer.byteLength(error), LIMITS.errorBytes, "bytes");
  }
}

/** What the Admin service does for `gantry restore --topic`. */
export class ImportApi {
  constructor(private readonly context: ApiContext) {}

  async importProgress(_: Principal, request: ImportProgressRequest): Promise<Record<string, never>> {
    const { resolver, directory, shards } = this.context;
    const ref = resolver.group(request.topic, request.group);
    checkFormat(directory, "Importing progress");
    if (request.member !== "") {
      checkName("member", request.member);
      if (ref.group.settings!.mode !== Mode.BROADCAST)
        throw invalidField("member", "only a broadcast group keeps progress for each member", "Leave it out.");
    }
    checkQueues("queue", ref.topic, [request.queue]);
    checkProgress(request);
    // A broadcast member must be known on every shard, or the others would keep nothing for it.
    const ids = request.member === "" ? [ref.topic.queueShards[request.queue]!] : shardsOf(ref.topic);
    await writeEach(shards, ids, (shard) => shard.administer(Admin.method.importProgress, ref, request));
    return {};
  }
}
