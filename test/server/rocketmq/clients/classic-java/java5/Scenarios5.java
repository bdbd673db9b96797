import java.lang.reflect.Field;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.impl.consumer.DefaultMQPushConsumerImpl;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.compression.CompressionType;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageRequestMode;

/** The scenarios of both versions, and those that need 5.x. The argument is a name server's address. */
@SuppressWarnings("deprecation")
public final class Scenarios5 {
  static Object timers(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    Inbox inbox = Clients.listen(Clients.subscriber(topic));
    long beforeMs = System.currentTimeMillis();
    List<Message> messages = List.of("seconds", "milliseconds", "moment", "never").stream().map(body -> Clients.message(topic, body)).toList();
    messages.get(0).setDelayTimeSec(3);
    messages.get(1).setDelayTimeMs(3000);
    messages.get(2).setDeliverTimeMs(beforeMs + 3000);
    messages.get(3).setDelayTimeSec(3600);
    for (Message message : messages) Clients.producer.send(message);
    inbox.await(1);
    // RocketMQ rounds a timer down to a second.
    boolean waited = System.currentTimeMillis() - beforeMs >= 2000;
    return Map.of("bodies", inbox.await(3).sorted(), "waited", waited);
  }

  static Object recall(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    Message message = Clients.message(topic, "recalled");
    message.setDelayTimeSec(3600);
    SendResult sent = Clients.producer.send(message);
    return Map.of("sameId", Clients.producer.recallMessage(topic, sent.getRecallHandle()).equals(sent.getMsgId()));
  }

  static Object codecs(String topic) throws Exception {
    Clients.createTopic(topic, 1);
    Inbox inbox = Clients.listen(Clients.subscriber(topic));
    Map<String, Object> saw = new TreeMap<>();
    for (CompressionType codec : List.of(CompressionType.LZ4, CompressionType.ZSTD)) {
      DefaultMQProducer producer = Clients.configure(new DefaultMQProducer(topic + codec, Clients.SIGNER));
      producer.setCompressType(codec);
      producer.start();
      String body = codec.name().repeat(5000);
      int code = Clients.codeOf(() -> producer.send(Clients.message(topic, body)));
      if (code == 0) inbox.await(body);
      saw.put(codec.name(), code);
    }
    return saw;
  }

  static Object pop(String topic) throws Exception {
    Clients.createTopic(topic, 4);
    // RocketMQ pops only once it has been told to.
    Clients.admin.setMessageRequestMode(Clients.broker(), topic, topic, MessageRequestMode.POP, 0, Clients.TIMEOUT_MS);
    for (String body : List.of("a", "b", "c", "flaky")) Clients.send(topic, body);
    DefaultMQPushConsumer consumer = Clients.subscriber(topic);
    consumer.setClientRebalance(false);
    // The wait before a retry, in seconds, which is otherwise 30.
    Field delays = DefaultMQPushConsumerImpl.class.getDeclaredField("popDelayLevel");
    delays.setAccessible(true);
    ((int[]) delays.get(consumer.getDefaultMQPushConsumerImpl()))[1] = 1;
    Inbox inbox = Clients.listen(consumer, got -> !Inbox.text(got).equals("flaky") || got.getReconsumeTimes() > 0);
    inbox.await(4).awaitRetry("flaky", 1);
    return Map.of(
        "bodies", inbox.sorted(),
        "popped", inbox.messages.stream().allMatch(got -> got.getProperty("POP_CK") != null),
        "sameTopic", inbox.messages.stream().allMatch(got -> got.getTopic().equals(topic)));
  }

  /** This kind of namespace belongs to a connection. */
  static Object namespacesV2(String topic) throws Exception {
    return Consuming.inNamespaces(topic, namespace -> client -> {
      client.setNamespaceV2(namespace);
      client.setInstanceName(Report.topicOf(namespace));
    });
  }

  public static void main(String[] arguments) throws Exception {
    Clients.start(arguments[0]);
    Map<String, Report.Scenario> all = Scenarios.all();
    all.put("timers", Scenarios5::timers);
    all.put("recall", Scenarios5::recall);
    all.put("codecs", Scenarios5::codecs);
    all.put("pop", Scenarios5::pop);
    all.put("namespacesV2", Scenarios5::namespacesV2);
    Report.run(all, arguments, "-again");
  }
}
