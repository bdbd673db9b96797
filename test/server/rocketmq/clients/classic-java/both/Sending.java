import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.TreeMap;
import java.util.TreeSet;
import java.util.concurrent.CompletableFuture;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.message.*;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/** Scenarios about producers, and about finding what they sent. */
@SuppressWarnings("deprecation")
final class Sending {
  static Object fields(String topic) throws Exception {
    Clients.createTopic(topic, 4);
    Message message = new Message(topic, "paid", "invoice-81 customer-7", 42, "größe 🙂".getBytes(UTF_8), true);
    message.putUserProperty("region", "zürich");
    long beforeMs = System.currentTimeMillis();
    SendResult sent = Clients.producer.send(message);
    MessageExt got = Clients.listen(Clients.subscriber(topic)).await("größe 🙂");
    return Map.of(
        "status", sent.getSendStatus().name(),
        "id", sent.getMsgId(),
        "message", List.of(got.getTags(), got.getKeys(), got.getUserProperty("region"), got.getFlag(), got.getReconsumeTimes()),
        "sameTopic", got.getTopic().equals(topic),
        "sameId", got.getMsgId().equals(sent.getMsgId()),
        "sameOffsetId", ((MessageClientExt) got).getOffsetMsgId().equals(sent.getOffsetMsgId()),
        "samePlace", got.getQueueId() == sent.getMessageQueue().getQueueId() && got.getQueueOffset() == sent.getQueueOffset(),
        "timesInOrder", beforeMs <= got.getBornTimestamp() && got.getBornTimestamp() <= got.getStoreTimestamp(),
        "bornHost", got.getBornHostString(),
        "propertyNames", new TreeSet<>(got.getProperties().keySet()));
  }

  static Object sendModes(String topic) throws Exception {
    List<MessageQueue> queues = Clients.createTopic(topic, 4);
    Clients.producer.send(Clients.message(topic, "sync"), queues.get(0));
    CompletableFuture<SendResult> answered = new CompletableFuture<>();
    Clients.producer.send(Clients.message(topic, "async"), queues.get(1), new SendCallback() {
      public void onSuccess(SendResult result) {
        answered.complete(result);
      }

      public void onException(Throwable error) {
        answered.completeExceptionally(error);
      }
    });
    Clients.producer.sendOneway(Clients.message(topic, "one-way"), queues.get(2));
    Clients.producer.send(Clients.message(topic, "selected"), (all, message, index) -> queues.get((int) index), 3);
    List<Message> batch = List.of(Clients.message(topic, "batch-1"), Clients.message(topic, "batch-2"));
    SendResult sent = Clients.producer.send(batch, queues.get(3));
    Inbox inbox = Clients.listen(Clients.subscriber(topic)).await(6);
    Map<String, String> places = new TreeMap<>();
    inbox.messages.forEach(got -> places.put(Inbox.text(got), got.getQueueId() + "@" + got.getQueueOffset()));
    String batchIds = inbox.await("batch-1").getMsgId() + "," + inbox.await("batch-2").getMsgId();
    return Map.of(
        "places", places,
        "async", answered.get().getSendStatus().name(),
        "batchOffset", sent.getQueueOffset(),
        "sameBatchIds", sent.getMsgId().equals(batchIds));
  }

  /** The client keeps a message's id when the application sends it again. */
  static Object sentTwice(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    Message message = Clients.message(topic, "first");
    Clients.producer.send(message);
    message.setBody("second".getBytes(UTF_8));
    Clients.producer.send(message);
    return Clients.listen(Clients.subscriber(topic)).await(2).bodies();
  }

  static Object compressed(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    String body = "0123456789".repeat(20_000);
    Clients.send(topic, body);
    return Clients.listen(Clients.subscriber(topic)).await(1).bodies().equals(List.of(body));
  }

  static Object largestBody(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    byte[] body = new byte[4_100_000];
    new Random(1).nextBytes(body);
    return Clients.codeOf(() -> Clients.producer.send(new Message(topic, body)));
  }

  static Object newTopic(String topic) throws Exception {
    Clients.send(topic, "first");
    return Clients.listen(Clients.subscriber(topic)).await(1).bodies();
  }

  static Object delayLevel(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    Inbox inbox = Clients.listen(Clients.subscriber(topic));
    long beforeMs = System.currentTimeMillis();
    for (int level : List.of(18, 2)) {
      Message message = Clients.message(topic, "level-" + level);
      message.setDelayTimeLevel(level);
      Clients.producer.send(message);
    }
    inbox.await("level-2");
    return Map.of("bodies", inbox.bodies(), "waited", System.currentTimeMillis() - beforeMs >= 5000);
  }

  /** A body says what the local transaction answers, and then what a check-back does. */
  static Object transactions(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    Inbox checked = new Inbox();
    TransactionMQProducer producer = Clients.configure(new TransactionMQProducer(topic, Clients.SIGNER));
    producer.setTransactionListener(new TransactionListener() {
      public LocalTransactionState executeLocalTransaction(Message message, Object argument) {
        return Inbox.text(message).startsWith("unknown") ? LocalTransactionState.UNKNOW : outcome(message);
      }

      public LocalTransactionState checkLocalTransaction(MessageExt message) {
        if (Inbox.text(message).startsWith("unknown")) checked.messages.add(message);
        return outcome(message);
      }

      private LocalTransactionState outcome(Message message) {
        return Inbox.text(message).endsWith("commit") ? LocalTransactionState.COMMIT_MESSAGE : LocalTransactionState.ROLLBACK_MESSAGE;
      }
    });
    producer.start();
    Inbox inbox = Clients.listen(Clients.subscriber(topic));
    Map<String, Message> sent = new TreeMap<>();
    for (String body : List.of("rollback", "commit", "unknown-rollback", "unknown-commit")) {
      sent.put(body, Clients.message(topic, body));
      producer.sendMessageInTransaction(sent.get(body), null);
    }
    checked.await(2);
    inbox.await(2);
    Clients.send(topic, "last");
    inbox.await("last");
    MessageExt asked = checked.await("unknown-commit");
    return Map.of(
        "bodies", inbox.sorted(),
        "checked", checked.sorted(),
        "sameTopic", asked.getTopic().equals(topic),
        "sameTransactionId", asked.getTransactionId().equals(sent.get("unknown-commit").getTransactionId()));
  }

  static Object requestReply(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    DefaultMQProducer replier = Clients.configure(new DefaultMQProducer(topic, Clients.SIGNER));
    replier.setInstanceName(Report.topicOf("second"));
    replier.start();
    Clients.listen(Clients.secondSubscriber(topic), request -> {
      try {
        replier.send(MessageUtil.createReplyMessage(request, ("re: " + Inbox.text(request)).getBytes(UTF_8)));
        return true;
      } catch (Exception error) {
        System.err.println(error.getMessage().lines().findFirst().orElse(""));
        return false;
      }
    });
    return Inbox.text(Clients.producer.request(Clients.message(topic, "ping"), 2 * Clients.TIMEOUT_MS));
  }

  static Object lookup(String topic) throws Exception {
    Clients.createTopic(topic, 4);
    Map<String, SendResult> sent = new TreeMap<>();
    for (String body : List.of("a-1", "a-2", "b-1")) {
      sent.put(body, Clients.producer.send(new Message(topic, "", "all " + body.charAt(0), body.getBytes(UTF_8))));
    }
    Report.until(() -> byKey(topic, "all", 32).size() == 3, () -> "fewer than 3 found");
    // Given a message's own id, viewMessage would first dial whatever address its digits spell.
    MessageExt byId = Clients.producer.getDefaultMQProducerImpl().queryMessageByUniqKey(topic, sent.get("a-2").getMsgId());
    Inbox byOffsetId = new Inbox();
    Clients.codeOf(() -> byOffsetId.messages.add(Clients.producer.viewMessage(topic, sent.get("b-1").getOffsetMsgId())));
    return Map.of(
        "byKey", byKey(topic, "a", 32),
        "atMostOne", byKey(topic, "all", 1).size(),
        "byId", Inbox.text(byId),
        "byOffsetId", byOffsetId.bodies(),
        "absent", Clients.codeOf(() -> byKey(topic, "c", 32)));
  }

  private static List<String> byKey(String topic, String key, int max) throws Exception {
    List<MessageExt> found = Clients.producer.queryMessage(topic, key, max, 0, Long.MAX_VALUE).getMessageList();
    return found.stream().map(Inbox::text).sorted().toList();
  }

  static Object offsets(String topic) throws Exception {
    MessageQueue queue = Clients.createTopic(topic, 1).get(0);
    long beforeMs = System.currentTimeMillis();
    Clients.send(topic, "early");
    Thread.sleep(20);
    long betweenMs = System.currentTimeMillis();
    Thread.sleep(20);
    Clients.send(topic, "late");
    DefaultMQProducer producer = Clients.producer;
    Report.until(() -> producer.maxOffset(queue) == 2, () -> "another highest offset");
    long earliestMs = producer.earliestMsgStoreTime(queue);
    return Map.of(
        "lowest", producer.minOffset(queue),
        "between", producer.searchOffset(queue, betweenMs),
        "future", producer.searchOffset(queue, betweenMs + 3_600_000),
        "earliestTime", beforeMs <= earliestMs && earliestMs <= betweenMs);
  }

  static Object traced(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    DefaultMQProducer producer = Clients.configure(new DefaultMQProducer(topic, Clients.SIGNER, true, null));
    producer.start();
    SendResult sent = producer.send(Clients.message(topic, "traced"));
    return Map.of("bodies", Clients.listen(Clients.subscriber(topic)).await(1).bodies(), "traceOn", sent.isTraceOn());
  }

  static Object wrongSecret(String topic) throws Exception {
    if (Clients.SIGNER == null) return "unsigned";
    DefaultMQAdminExt stranger = Clients.configure(new DefaultMQAdminExt(Clients.signer("wrong-secret"), Clients.TIMEOUT_MS));
    stranger.setInstanceName(topic);
    stranger.start();
    return Clients.codeOf(() -> stranger.examineTopicRouteInfo(topic));
  }
}
