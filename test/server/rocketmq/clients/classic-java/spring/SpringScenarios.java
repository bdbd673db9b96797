import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArraySet;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.spring.annotation.*;
import org.apache.rocketmq.spring.autoconfigure.RocketMQAutoConfiguration;
import org.apache.rocketmq.spring.core.*;
import org.springframework.boot.autoconfigure.ImportAutoConfiguration;
import org.springframework.boot.builder.SpringApplicationBuilder;
import org.springframework.messaging.Message;
import org.springframework.messaging.support.MessageBuilder;

/** An application on the Spring Boot starter, with its default intervals. The argument is a name server's address. */
@ImportAutoConfiguration(RocketMQAutoConfiguration.class)
public class SpringScenarios {
  public static class Order {
    public String item;
    public int quantity;
  }

  /** By scenario, in order of arrival and without repeats. */
  static final Map<String, Set<String>> seen = new ConcurrentHashMap<>();
  static RocketMQTemplate template;

  static Set<String> seenBy(String scenario) {
    return seen.computeIfAbsent(scenario, key -> new CopyOnWriteArraySet<>());
  }

  static List<String> await(String scenario, int count) throws InterruptedException {
    Report.until(() -> seenBy(scenario).size() >= count, () -> seenBy(scenario));
    return List.copyOf(seenBy(scenario));
  }

  static Message<String> message(String body) {
    return MessageBuilder.withPayload(body).build();
  }

  @RocketMQMessageListener(topic = "objects-${run}", consumerGroup = "objects-${run}", selectorExpression = "paid")
  public static class Orders implements RocketMQListener<Order> {
    public void onMessage(Order order) {
      seenBy("objects").add(order.quantity + " " + order.item);
    }
  }

  @RocketMQMessageListener(topic = "sendModes-${run}", consumerGroup = "sendModes-${run}")
  public static class Texts implements RocketMQListener<String> {
    public void onMessage(String body) {
      seenBy("sendModes").add(body);
    }
  }

  @RocketMQMessageListener(topic = "orderly-${run}", consumerGroup = "orderly-${run}", consumeMode = ConsumeMode.ORDERLY)
  public static class InOrder implements RocketMQListener<String> {
    public void onMessage(String body) {
      seenBy("orderly").add(body);
    }
  }

  @RocketMQMessageListener(topic = "retries-${run}", consumerGroup = "retries-${run}", delayLevelWhenNextConsume = 1)
  public static class FailsOnce implements RocketMQListener<org.apache.rocketmq.common.message.MessageExt> {
    public void onMessage(org.apache.rocketmq.common.message.MessageExt message) {
      seenBy("retries").add("reconsumed " + message.getReconsumeTimes());
      if (message.getReconsumeTimes() == 0) throw new IllegalStateException("Not yet.");
    }
  }

  @RocketMQMessageListener(topic = "requestReply-${run}", consumerGroup = "requestReply-${run}", replyTimeout = 30_000)
  public static class Replier implements RocketMQReplyListener<String, String> {
    public String onMessage(String body) {
      return "re: " + body;
    }
  }

  @RocketMQMessageListener(topic = "transactions-${run}", consumerGroup = "transactions-${run}")
  public static class Committed implements RocketMQListener<String> {
    public void onMessage(String body) {
      seenBy("transactions").add(body);
    }
  }

  @RocketMQTransactionListener
  public static class Outcomes implements RocketMQLocalTransactionListener {
    public RocketMQLocalTransactionState executeLocalTransaction(Message message, Object outcome) {
      return (RocketMQLocalTransactionState) outcome;
    }

    public RocketMQLocalTransactionState checkLocalTransaction(Message message) {
      boolean isRolledBack = new String((byte[]) message.getPayload()).equals("ROLLBACK");
      return isRolledBack ? RocketMQLocalTransactionState.ROLLBACK : RocketMQLocalTransactionState.COMMIT;
    }
  }

  static Object objects(String topic) throws Exception {
    for (String tag : List.of("open", "paid")) {
      Order order = new Order();
      order.item = tag + " books";
      order.quantity = 2;
      template.syncSendOrderly(topic + ":" + tag, order, "one queue");
    }
    return await("objects", 1);
  }

  static Object sendModes(String topic) throws Exception {
    template.convertAndSend(topic, "sync");
    template.sendOneWay(topic, "one-way");
    template.syncSend(topic, List.of(message("batch-1"), message("batch-2")));
    template.syncSend(topic, message("level"), 30_000, 1);
    template.syncSendDelayTimeSeconds(topic, "timer", 1);
    CompletableFuture<SendResult> answered = new CompletableFuture<>();
    template.asyncSend(topic, "async", new SendCallback() {
      public void onSuccess(SendResult result) {
        answered.complete(result);
      }

      public void onException(Throwable error) {
        answered.completeExceptionally(error);
      }
    });
    answered.get();
    return await("sendModes", 7).stream().sorted().toList();
  }

  static Object orderly(String topic) throws Exception {
    for (int n = 0; n < 5; n++) template.syncSendOrderly(topic, "" + n, "order-17");
    return await("orderly", 5);
  }

  static Object retries(String topic) throws Exception {
    template.syncSend(topic, "flaky");
    return await("retries", 2);
  }

  /** The starter brings client 5.3.2, whose other ways to make a request do not wait for the reply, whatever the broker. */
  static Object requestReply(String topic) throws Exception {
    CompletableFuture<String> reply = new CompletableFuture<>();
    template.sendAndReceive(topic, "ping", new RocketMQLocalRequestCallback<String>() {
      public void onSuccess(String body) {
        reply.complete(body);
      }

      public void onException(Throwable error) {
        reply.completeExceptionally(error);
      }
    }, "one queue", 90_000);
    return reply.get();
  }

  static Object transactions(String topic) throws Exception {
    for (RocketMQLocalTransactionState outcome : RocketMQLocalTransactionState.values()) {
      template.sendMessageInTransaction(topic, message(outcome.name()), outcome);
    }
    return await("transactions", 2).stream().sorted().toList();
  }

  static Object receive(String topic) throws Exception {
    template.syncSend(topic, "pulled");
    Report.until(() -> seenBy("receive").addAll(template.receive(String.class, 200)), () -> "nothing");
    return seenBy("receive");
  }

  public static void main(String[] arguments) throws Exception {
    Report.tuneClients();
    template = new SpringApplicationBuilder(SpringScenarios.class)
        .sources(Orders.class, Texts.class, InOrder.class, FailsOnce.class, Replier.class, Committed.class, Outcomes.class)
        .properties(Map.of(
            "run", ProcessHandle.current().pid(),
            "logging.level.root", "error",
            "spring.main.banner-mode", "off",
            "rocketmq.name-server", arguments[0],
            "rocketmq.producer.group", "spring",
            "rocketmq.producer.send-message-timeout", 30_000,
            "rocketmq.pull-consumer.group", "receive-${run}",
            "rocketmq.pull-consumer.topic", "receive-${run}"))
        .run()
        .getBean(RocketMQTemplate.class);
    Map<String, Report.Scenario> all = new TreeMap<>();
    all.put("objects", SpringScenarios::objects);
    all.put("sendModes", SpringScenarios::sendModes);
    all.put("orderly", SpringScenarios::orderly);
    all.put("retries", SpringScenarios::retries);
    all.put("requestReply", SpringScenarios::requestReply);
    all.put("transactions", SpringScenarios::transactions);
    all.put("receive", SpringScenarios::receive);
    // The listeners' topics are fixed.
    Report.run(all, arguments, "");
  }
}
