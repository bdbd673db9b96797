import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.rocketmq.client.apis.*;
import org.apache.rocketmq.client.apis.consumer.*;
import org.apache.rocketmq.client.apis.message.*;
import org.apache.rocketmq.client.apis.producer.*;
import org.apache.rocketmq.shaded.com.google.gson.Gson;

/** Runs the commands of ../../driver.ts with the official Java client. */
public class Driver {
  static class Command {
    int call, max, invisibleS, timeoutS;
    long deliverAtMs;
    boolean sql, transaction;
    String command, client, kind, endpoints, namespace, key, secret, topic, group, filter, body, tag, id, recallHandle;
    String[] keys;
    Map<String, String> properties;
  }

  static final Gson JSON = new Gson();
  static final ClientServiceProvider PROVIDER = ClientServiceProvider.loadService();
  static final Map<String, AutoCloseable> clients = new ConcurrentHashMap<>();
  static final Map<String, Transaction> transactions = new ConcurrentHashMap<>();
  static final Map<String, MessageView> received = new ConcurrentHashMap<>();

  static void emit(Map<String, Object> line) {
    System.out.println(JSON.toJson(line));
  }

  static Map<String, Object> view(MessageView message) {
    return Map.of(
        "id", message.getMessageId().toString(),
        "topic", message.getTopic(),
        "body", StandardCharsets.UTF_8.decode(message.getBody()).toString(),
        "tag", message.getTag().orElse(""),
        "keys", message.getKeys(),
        "group", message.getMessageGroup().orElse(""),
        "properties", message.getProperties(),
        "attempt", message.getDeliveryAttempt());
  }

  /** TLS stays on, as it is by default. */
  static AutoCloseable open(Command c) throws ClientException {
    ClientConfigurationBuilder builder =
        ClientConfiguration.newBuilder().setEndpoints(c.endpoints).setRequestTimeout(Duration.ofSeconds(c.timeoutS));
    builder.setNamespace(c.namespace);
    if (!c.key.isEmpty()) builder.setCredentialProvider(new StaticSessionCredentialsProvider(c.key, c.secret));
    ClientConfiguration configuration = builder.build();
    Map<String, FilterExpression> subscription =
        Map.of(c.topic, new FilterExpression(c.filter, c.sql ? FilterExpressionType.SQL92 : FilterExpressionType.TAG));
    TransactionChecker checker = message -> {
      emit(Map.of("client", c.client, "message", view(message)));
      boolean commits = "commit".equals(message.getProperties().get("outcome"));
      return commits ? TransactionResolution.COMMIT : TransactionResolution.ROLLBACK;
    };
    MessageListener listener = message -> {
      emit(Map.of("client", c.client, "message", view(message)));
      int failures = Integer.parseInt(message.getProperties().getOrDefault("failures", "0"));
      return message.getDeliveryAttempt() <= failures ? ConsumeResult.FAILURE : ConsumeResult.SUCCESS;
    };
    return switch (c.kind) {
      case "producer" -> PROVIDER.newProducerBuilder().setClientConfiguration(configuration)
          .setTopics(c.topic).setTransactionChecker(checker).build();
      case "simple" -> PROVIDER.newSimpleConsumerBuilder().setClientConfiguration(configuration)
          .setConsumerGroup(c.group).setSubscriptionExpressions(subscription)
          .setAwaitDuration(Duration.ofSeconds(1)).build();
      default -> PROVIDER.newPushConsumerBuilder().setClientConfiguration(configuration)
          .setConsumerGroup(c.group).setSubscriptionExpressions(subscription).setMessageListener(listener).build();
    };
  }

  static Object send(Producer producer, Command c) throws ClientException {
    MessageBuilder message =
        PROVIDER.newMessageBuilder().setTopic(c.topic).setBody(c.body.getBytes(StandardCharsets.UTF_8)).setKeys(c.keys);
    if (!c.tag.isEmpty()) message.setTag(c.tag);
    if (!c.group.isEmpty()) message.setMessageGroup(c.group);
    if (c.deliverAtMs > 0) message.setDeliveryTimestamp(c.deliverAtMs);
    c.properties.forEach(message::addProperty);
    Transaction transaction = c.transaction ? producer.beginTransaction() : null;
    SendReceipt receipt = c.transaction ? producer.send(message.build(), transaction) : producer.send(message.build());
    String id = receipt.getMessageId().toString();
    if (c.transaction) transactions.put(id, transaction);
    return Map.of("id", id, "recallHandle", receipt.getRecallHandle());
  }

  static Object receive(SimpleConsumer consumer, Command c) throws ClientException {
    List<Object> views = new ArrayList<>();
    for (MessageView message : consumer.receive(c.max, Duration.ofSeconds(c.invisibleS))) {
      received.put(c.client + message.getMessageId(), message);
      views.add(view(message));
    }
    return views;
  }

  static Object run(Command c) throws Exception {
    AutoCloseable client = clients.get(c.client);
    MessageView message = received.get(c.client + c.id);
    switch (c.command) {
      case "send": return send((Producer) client, c);
      case "receive": return receive((SimpleConsumer) client, c);
      case "recall": return ((Producer) client).recallMessage(c.topic, c.recallHandle).getMessageId().toString();
      case "open": clients.put(c.client, open(c)); break;
      case "commit": transactions.get(c.id).commit(); break;
      case "rollback": transactions.get(c.id).rollback(); break;
      case "ack": ((SimpleConsumer) client).ack(message); break;
      case "change": ((SimpleConsumer) client).changeInvisibleDuration(message, Duration.ofSeconds(c.invisibleS)); break;
      default: client.close();
    }
    return "";
  }

  public static void main(String[] arguments) throws Exception {
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = input.readLine()) != null; ) {
      Command c = JSON.fromJson(line, Command.class);
      new Thread(() -> {
        try {
          emit(Map.of("call", c.call, "result", run(c)));
        } catch (Throwable error) {
          StringBuilder text = new StringBuilder();
          for (Throwable cause = error; cause != null; cause = cause.getCause()) text.append(cause).append(' ');
          emit(Map.of("call", c.call, "error", text.toString()));
        }
      }).start();
    }
    Runtime.getRuntime().halt(0);
  }
}
