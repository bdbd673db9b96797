import { expect, test } from "vitest";
import type { ProducerApi } from "../../../src/server/api/producer/producer-api.js";
import type { GatewayCaller } from "../../../src/server/rocketmq/grpc/session/caller.js";
import { Sessions } from "../../../src/server/rocketmq/grpc/session/sessions.js";
import { ManualClock } from "../../support/manual-clock.js";

test("a principal that fills a gateway with clients leaves room for the others, and gets its own back", async () => {
  const clock = new ManualClock();
  const sessions = new Sessions({} as ProducerApi, clock);
  const open = (name: string, id: number) =>
    sessions.open({ principal: { name }, namespace: "", clientId: `c${id}` } as GatewayCaller);
  for (let id = 0; id < 50_000; id++) open("greedy", id);
  expect(() => open("greedy", -1)).toThrow(/50000 clients/);
  for (let id = 0; id < 100; id++) open("shop", id);
  expect(() => open("shop", -1)).toThrow(/50000 clients/);
  await clock.advance(65_000);
  for (let id = 0; id < 50_000; id++) open("shop", id);
  expect(open("greedy", -1).name).toBe("c-1");
});
