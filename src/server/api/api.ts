import type { PrincipalRecord } from "../../../gen/gantry/store/v1/principals_pb.js";
import type { Clock } from "../../common/util/clock.js";
import { Audit } from "./access/audit.js";
import { ClusterApi } from "./cluster/cluster-api.js";
import { ClusterChangeApi } from "./cluster/cluster-change-api.js";
import { ConsumerApi } from "./consumer/consumer-api.js";
import type { ApiContext } from "./context.js";
import { FailureApi } from "./admin/failure-api.js";
import { GroupApi } from "./admin/group-api.js";
import { LookupApi } from "./admin/lookup-api.js";
import { PollApi } from "./consumer/poll-api.js";
import { PrincipalApi } from "./access/principal-api.js";
import { ProducerApi } from "./producer/producer-api.js";
import { Quotas } from "./producer/quotas.js";
import { Resolver } from "./resolver.js";
import { TopicApi } from "./admin/topic-api.js";

/** Every operation, for every front. Each takes the principal on whose behalf it runs, and validates its request. */
export interface Api {
  readonly producer: ProducerApi;
  readonly consumer: ConsumerApi;
  readonly polls: PollApi;
  readonly topics: TopicApi;
  readonly groups: GroupApi;
  readonly failures: FailureApi;
  readonly lookup: LookupApi;
  readonly cluster: ClusterApi;
  readonly principals: PrincipalApi;
  readonly changes: ClusterChangeApi;
  /** Fronts ask it before each send, since only they can slow the sender. */
  readonly quotas: Quotas;
}

export function createApi(
  options: Omit<ApiContext, "resolver"> & { autoCreateTopics: boolean; transportClock?: Clock },
): Api {
  const audit = new Audit(options.access, options.logger);
  const resolver = new Resolver(options.directory, options.access, options.autoCreateTopics, options.logger, audit);
  const context = { ...options, access: audit.access, resolver };
  const { access, directory, transportClock = options.clock } = options;
  const quotaOf = (name: string): PrincipalRecord["quota"] =>
    access.enforced ? directory.principals.records.get(name)?.quota : undefined;
  const operations = audit.cover({
    producer: new ProducerApi(context),
    consumer: new ConsumerApi(context),
    polls: new PollApi(context),
    topics: new TopicApi(context),
    groups: new GroupApi(context),
    failures: new FailureApi(context),
    lookup: new LookupApi(context),
    cluster: new ClusterApi(context),
    changes: new ClusterChangeApi(context),
    principals: new PrincipalApi(context),
  });
  return { ...operations, quotas: new Quotas(quotaOf, transportClock) };
}
