import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.BooleanSupplier;
import java.util.stream.Stream;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.StaticSessionCredentialsProvider;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.FilterExpressionType;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.Producer;
import org.apache.rocketmq.client.apis.producer.TransactionResolution;

/** RocketMQ's gRPC client, for the jobs of bench/features/features.ts. It makes a call for each message. */
public final class GatewayJobs {
  private static final int CALLERS = 64, RECEIVERS = 8, RECEIVE_MAX = 32;
  private static final Duration TIMEOUT = Duration.ofSeconds(30);
  private static final ClientServiceProvider PROVIDER = ClientServiceProvider.loadService();

  private final Map<String, String> job;
  private final AtomicInteger begun = new AtomicInteger(), done = new AtomicInteger();

  private GatewayJobs(Map<String, String> job) {
    this.job = job;
  }

  public static void main(String[] arguments) throws Exception {
    Thread.setDefaultUncaughtExceptionHandler((thread, error) -> Load.fail(error));
    boolean isSecure = arguments.length > 1;
    var builder = ClientConfiguration.newBuilder().setEndpoints(arguments[0]).enableSsl(isSecure).setRequestTimeout(TIMEOUT);
    if (isSecure) builder.setCredentialProvider(new StaticSessionCredentialsProvider(arguments[1], arguments[2]));
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
    for (String line; (line = input.readLine()) != null; ) {
      GatewayJobs jobs = new GatewayJobs(Settings.fieldsOf(line.split(" ")));
      if (jobs.job.get("operation").equals("consume")) jobs.consume(builder.build());
      else jobs.send(builder.build());
    }
    Runtime.getRuntime().halt(0);
  }

  /** Runs `call` on each thread until the job is over, and prints the answer. `call` moves at most `step` messages. */
  private void repeat(int threads, int step, Load.Work call) throws InterruptedException {
    long startNs = System.nanoTime(), endNs = startNs + Long.parseLong(job.get("ms")) * 1_000_000;
    int count = Integer.parseInt(job.get("count"));
    BooleanSupplier goesOn = () -> (done.get() == 0 || System.nanoTime() < endNs) && begun.addAndGet(step) <= count;
    List<Thread> all = Stream.generate(() -> Load.start(() -> {
      while (goesOn.getAsBoolean()) call.run();
    })).limit(threads).toList();
    for (Thread thread : all) thread.join();
    System.out.printf("{\"messages\":%d,\"seconds\":%s}%n", done.get(), (System.nanoTime() - startNs) / 1e9);
  }

  private void send(ClientConfiguration configuration) throws Exception {
    String topic = job.get("topic");
    byte[] body = new byte[Integer.parseInt(job.get("bodyBytes"))];
    var builder = PROVIDER.newProducerBuilder().setClientConfiguration(configuration).setTopics(topic);
    Producer producer = builder.setTransactionChecker(message -> TransactionResolution.COMMIT).build();
    repeat(CALLERS, 1, () -> {
      var message = PROVIDER.newMessageBuilder().setTopic(topic).setBody(body);
      if (job.get("field").equals("orderKey")) message.setMessageGroup("key-" + begun.get() % 10_000);
      if (job.get("field").equals("delay")) message.setDeliveryTimestamp(System.currentTimeMillis() + 3_600_000);
      switch (job.get("operation")) {
        case "transaction" -> {
          var transaction = producer.beginTransaction();
          producer.send(message.build(), transaction);
          transaction.commit();
        }
        case "cancel" -> producer.recallMessage(topic, producer.send(message.build()).getRecallHandle());
        default -> producer.send(message.build());
      }
      done.incrementAndGet();
    });
    producer.close();
  }

  private void consume(ClientConfiguration configuration) throws Exception {
    boolean isFiltered = job.containsKey("filtered");
    var filter = isFiltered ? new FilterExpression("half = 'a'", FilterExpressionType.SQL92) : FilterExpression.SUB_ALL;
    SimpleConsumer consumer = PROVIDER.newSimpleConsumerBuilder()
        .setClientConfiguration(configuration)
        .setConsumerGroup(job.get("group"))
        .setSubscriptionExpressions(Map.of(job.get("topic"), filter))
        .setAwaitDuration(Duration.ofSeconds(5))
        .build();
    repeat(RECEIVERS, RECEIVE_MAX, () -> {
      List<MessageView> messages = consumer.receive(RECEIVE_MAX, TIMEOUT);
      messages.stream().map(consumer::ackAsync).toList().forEach(CompletableFuture::join);
      done.addAndGet(messages.size());
    });
    consumer.close();
  }
}
