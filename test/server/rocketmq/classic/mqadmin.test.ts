import { rm } from "node:fs/promises";
import { afterAll, beforeAll, expect, it } from "vitest";
import { type Server, startServer } from "../../../../src/server/server.js";
import { makeTemporaryDirectory } from "../../../support/gantry-process.js";
import { describeWith } from "../../../support/outside-programs.js";
import { Clients, recordingLogger, writeClusterKey } from "../../security/harness.js";
import { INSTALL_TIMEOUT_MS, until } from "../driver.js";
import { accessKeyOf, needsOf, Program } from "./programs.js";

const DONE = "\n-- done\n";
const CLUSTER = "-c DefaultCluster";

const logger = recordingLogger();
const folder = await makeTemporaryDirectory();
let server: Server;
let clients: Clients;

beforeAll(async () => {
  const clusterKey = await writeClusterKey(folder);
  server = await startServer({
    rocketmqRemoting: "127.0.0.1:0",
    shards: 2,
    clusterKey,
    logger,
    autoCreateTopics: false,
  });
  clients = new Clients(server.address);
});

afterAll(async () => {
  await clients.close();
  await server.close();
  await rm(folder, { recursive: true, force: true });
});

const audited = (principal: string) =>
  logger.lines
    .filter((line) => line.audit && line.principal === principal)
    .map(({ operation, outcome }) => `${operation} ${outcome}`);

for (const client of ["java4", "java5"] as const) {
  describeWith(needsOf(client), `mqadmin of ${client}`, () => {
    const [topic, group] = [`${client}-orders`, `${client}-billing`];
    const names = { topic, name: group };
    let tool: Program;

    /** What the command prints, with runs of spaces as one. */
    async function mqadmin(command: string): Promise<string> {
      const before = tool.process.stdout.length;
      tool.write([command]);
      await until(() => expect(tool.process.stdout.slice(before)).toContain(DONE));
      const printed = tool.process.stdout
        .slice(before)
        .replace(/^\tat .*\n/gm, "")
        .replace(/ +/g, " ");
      // Its timeout of 5 s cannot be raised for a busy machine.
      return printed.includes("RemotingTimeoutException") ? mqadmin(command) : printed;
    }

    async function offsets() {
      return (await clients.root.admin.describeGroup(names)).status.queues.map(({ offset }) => offset);
    }

    beforeAll(async () => {
      const rules = [
        { right: "admin", topic: `${client}-*` },
        { right: "inspect", topic: "shared" },
      ] as const;
      const env = await accessKeyOf(clients, client, ...rules);
      await clients.root.admin.createTopic({ name: "shared" });
      await clients.root.admin.createTopic({ name: "hidden" });
      await clients.root.admin.createGroup({ topic: "shared", name: "readers" });
      tool = await Program.start(client, [server.rocketmqRemoting!], { main: "MqAdmin", env });
    }, INSTALL_TIMEOUT_MS);

    afterAll(() => tool?.stop());

    it("shows the cluster", async () => {
      expect(await mqadmin("clusterList")).toContain(`DefaultCluster gantry 0 ${server.rocketmqRemoting} Gantry`);
    });

    it("creates a topic, adds queues, and says what it cannot do", async () => {
      for (const queues of [1, 2]) {
        expect(await mqadmin(`updateTopic ${CLUSTER} -t ${topic} -r ${queues} -w ${queues}`)).toContain("success");
        expect((await clients.root.admin.describeTopic(topic)).status.queues).toHaveLength(queues);
      }
      expect(await mqadmin(`updateTopic ${CLUSTER} -t ${topic} -r 1 -w 1`)).toContain("create another topic");
      expect(await mqadmin(`updateTopic ${CLUSTER} -t ${topic} -r 4 -w 2`)).toContain("Give -r and -w one value");
      expect(await mqadmin(`updateTopic ${CLUSTER} -t ${topic} -r 2 -w 2 -p 4`)).toContain("no read-only");
      expect(await mqadmin(`getBrokerConfig -b ${server.rocketmqRemoting}`)).toMatch(/CODE: 3 /);
    });

    it("shows topics and their offsets", async () => {
      await clients.root.admin.createGroup(names);
      for (const body of ["a", "b", "c"])
        await clients.root.producer().send(topic, { body, queue: 1, lookupKeys: [`key-${body}`] });
      const listed = await mqadmin("topicList -c");
      expect(listed).toContain(`DefaultCluster ${topic} ${group}`);
      expect(listed).not.toContain("hidden");
      expect(await mqadmin(`topicRoute -t ${topic}`)).toMatch(/"writeQueueNums": ?2/);
      expect(await mqadmin(`topicStatus -t ${topic}`)).toMatch(/gantry 0 0 0 \ngantry 1 0 3 \d{4}-/);
    });

    it("finds messages by key, id and offset", async () => {
      const [, id] = /\n(\S+) 1 1\s/.exec(await mqadmin(`queryMsgByKey -t ${topic} -k key-b`))!;
      expect(await mqadmin(`queryMsgByUniqueKey -t ${topic} -i ${id}`)).toContain("Keys: [key-b]");
      expect(await mqadmin(`queryMsgByOffset -t ${topic} -b gantry -i 1 -o 2`)).toContain("Keys: [key-c]");
      // That one pulls, in a group of the tool's own, which would hold back retention if it were stored.
      expect(await clients.root.admin.listGroups({ topic })).toMatchObject([{ name: group }]);
    });

    it("shows a group's progress, and resets it", async () => {
      const progress = `consumerProgress -g ${group}`;
      expect(await mqadmin(progress)).toMatch(new RegExp(`${topic} gantry 1 3 0 3 [^]*Diff Total: 3`));
      const reset = `resetOffsetByTime -g ${group} -t ${topic}`;
      await mqadmin(`${reset} -s now -f false`);
      expect(await offsets()).toEqual([0, 0]);
      await mqadmin(`skipAccumulatedMessage -g ${group} -t ${topic}`);
      expect(await offsets()).toEqual([0, 3]);
      expect(await mqadmin(progress)).toMatch(new RegExp(`${topic} gantry 1 3 3 0 (0 )?\\d{4}-`));
      expect(await mqadmin(`${reset} -s 1 -f false`)).toContain("gantry 1 0");
      expect(await offsets()).toEqual([0, 0]);
      expect(await mqadmin("consumerProgress")).toMatch(new RegExp(`${group} 0 .* 3\\b`));
    });

    it("shows a group's members", async () => {
      const consumer = clients.root.consume({ topic, group, member: "worker-1" }, () => undefined);
      await until(async () => expect(await offsets()).toEqual([0, 3]));
      expect(await mqadmin(`consumerConnection -g ${group}`)).toMatch(new RegExp(`worker-1 [^]*${topic} \\*`));
      await consumer.close();
    });

    it("changes a group's settings, but cannot keep any for a group that is on no topic", async () => {
      await mqadmin(`updateSubGroup ${CLUSTER} -g ${group} -s false -r 3`);
      expect(await clients.root.admin.describeGroup(names)).toMatchObject({ paused: true, maxAttempts: 4 });
      expect(await mqadmin(`updateSubGroup ${CLUSTER} -g later`)).toContain("success");
      expect(await mqadmin(`updateSubGroup ${CLUSTER} -g later -r 3`)).toContain("Start a consumer first");
    });

    it("deletes a group and a topic", async () => {
      expect(await mqadmin(`deleteSubGroup ${CLUSTER} -g ${group}`)).not.toContain("Exception");
      await expect(clients.root.admin.describeGroup(names)).rejects.toMatchObject({ code: "GROUP_NOT_FOUND" });
      expect(await mqadmin(`deleteTopic ${CLUSTER} -t ${topic}`)).not.toContain("Exception");
      await expect(clients.root.admin.describeTopic(topic)).rejects.toMatchObject({ code: "TOPIC_NOT_FOUND" });
    });

    it("has its principal's rights, and is audited", async () => {
      for (const command of [
        `updateTopic ${CLUSTER} -t forbidden`,
        `deleteTopic ${CLUSTER} -t shared`,
        `updateSubGroup ${CLUSTER} -g readers -s false`,
        `deleteSubGroup ${CLUSTER} -g readers`,
        "resetOffsetByTime -g readers -t shared -s now",
      ]) {
        expect(await mqadmin(command)).toContain("PERMISSION_DENIED");
      }
      const operations = ["topics.create", "topics.delete", "groups.update", "groups.delete", "groups.seek"];
      const both = operations.flatMap((operation) => [`${operation} OK`, `${operation} PERMISSION_DENIED`]);
      expect(audited(client)).toEqual(expect.arrayContaining(both));
    });
  });
}
