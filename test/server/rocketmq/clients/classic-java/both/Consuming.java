import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Consumer;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.UtilAll;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.*;

/** Scenarios about consumers. To show that a message does not come, they wait for a later one of the same queue. */
@SuppressWarnings("deprecation")
final class Consuming {
  static Object orderly(String topic) throws Exception {
    List<MessageQueue> queues = Clients.createTopic(topic, 2);
    for (int n = 0; n < 12; n++) Clients.producer.send(Clients.message(topic, "" + n), queues.get(n % 2));
    Inbox done = new Inbox();
    Set<String> failed = ConcurrentHashMap.newKeySet();
    DefaultMQPushConsumer consumer = Clients.subscriber(topic);
    consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
      String body = Inbox.text(messages.get(0));
      if (body.equals("4") && failed.add(body)) return ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT;
      done.messages.add(messages.get(0));
      return ConsumeOrderlyStatus.SUCCESS;
    });
    consumer.start();
    List<Integer> numbers = done.await(12).bodies().stream().map(Integer::valueOf).toList();
    return List.of(numbers.stream().filter(n -> n % 2 == 0).toList(), numbers.stream().filter(n -> n % 2 == 1).toList());
  }

  static Object orderlyGivesUp(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    for (String body : List.of("poison", "next")) Clients.send(topic, body);
    Inbox inbox = new Inbox();
    DefaultMQPushConsumer consumer = Clients.subscriber(topic);
    consumer.setMaxReconsumeTimes(1);
    consumer.setSuspendCurrentQueueTimeMillis(50);
    consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
      inbox.messages.add(messages.get(0));
      return Inbox.text(messages.get(0)).equals("poison") ? ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT : ConsumeOrderlyStatus.SUCCESS;
    });
    consumer.start();
    return inbox.await(2).bodies();
  }

  static Object retries(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    Message message = Clients.message(topic, "flaky");
    message.setTags("paid");
    message.putUserProperty("region", "eu");
    SendResult sent = Clients.producer.send(message);
    Inbox inbox = Clients.listen(Clients.subscriber(topic), got -> got.getReconsumeTimes() >= 2);
    inbox.awaitRetry("flaky", 2);
    MessageExt last = inbox.messages.get(inbox.messages.size() - 1);
    return Map.of(
        "reconsumeTimes", inbox.reconsumeTimes("flaky"),
        "message", List.of(last.getTags(), last.getUserProperty("region")),
        "sameTopic", last.getTopic().equals(topic),
        "sameId", last.getMsgId().equals(sent.getMsgId()));
  }

  /** The second message goes through its retries later, so a further retry of the first would have come by then. */
  static Object deadLetter(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    DefaultMQPushConsumer consumer = Clients.subscriber(topic);
    consumer.setMaxReconsumeTimes(2);
    Inbox inbox = Clients.listen(consumer, got -> Inbox.text(got).equals("flaky") && got.getReconsumeTimes() == 2);
    for (String body : List.of("poison", "flaky")) {
      Clients.send(topic, body);
      inbox.awaitRetry(body, 2);
    }
    return inbox.reconsumeTimes("poison");
  }

  private static Object filtered(String topic, MessageSelector selector) throws Exception {
    Clients.createTopic(topic, 1);
    for (String body : List.of("red 1", "green 5", "blue 9", "red 7")) {
      Message message = Clients.message(topic, body);
      message.setTags(body.split(" ")[0]);
      message.putUserProperty("amount", body.split(" ")[1]);
      Clients.producer.send(message);
    }
    DefaultMQPushConsumer consumer = Clients.consumer(topic);
    consumer.subscribe(topic, selector);
    Inbox inbox = Clients.listen(consumer);
    inbox.await("red 7");
    return inbox.bodies();
  }

  static Object tagFilter(String topic) throws Exception {
    return filtered(topic, MessageSelector.byTag("red || blue"));
  }

  static Object sqlFilter(String topic) throws Exception {
    return filtered(topic, MessageSelector.bySql("amount BETWEEN 2 AND 8 AND TAGS IS NOT NULL"));
  }

  /** A client checks the filters of all its instance's groups at each start, so this one has its own instance. */
  static Object badFilter(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    DefaultMQPushConsumer consumer = Clients.consumer(topic);
    consumer.setInstanceName(topic);
    consumer.subscribe(topic, MessageSelector.bySql("amount >"));
    int code = Clients.codeOf(() -> Clients.listen(consumer));
    consumer.shutdown();
    return code;
  }

  /** A starting time is given in seconds. */
  static Object startingPoints(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    Clients.send(topic, "old");
    long betweenMs = (System.currentTimeMillis() / 1000 + 1) * 1000;
    Thread.sleep(1100);
    Clients.send(topic, "recent");
    Map<String, Inbox> inboxes = new TreeMap<>();
    for (String from : List.of("FIRST_OFFSET", "LAST_OFFSET", "TIMESTAMP")) {
      DefaultMQPushConsumer consumer = Clients.consumer(topic + from);
      consumer.subscribe(topic, "*");
      consumer.setConsumeFromWhere(ConsumeFromWhere.valueOf("CONSUME_FROM_" + from));
      consumer.setConsumeTimestamp(UtilAll.timeMillisToHumanString3(betweenMs));
      inboxes.put(from, Clients.listen(consumer));
    }
    Report.until(() -> {
      Clients.send(topic, "new");
      return inboxes.values().stream().allMatch(inbox -> inbox.bodies().contains("new"));
    }, () -> "a consumer with nothing new");
    Map<String, Object> saw = new TreeMap<>();
    inboxes.forEach((from, inbox) -> saw.put(from, inbox.bodies()));
    return saw;
  }

  static Object broadcast(String topic) throws Exception {
    List<MessageQueue> queues = Clients.createTopic(topic, 2);
    for (MessageQueue queue : queues) Clients.producer.send(Clients.message(topic, "queue-" + queue.getQueueId()), queue);
    List<Object> saw = new ArrayList<>();
    for (DefaultMQPushConsumer consumer : List.of(Clients.subscriber(topic), Clients.secondSubscriber(topic))) {
      // The enum is in another package in each version.
      consumer.setMessageModel(Enum.valueOf(consumer.getMessageModel().getDeclaringClass(), "BROADCASTING"));
      saw.add(Clients.listen(consumer).await(2).sorted());
    }
    return saw;
  }

  /** Rounds of one message for each queue, until the members have shared the queues, and then until one has them all. */
  static Object rebalance(String topic) throws Exception {
    List<MessageQueue> queues = Clients.createTopic(topic, 4);
    Inbox stays = Clients.listen(Clients.subscriber(topic));
    DefaultMQPushConsumer leaving = Clients.secondSubscriber(topic);
    Inbox leaves = Clients.listen(leaving);
    List<String> sent = new ArrayList<>();
    for (List<Integer> shares : List.of(List.of(2, 2), List.of(4, 0))) {
      Report.until(() -> {
        List<String> round = new ArrayList<>();
        for (MessageQueue queue : queues) {
          round.add("m" + (sent.size() + round.size()));
          Clients.producer.send(Clients.message(topic, round.get(round.size() - 1)), queue);
        }
        sent.addAll(round);
        Report.until(() -> sent.stream().allMatch(body -> stays.bodies().contains(body) || leaves.bodies().contains(body)), () -> "a lost message");
        return shares.equals(List.of(stays, leaves).stream().map(inbox -> (int) round.stream().filter(inbox.bodies()::contains).count()).toList());
      }, () -> List.of(stays.bodies(), leaves.bodies()));
      leaving.shutdown();
    }
    return "shared, then taken over";
  }

  static Object resume(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    Clients.send(topic, "before");
    DefaultMQPushConsumer first = Clients.subscriber(topic);
    Clients.listen(first).await("before");
    first.shutdown();
    Clients.awaitCommitted(topic, 1);
    Clients.send(topic, "after");
    Inbox inbox = Clients.listen(Clients.secondSubscriber(topic));
    inbox.await("after");
    return inbox.bodies();
  }

  private static DefaultLitePullConsumer litePuller(String group) {
    DefaultLitePullConsumer consumer = Clients.configure(new DefaultLitePullConsumer(group, Clients.SIGNER));
    consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
    consumer.setAutoCommit(false);
    consumer.setPullThreadNums(2);
    return consumer;
  }

  private static List<String> pollUntil(DefaultLitePullConsumer consumer, String body) throws InterruptedException {
    Inbox inbox = new Inbox();
    Report.until(() -> inbox.messages.addAll(consumer.poll(200)) && inbox.bodies().contains(body), inbox::bodies);
    return inbox.bodies();
  }

  static Object litePull(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    List<Object> saw = new ArrayList<>();
    for (String body : List.of("before", "after")) {
      Clients.send(topic, body);
      DefaultLitePullConsumer consumer = litePuller(topic);
      consumer.subscribe(topic, "*");
      consumer.start();
      saw.add(pollUntil(consumer, body));
      consumer.commitSync();
      consumer.shutdown();
      Clients.awaitCommitted(topic, saw.size());
    }
    return saw;
  }

  static Object assignAndSeek(String topic) throws Exception {
    List<MessageQueue> queues = Clients.createTopic(topic, 2);
    for (int n = 0; n < 8; n++) Clients.producer.send(Clients.message(topic, "" + n), queues.get(n % 2));
    DefaultLitePullConsumer consumer = litePuller(topic);
    consumer.start();
    consumer.assign(List.of(queues.get(1)));
    List<String> assigned = pollUntil(consumer, "7");
    consumer.commitSync();
    consumer.seek(queues.get(1), 2);
    return List.of(assigned, pollUntil(consumer, "7"));
  }

  static Object namespaces(String topic) throws Exception {
    for (String namespace : List.of("east", "west")) Clients.createTopic(namespace + "%" + topic, 1);
    return inNamespaces(topic, namespace -> client -> client.setNamespace(namespace));
  }

  interface Placement {
    Consumer<ClientConfig> in(String namespace);
  }

  /** The same topic and group in two namespaces. Returns what each one's consumer got. */
  static Object inNamespaces(String topic, Placement placement) throws Exception {
    for (String namespace : List.of("east", "west")) {
      DefaultMQProducer producer = Clients.configure(new DefaultMQProducer(topic, Clients.SIGNER));
      placement.in(namespace).accept(producer);
      producer.start();
      producer.send(Clients.message(topic, namespace));
    }
    List<Object> saw = new ArrayList<>();
    for (String namespace : List.of("west", "east")) {
      DefaultMQPushConsumer consumer = Clients.consumer(topic);
      placement.in(namespace).accept(consumer);
      consumer.subscribe(topic, "*");
      Inbox inbox = Clients.listen(consumer);
      saw.add(Map.of("sameTopic", inbox.await(namespace).getTopic().equals(topic), "bodies", inbox.bodies()));
    }
    return saw;
  }
}
