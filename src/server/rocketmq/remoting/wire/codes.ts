/** The numbers of RocketMQ's Remoting protocol. */

export const REQUEST = {
  send: 10,
  pull: 11,
  queryByKey: 12,
  queryCommittedOffset: 14,
  commitOffset: 15,
  createTopic: 17,
  createTopics: 18,
  brokerStatus: 28,
  searchOffsetByTime: 29,
  maxOffset: 30,
  minOffset: 31,
  earliestStoreTime: 32,
  viewByOffsetId: 33,
  heartbeat: 34,
  unregister: 35,
  sendBack: 36,
  endTransaction: 37,
  consumerList: 38,
  lockQueues: 41,
  unlockQueues: 42,
  checkFilter: 46,
  deleteNameServerValue: 102,
  route: 105,
  clusterInfo: 106,
  createGroup: 200,
  topicOffsets: 202,
  groupMembers: 203,
  topicList: 206,
  deleteGroup: 207,
  groupProgress: 208,
  deleteTopicOnBroker: 215,
  deleteTopicOnNameServer: 216,
  resetOffsets: 222,
  groupsOfTopic: 300,
  sendShort: 310,
  sendBatch: 320,
  reply: 324,
  replyShort: 325,
  topicSettings: 351,
  litePull: 361,
  recall: 370,
  queryAssignment: 400,
  setConsumeMode: 401,
  pop: 200_050,
  ack: 200_051,
  changeInvisibleTime: 200_053,
} as const;

/** The requests that a server sends. */
export const CLIENT_REQUEST = {
  checkTransaction: 39,
  consumersChanged: 40,
  consumerReport: 307,
  pushReply: 326,
} as const;

export const RESPONSE = {
  success: 0,
  systemError: 1,
  busy: 2,
  notSupported: 3,
  illegalMessage: 13,
  unavailable: 14,
  noPermission: 16,
  noSuchTopic: 17,
  pullNothingNew: 19,
  pullAgain: 20,
  pullOffsetMoved: 21,
  notFound: 22,
  badFilter: 23,
  noSubscription: 24,
  noSuchGroup: 26,
  consumerOffline: 206,
  pollTimedOut: 210,
  illegalOperation: 604,
} as const;

/** A topic's `perm`: 4 is read, and 2 is write. */
export const READ_AND_WRITE = 6;

/** The bits of a message's `sysFlag`. */
export const SYS_FLAG = {
  compressed: 0x1,
  half: 0x4,
  commit: 0x8,
  rollback: 0xc,
  transactionMask: 0xc,
  bornHostV6: 0x10,
  storeHostV6: 0x20,
  codecMask: 0x700,
} as const;
