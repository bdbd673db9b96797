import { describe, expect, it } from "vitest";
import { check, type GroupRules, History, type Rule, type Send, type SeenMessage, type TopicRules } from "./checker.js";

/** A history of the topic "t", where "a0" names the message "a" at offset 0 of queue 0. */
class Script {
  nowMs = 0;
  readonly history = new History(() => this.nowMs);

  constructor(rules: TopicRules = {}) {
    this.history.topic("t", rules);
  }

  at(name: string): SeenMessage {
    return { value: name[0]!, id: `id-${name[0]}`, queue: 0, offset: Number(name.slice(1)) };
  }

  send(value: string, more: Partial<Send> = {}) {
    return this.history.send({ topic: "t", value, ...more });
  }

  confirm(name: string, more: Partial<Send> = {}) {
    this.send(name[0]!, more).succeeded(this.at(name));
  }

  end(...names: string[]) {
    this.history.finalRead(
      "t",
      names.map((name) => this.at(name)),
    );
  }

  /** Stores a0 and b1 with one order key, for the group "g". */
  pair(rules: Partial<GroupRules> = {}) {
    this.history.group("g", { topic: "t", order: "key", ...rules });
    this.confirm("a0", { orderKey: "k" });
    this.confirm("b1", { orderKey: "k" });
    this.end("a0", "b1");
  }

  deliver(name: string, member = "m1") {
    return this.history.deliver("g", member, this.at(name));
  }

  process(...names: string[]) {
    for (const name of names) this.deliver(name).processed();
  }
}

function judge(play: (script: Script) => void, rules?: TopicRules): Rule[] {
  const script = new Script(rules);
  play(script);
  return [...new Set(check(script.history).map(({ rule }) => rule))];
}

type Case = [when: string, play: (script: Script) => void, rules?: TopicRules];

// Typed by rule, so that a new rule cannot go without a case.
const VIOLATIONS: Record<Rule, Case[]> = {
  lost: [
    ["a confirmed send is missing", (s) => (s.confirm("a0"), s.end())],
    ["a confirmed delayed send is missing", (s) => (s.send("a", { notBeforeMs: 0 }).succeeded(), s.end())],
    [
      "a committed message is missing",
      (s) => (s.send("a", { half: true }), s.history.commit("a").succeeded(), s.end()),
    ],
    [
      "a check-back's commit is missing",
      (s) => (s.send("a", { half: true }).succeeded(), s.history.commit("a"), s.end()),
    ],
    ["a message too late to cancel is missing", (s) => (s.send("a"), s.history.alreadyEnqueued("a"), s.end())],
    ["an async receipt is broken with no failover", (s) => (s.confirm("a0"), s.end()), { async: true }],
    [
      "a failover takes what a reader of an async topic saw",
      (s) => (s.confirm("a0"), s.history.read("t", s.at("a0")), s.history.failover(), s.end()),
      { async: true },
    ],
    ["a topic that keeps everything has moved on", (s) => (s.confirm("a0"), s.history.finalRead("t", [], { 0: 1 }))],
    [
      "retention does not account for it",
      (s) => (s.confirm("a1"), s.history.finalRead("t", [], { 0: 1 })),
      { expires: true },
    ],
  ],
  "offset-reused": [
    [
      "an emptied queue starts again",
      (s) => (s.confirm("a0"), s.confirm("b0"), s.history.finalRead("t", [], { 0: 1 })),
      { expires: true },
    ],
  ],
  duplicated: [
    ["a resend is stored again", (s) => (s.confirm("a0"), s.end("a0", "a1"))],
    ["the receipt names another offset", (s) => (s.confirm("a1"), s.end("a0"))],
    ["an idempotent resend gets another id", (s) => (s.confirm("a0"), s.send("a").succeeded({ id: "x" }), s.end("a0"))],
  ],
  gap: [
    ["an offset is left out", (s) => (s.confirm("a0"), s.confirm("b2"), s.end("a0", "b2"))],
    ["a read repeats a message", (s) => (s.confirm("a0"), s.end("a0", "a0"))],
  ],
  phantom: [
    ["nobody sent it", (s) => s.end("a0")],
    ["it was refused", (s) => (s.send("a").failed(), s.end("a0"))],
    [
      "it was rolled back",
      (s) => (s.send("a", { half: true }), s.history.commit("a"), s.history.rollback("a").succeeded(), s.end("a0")),
    ],
    [
      "it is seen before its commit",
      (s) => (s.send("a", { half: true }), s.end("a0"), s.history.commit("a").succeeded()),
    ],
    ["it was cancelled", (s) => (s.send("a", { notBeforeMs: 0 }), s.history.cancel("a").succeeded(), s.end("a0"))],
  ],
  "two-outcomes": [
    [
      "commit and rollback both succeed",
      (s) => {
        s.send("a", { half: true });
        s.history.commit("a").succeeded(s.at("a0"));
        s.history.rollback("a").succeeded();
        s.history.finalRead("t", [], { 0: 1 });
      },
      { expires: true },
    ],
  ],
  early: [
    ["it is seen early", (s) => (s.confirm("a0", { notBeforeMs: 1 }), s.end("a0"))],
    [
      "it was enqueued early and read late",
      (s) => (
        s.confirm("a0", { notBeforeMs: 5 }),
        (s.nowMs = 9),
        s.history.finalRead("t", [{ ...s.at("a0"), storedAtMs: 4 }])
      ),
    ],
  ],
  "stored-out-of-order": [
    [
      "a send overtakes",
      (s) => (s.confirm("a1", { orderKey: "k" }), s.confirm("b0", { orderKey: "k" }), s.end("b0", "a1")),
    ],
    [
      "a key is in two queues",
      (s) => {
        for (const value of ["a", "b"]) s.send(value, { orderKey: "k" });
        s.history.finalRead("t", [s.at("a0"), { ...s.at("b0"), queue: 1 }]);
      },
    ],
  ],
  undelivered: [
    ["the group never gets it", (s) => (s.pair(), s.process("a0"))],
    ["it fails and never comes back", (s) => (s.pair(), s.process("a0"), s.deliver("b1").ended())],
    [
      "a dead letter blocks a group that should continue",
      (s) => (s.pair({ onDeadLetter: "continue" }), s.history.deadLetter("g", "a")),
    ],
  ],
  unfiltered: [["the filter lets it by", (s) => (s.pair({ passes: (value) => value === "b" }), s.process("a0", "b1"))]],
  "skipped-ahead": [
    ["a key is processed backwards", (s) => (s.pair(), s.process("b1", "a0"))],
    [
      "a queue's retry is overtaken",
      (s) => (s.pair({ order: "queue" }), s.deliver("a0").ended(), s.process("b1", "a0")),
    ],
    ["a blocking dead letter is passed", (s) => (s.pair(), s.history.deadLetter("g", "a"), s.process("b1"))],
    [
      "a message is passed before its last attempt",
      (s) => {
        s.pair({ onDeadLetter: "continue" });
        s.process("b1");
        s.deliver("a0").ended();
        s.history.deadLetter("g", "a");
      },
    ],
  ],
  "stepped-back": [
    [
      "a later one is acknowledged",
      (s) => (s.pair(), s.process("a0"), s.deliver("b1").ack().succeeded(), s.process("a0")),
    ],
  ],
  "redelivered-after-ack": [
    ["an acknowledgement is forgotten", (s) => (s.pair(), s.deliver("a0").ack().succeeded(), s.process("a0", "b1"))],
  ],
  "two-leases": [
    ["two members hold one message", (s) => (s.pair({ order: "none" }), s.deliver("a0", "m2"), s.process("a0", "b1"))],
    ["two members hold one key", (s) => (s.pair(), s.process("a0"), s.deliver("a0", "m2"), s.process("b1"))],
  ],
  "replicas-differ": [
    ["digests differ", (s) => (s.end(), s.history.replica("0", "b1", "x"), s.history.replica("0", "b2", "y"))],
  ],
};

const ALLOWED: Case[] = [
  ["a run without faults", (s) => (s.pair(), s.deliver("a0").ack().succeeded(), s.deliver("b1").ack().succeeded())],
  ["an unknown send, stored or not", (s) => (s.send("a"), s.send("b"), s.end("b0"))],
  [
    "a refused send whose resend is stored",
    (s) => (s.send("a").failed(), s.confirm("a0"), s.confirm("a0"), s.end("a0")),
  ],
  ["an unknown cancellation", (s) => (s.send("a", { notBeforeMs: 0 }).succeeded(), s.history.cancel("a"), s.end())],
  ["a delivery exactly on time", (s) => (s.confirm("a0", { notBeforeMs: 5 }), (s.nowMs = 5), s.end("a0"))],
  [
    "a commit that lost to a rollback",
    (s) => (s.send("a", { half: true }).succeeded(), s.history.rollback("a"), s.history.commit("a").failed(), s.end()),
  ],
  [
    "an async receipt lost in a failover",
    (s) => (s.confirm("a0"), s.history.failover(), s.confirm("b0"), s.end("b0")),
    { async: true },
  ],
  [
    "expiry",
    (s) => (s.confirm("a0"), s.confirm("b1"), s.history.finalRead("t", [s.at("b1")], { 0: 1 })),
    { expires: true },
  ],
  [
    "two producers racing on one key",
    (s) => (s.confirm("a1", { orderKey: "k", producer: "p" }), s.confirm("b0", { orderKey: "k" }), s.end("b0", "a1")),
  ],
  ["unacknowledged messages coming again", (s) => (s.pair(), s.deliver("a0").ack(), s.process("b1", "a0", "b1"))],
  ["any order in an unordered group", (s) => (s.pair({ order: "none" }), s.process("b1", "a0"))],
  [
    "a lost member's message going on",
    (s) => (s.pair(), s.deliver("a0", "m2"), s.history.memberLost("m2"), s.process("a0", "b1")),
  ],
  ["a filtered message being passed", (s) => (s.pair({ passes: (value) => value === "b" }), s.process("b1"))],
  ["a dead letter blocking its key", (s) => (s.pair(), s.deliver("a0").ended(), s.history.deadLetter("g", "a"))],
  [
    "continuing past a dead letter",
    (s) => (
      s.pair({ onDeadLetter: "continue" }),
      s.deliver("a0").ended(),
      s.process("b1"),
      s.history.deadLetter("g", "a")
    ),
  ],
  ["equal replicas", (s) => (s.end(), s.history.replica("0", "b1", "x"), s.history.replica("0", "b2", "x"))],
];

describe.each(Object.entries(VIOLATIONS))("finds %s, and nothing else,", (rule, cases) => {
  for (const [when, play, rules] of cases) it(`when ${when}`, () => expect(judge(play, rules)).toEqual([rule]));
});

describe("allows", () => {
  for (const [what, play, rules] of ALLOWED) it(what, () => expect(judge(play, rules)).toEqual([]));
});

it("refuses to judge a topic that was never read back", () => {
  expect(() => judge((s) => s.confirm("a0"))).toThrow("no final read of t");
});

describe("atomic steps", () => {
  /** The group processes a0 twice. The first attempt emits x and y, and the second z. */
  const twoAttempts = (script: Script) => {
    script.history.group("g", { topic: "t", order: "key", passes: (value) => value === "a" });
    script.confirm("a0");
    return [["x", "y"], ["z"]].map((values) => {
      const lease = script.deliver("a0");
      for (const value of values) script.history.emit(lease, { topic: "t", value });
      return lease.ack();
    });
  };

  it.each([
    [["x1", "y2"], []],
    [["z1"], []],
    [["x1"], ["not-atomic"]],
    [["x1", "y2", "z3"], ["not-once"]],
    [[], ["not-once"]],
  ])("judges the outputs %j of two attempts", (stored, rules) => {
    expect(judge((script) => (twoAttempts(script), script.end("a0", ...stored)))).toEqual(rules);
  });

  it("holds an attempt's outputs to what its acknowledgement was told", () => {
    expect(judge((script) => (twoAttempts(script)[1]!.succeeded(), script.end("a0", "x1", "y2")))).toEqual([
      "not-atomic",
    ]);
    expect(judge((script) => (twoAttempts(script)[1]!.failed(), script.end("a0", "z1")))).toEqual(["not-atomic"]);
  });

  it("wants outputs in the order of their inputs", () => {
    const play = (script: Script) => {
      script.history.group("g", { topic: "t", order: "key", passes: (value) => value < "x" });
      for (const [name, value] of [
        ["a0", "x"],
        ["b1", "y"],
      ] as const) {
        script.confirm(name, { orderKey: "k" });
        const lease = script.deliver(name);
        script.history.emit(lease, { topic: "t", value, orderKey: "out" });
        lease.processed();
      }
      script.end("a0", "b1", "y2", "x3");
    };
    expect(judge(play)).toEqual(["stored-out-of-order"]);
  });

  it.each([
    ["commit", ["a0", "b1"], []],
    ["commit", ["a0"], ["not-atomic"]],
    ["rollback", [], []],
    ["rollback", ["b0"], ["not-atomic", "phantom"]],
  ] as const)("judges a transaction that ends in a %s and leaves %j", (outcome, stored, rules) => {
    const play = (script: Script) => {
      script.send("a", { half: true }).succeeded();
      script.send("b", { transaction: "a" });
      script.history[outcome]("a").succeeded();
      script.end(...stored);
    };
    expect(judge(play)).toEqual(rules);
  });
});
