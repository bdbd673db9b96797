import java.lang.reflect.Field;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Semaphore;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.impl.consumer.DefaultMQPushConsumerImpl;
import org.apache.rocketmq.client.impl.consumer.PullRequest;
import org.apache.rocketmq.client.impl.consumer.RebalancePushImpl;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.common.message.MessageRequestMode;
import org.apache.rocketmq.remoting.protocol.subscription.SubscriptionGroupConfig;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/** RocketMQ's Remoting client. The arguments are the name server's address, the master's, and how many replicas it has. */
public final class RocketMqDriver implements Load.Client {
  private static final int BATCH_MAX = 1024;

  private final String nameServer;
  private final String broker;
  private final DefaultMQAdminExt admin = new DefaultMQAdminExt(30_000);
  private int clients;

  private RocketMqDriver(String nameServer, String broker, int replicas) throws Exception {
    this.nameServer = nameServer;
    this.broker = broker;
    configure(admin).start();
    while (replicas > 0 && admin.getBrokerHAStatus(broker).getHaConnectionInfo().size() < replicas) Thread.sleep(100);
  }

  public static void main(String[] arguments) throws Exception {
    System.setProperty("rocketmq.client.rebalance.minInterval", "10");
    System.setProperty("com.rocketmq.remoting.client.closeSocketIfTimeout", "false");
    Load.serve(new RocketMqDriver(arguments[0], arguments[1], Integer.parseInt(arguments[2])));
  }

  /** Any other status means that the flush or a replica was not waited for. */
  static void check(SendResult result) {
    if (result.getSendStatus() != SendStatus.SEND_OK) Load.fail("A send was answered with " + result.getSendStatus());
  }

  /** A client commits each queue's offset and leaves, and may then wait for seconds for its idle threads. */
  static void shutDown(Settings settings, Load.Work shutdown) throws InterruptedException {
    Load.start(shutdown).join(500 + settings.topics() * settings.queues() / 2);
  }

  /** Clients of one instance name would share a connection. */
  private <T extends ClientConfig> T configure(T client) {
    client.setNamesrvAddr(nameServer);
    client.setInstanceName("client-" + clients++);
    client.setMqClientApiTimeout(30_000);
    if (client instanceof DefaultMQProducer producer) {
      producer.setSendMsgTimeout(30_000);
      // The timer of the client's own batching, which is not used, would wake two threads every 5 ms.
      producer.batchMaxDelayMs(1000);
    }
    return client;
  }

  @Override
  public void createTopic(Settings settings) throws Exception {
    List<TopicConfig> topics = new ArrayList<>();
    for (String name : settings.topicNames()) {
      TopicConfig topic = new TopicConfig(name, settings.queues(), settings.queues());
      topic.getAttributes().put("+message.type", settings.transactions() ? "TRANSACTION" : "NORMAL");
      topics.add(topic);
    }
    admin.createAndUpdateTopicConfigList(broker, topics);
    SubscriptionGroupConfig group = new SubscriptionGroupConfig();
    group.setGroupName(settings.topic());
    admin.createAndUpdateSubscriptionGroupConfig(broker, group);
    if (settings.acknowledgeEach()) {
      admin.setMessageRequestMode(broker, settings.topic(), settings.topic(), MessageRequestMode.POP, 0, 30_000);
    }
    for (; ; Thread.sleep(50)) {
      try {
        admin.examineTopicRouteInfo(topics.get(topics.size() - 1).getTopicName());
        return;
      } catch (MQClientException notRegisteredYet) {
        continue;
      }
    }
  }

  @Override
  public Load.Connection connect(Settings settings, Semaphore window) throws Exception {
    if (settings.transactions()) return connectForTransactions(settings, window);
    DefaultMQProducer producer = configure(new DefaultMQProducer("producers"));
    producer.start();
    List<MessageQueue> queues = new ArrayList<>();
    for (String topic : settings.topicNames()) queues.addAll(producer.fetchPublishMessageQueues(topic));
    // Neighbours in the list are of different topics.
    if (settings.topics() > 1) queues.sort(Comparator.comparingInt(MessageQueue::getQueueId));
    return new RocketMqBatcher(producer, queues, settings, window);
  }

  /** The call blocks, so there is a thread for each transaction in flight. */
  private Load.Connection connectForTransactions(Settings settings, Semaphore window) throws Exception {
    TransactionMQProducer producer = configure(new TransactionMQProducer("transactions"));
    producer.setTransactionListener(new TransactionListener() {
      public LocalTransactionState executeLocalTransaction(Message message, Object argument) {
        return LocalTransactionState.COMMIT_MESSAGE;
      }

      public LocalTransactionState checkLocalTransaction(MessageExt message) {
        return LocalTransactionState.COMMIT_MESSAGE;
      }
    });
    producer.start();
    ExecutorService threads = Executors.newFixedThreadPool(settings.window());
    return new Load.Connection() {
      public void send(byte[] body, int key, int number) {
        Message message = new Message(settings.topic(), body.clone());
        threads.execute(Load.orFail(() -> {
          check(producer.sendMessageInTransaction(message, null));
          window.release();
        }));
      }

      public void close() throws InterruptedException {
        shutDown(settings, producer::shutdown);
        threads.shutdown();
      }
    };
  }

  /** A new consumer waits half a second before its first pull. That is never timed, but would lengthen every round. */
  private static void pullAtOnce(DefaultMQPushConsumerImpl consumer) throws ReflectiveOperationException {
    Field field = DefaultMQPushConsumerImpl.class.getDeclaredField("rebalanceImpl");
    field.setAccessible(true);
    field.set(consumer, new RebalancePushImpl(consumer) {
      @Override
      public void dispatchPullRequest(List<PullRequest> requests, long delayMs) {
        super.dispatchPullRequest(requests, 0);
      }
    });
  }

  @Override
  public Load.Subscription subscribe(Settings settings, Ledger ledger) throws Exception {
    DefaultMQPushConsumer consumer = configure(new DefaultMQPushConsumer(settings.topic()));
    consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
    consumer.setPullBatchSize(BATCH_MAX);
    consumer.setPullBatchSizeInBytes(2 * 1024 * 1024);
    consumer.setConsumeMessageBatchMaxSize(BATCH_MAX);
    // Past these, a queue's pulls pause for 50 ms.
    consumer.setPullThresholdForQueue(65_535);
    consumer.setConsumeConcurrentlyMaxSpan(65_535);
    int threads = Runtime.getRuntime().availableProcessors();
    consumer.setConsumeThreadMin(threads);
    consumer.setConsumeThreadMax(threads);
    consumer.setAwaitTerminationMillisWhenShutdown(5000);
    // The broker then says which topics are popped. A pop returns at most 32 messages.
    consumer.setClientRebalance(!settings.acknowledgeEach());
    consumer.setPopThresholdForQueue(65_535);
    pullAtOnce(consumer.getDefaultMQPushConsumerImpl());
    for (String topic : settings.topicNames()) consumer.subscribe(topic, "*");
    if (settings.keys() > 0) {
      consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
        for (MessageExt message : messages) ledger.receive(message.getBody());
        return ConsumeOrderlyStatus.SUCCESS;
      });
    } else {
      consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
        for (MessageExt message : messages) ledger.receive(message.getBody());
        return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
      });
    }
    consumer.start();
    return new Load.Subscription() {
      /** Offsets and acknowledgements are sent in the background, and the client has no call that waits for them. */
      public void settle() {}

      public void close() throws InterruptedException {
        shutDown(settings, consumer::shutdown);
      }
    };
  }
}
