import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.Stream;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.Producer;

/** RocketMQ's gRPC client. The argument is the endpoint, whose topics and groups exist already. */
public final class RocketMqGrpcDriver implements Load.Client {
  private static final int RECEIVERS = 8;
  /** The most that RocketMQ hands out in one call. */
  private static final int BATCH_MAX = 32;
  private static final Duration TIMEOUT = Duration.ofSeconds(30);

  private final ClientServiceProvider provider = ClientServiceProvider.loadService();
  private final ClientConfiguration configuration;
  private SimpleConsumer consumer;

  private RocketMqGrpcDriver(String endpoint) {
    configuration = ClientConfiguration.newBuilder().setEndpoints(endpoint).enableSsl(false).setRequestTimeout(TIMEOUT).build();
  }

  public static void main(String[] arguments) throws Exception {
    Load.serve(new RocketMqGrpcDriver(arguments[0]));
  }

  @Override
  public void createTopic(Settings settings) {}

  private static void release(Semaphore window, CompletableFuture<?> call) {
    call.whenComplete((result, error) -> {
      if (error != null) Load.fail(error);
      window.release();
    });
  }

  @Override
  public Load.Connection connect(Settings settings, Semaphore window) throws Exception {
    Producer producer = provider.newProducerBuilder().setClientConfiguration(configuration).setTopics(settings.topic()).build();
    consumer = provider.newSimpleConsumerBuilder()
        .setClientConfiguration(configuration)
        .setConsumerGroup(settings.topic())
        .setSubscriptionExpressions(Map.of(settings.topic(), FilterExpression.SUB_ALL))
        .setAwaitDuration(Duration.ofSeconds(5))
        .build();
    return new Load.Connection() {
      public void send(byte[] body, int key, int number) {
        release(window, producer.sendAsync(provider.newMessageBuilder().setTopic(settings.topic()).setBody(body.clone()).build()));
      }

      public void close() throws Exception {
        producer.close();
        consumer.close();
      }
    };
  }

  /** Drains the backlog. It never asks for more than is left, so that no long poll stays behind to take the next one's. */
  @Override
  public Load.Subscription subscribe(Settings settings, Ledger ledger) {
    AtomicInteger unclaimed = new AtomicInteger(ledger.backlogLeft);
    int acknowledgementsMax = Math.max(settings.inFlight(), RECEIVERS * BATCH_MAX);
    Semaphore window = new Semaphore(acknowledgementsMax);
    List<Thread> receivers = Stream.generate(() -> Load.start(() -> {
      for (int claim; (claim = Math.min(BATCH_MAX, unclaimed.getAndUpdate(left -> Math.max(0, left - BATCH_MAX)))) > 0; ) {
        List<MessageView> messages = consumer.receive(claim, TIMEOUT);
        unclaimed.addAndGet(claim - messages.size());
        for (MessageView message : messages) {
          byte[] body = new byte[message.getBody().remaining()];
          message.getBody().get(body);
          ledger.receive(body);
          window.acquire();
          release(window, consumer.ackAsync(message));
        }
      }
    })).limit(RECEIVERS).toList();
    return new Load.Subscription() {
      public void settle() throws InterruptedException {
        for (Thread receiver : receivers) receiver.join();
        window.acquire(acknowledgementsMax);
      }

      public void close() {}
    };
  }
}
