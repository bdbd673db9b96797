/** A consumer that makes the requests of RocketMQ's classic clients, one at a time. */
import { expect, onTestFinished } from "vitest";
import {
  decodeRecords,
  encodeFrame,
  type Fields,
  jsonOf,
  type MessageRecord,
  RemotingClient,
  type RemotingOptions,
} from "../../../support/remoting-client.js";

export interface ConsumerOptions extends RemotingOptions {
  id?: string;
  group?: string;
  filter?: string;
  sql?: boolean;
  from?: "FIRST_OFFSET" | "LAST_OFFSET" | "TIMESTAMP";
  kind?: "push" | "pull" | "broadcast";
  otherTopics?: string[];
  /** It has reconnected, or only assigns queues, and has sent no heartbeat. */
  silent?: boolean;
  /** What it reports when the server asks for its settings. Without this it refuses to report. */
  maxReconsumeTimes?: number;
}

export const bodiesOf = (records: MessageRecord[]) => records.map(({ body }) => body.toString());
export const eventually = <Value>(read: () => Promise<Value> | Value) =>
  expect.poll(read, { timeout: 30_000, interval: 20 });

export class ClassicConsumer {
  readonly group: string;
  readonly id: string;
  readonly retryTopic: string;
  private retryOffset: number | undefined;

  private constructor(
    readonly client: RemotingClient,
    readonly topic: string,
    private readonly options: ConsumerOptions,
  ) {
    this.group = options.group ?? "g";
    this.id = options.id ?? "10.0.0.1@1";
    this.retryTopic = `%RETRY%${this.group}`;
  }

  static async start(address: string, topic: string, options: ConsumerOptions = {}): Promise<ClassicConsumer> {
    const consumer = new ClassicConsumer(await RemotingClient.connect(address, options), topic, options);
    onTestFinished(() => consumer.client.close());
    void consumer.answerReports();
    if (!options.silent) expect((await consumer.heartbeat()).code).toBe(0);
    return consumer;
  }

  /** As in Java, the report has a map with objects for keys, and so is not JSON. */
  private async answerReports(): Promise<void> {
    const { maxReconsumeTimes } = this.options;
    const report = `{"mqTable":{{"queueId":0}:{}},"properties":{"maxReconsumeTimes":"${maxReconsumeTimes}"}}`;
    const answer = maxReconsumeTimes === undefined ? { code: 3 } : { code: 0, body: Buffer.from(report) };
    for (;;) {
      const { opaque } = await this.client.nextRequest(307);
      this.client.socket.write(encodeFrame({ ...answer, opaque, flag: 1 }));
    }
  }

  private get expression() {
    return { text: this.options.filter ?? "*", type: this.options.sql ? "SQL92" : "TAG" };
  }

  heartbeat() {
    const { kind = "push", from = "FIRST_OFFSET", otherTopics = [] } = this.options;
    const { text: subString, type: expressionType } = this.expression;
    const topics = [this.topic, ...otherTopics, ...(kind === "push" ? [this.retryTopic] : [])];
    const consumer = {
      groupName: this.group,
      consumeType: kind === "pull" ? "CONSUME_ACTIVELY" : "CONSUME_PASSIVELY",
      messageModel: kind === "broadcast" ? "BROADCASTING" : "CLUSTERING",
      consumeFromWhere: `CONSUME_FROM_${from}`,
      subscriptionDataSet: topics.map((topic) => ({ topic, subString, expressionType })),
    };
    return this.client.heartbeat(this.id, { consumerDataSet: [consumer] });
  }

  call(code: number, fields: Fields = {}) {
    return this.client.call(code, { consumerGroup: this.group, topic: this.topic, queueId: 0, ...fields });
  }

  /** The answer to 14, or the like. */
  async offset(code = 14, fields: Fields = {}) {
    const answer = await this.call(code, fields);
    return answer.code === 0 ? Number(answer.fields.offset) : `code ${answer.code}`;
  }

  async pull(queueOffset: number, { commit = 0, waitMs = 0, ...fields }: Fields = {}) {
    const isActive = this.options.kind === "pull";
    const answer = await this.call(isActive ? 361 : 11, {
      queueOffset,
      maxMsgNums: 32,
      sysFlag: (commit ? 1 : 0) | (waitMs ? 2 : 0) | (isActive ? 4 : 0),
      commitOffset: commit,
      suspendTimeoutMillis: waitMs,
      ...(isActive && { subscription: this.expression.text, expressionType: this.expression.type }),
      ...fields,
    });
    const records = decodeRecords(answer.body);
    return { ...answer, records, bodies: bodiesOf(records), next: Number(answer.fields.nextBeginOffset) };
  }

  commit(commitOffset: number, fields: Fields = {}) {
    return this.call(15, { commitOffset, ...fields });
  }

  sendBack({ physicalOffset: offset, topic }: MessageRecord, fields: Fields = {}) {
    return this.client.call(36, {
      group: this.group,
      originTopic: topic,
      offset,
      delayLevel: 0,
      maxReconsumeTimes: 16,
      ...fields,
    });
  }

  /** Waits for the next messages of the retry topic. */
  async retries() {
    const topic = this.retryTopic;
    this.retryOffset ??= (await this.offset(14, { topic })) as number;
    for (;;) {
      const { records, next } = await this.pull(this.retryOffset, { topic, waitMs: 1000 });
      this.retryOffset = next;
      if (records.length > 0) return records;
    }
  }

  commitRetries() {
    return this.commit(this.retryOffset!, { topic: this.retryTopic });
  }

  async list() {
    const answer = await this.client.call(38, { consumerGroup: this.group });
    return answer.code === 0 ? jsonOf<{ consumerIdList: string[] }>(answer).consumerIdList : `code ${answer.code}`;
  }

  async lock(queues: number[], code = 41) {
    const mqSet = queues.map((queueId) => ({ brokerName: "gantry", topic: this.topic, queueId }));
    const answer = await this.client.call(code, {}, { consumerGroup: this.group, clientId: this.id, mqSet });
    return code === 41
      ? jsonOf<{ lockOKMQSet: { queueId: number }[] }>(answer)
          .lockOKMQSet.map((one) => one.queueId)
          .sort()
      : [];
  }

  async pop(fields: Fields = {}) {
    const { text: exp, type: expType } = this.expression;
    const request = { queueId: -1, maxMsgNums: 32, invisibleTime: 60_000, pollTime: 10_000, initMode: 0, exp, expType };
    const answer = await this.call(200_050, { ...request, ...fields });
    return { ...answer, records: decodeRecords(answer.body) };
  }

  settlePopped(code: 200_051 | 200_053, { queueId, queueOffset: offset }: MessageRecord, fields: Fields = {}) {
    return this.call(code, { queueId, offset, extraInfo: "unused", ...fields });
  }
}
