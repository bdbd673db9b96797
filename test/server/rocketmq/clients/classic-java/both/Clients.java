import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Comparator;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.function.Predicate;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.common.ClientErrorCode;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.remoting.RPCHook;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/** Makes clients. They sign if ACCESS_KEY and SECRET_KEY are set, and use TLS if TLS is. */
public final class Clients {
  static final int TIMEOUT_MS = 30_000;
  static final RPCHook SIGNER = System.getenv("ACCESS_KEY") == null ? null : signer(System.getenv("SECRET_KEY"));

  static String nameServer;
  static DefaultMQProducer producer;
  static DefaultMQAdminExt admin;

  static RPCHook signer(String secret) {
    return new AclClientRPCHook(new SessionCredentials(System.getenv("ACCESS_KEY"), secret));
  }

  static void start(String address) throws Exception {
    Report.tuneClients();
    nameServer = address;
    producer = configure(new DefaultMQProducer("producers", SIGNER));
    producer.start();
    admin = configure(new DefaultMQAdminExt(SIGNER, TIMEOUT_MS));
    admin.start();
    // Threads that all make the first connection wait for each other, and give up after 3 s.
    Report.until(() -> broker() != null, () -> "no connection");
  }

  /** Clients with one instance name share a connection and their threads. */
  static <T extends ClientConfig> T configure(T client) {
    client.setNamesrvAddr(nameServer);
    client.setInstanceName(Report.topicOf("first"));
    client.setUseTLS(System.getenv("TLS") != null);
    client.setMqClientApiTimeout(TIMEOUT_MS);
    client.setPollNameServerInterval(10_000);
    client.setHeartbeatBrokerInterval(5000);
    client.setPersistConsumerOffsetInterval(2000);
    if (client instanceof DefaultMQProducer sender) sender.setSendMsgTimeout(TIMEOUT_MS);
    return client;
  }

  static String broker() throws Exception {
    return admin.examineBrokerClusterInfo().getBrokerAddrTable().values().iterator().next().selectBrokerAddr();
  }

  /** Returns its queues, in order. */
  static List<MessageQueue> createTopic(String topic, int queues) throws Exception {
    admin.createAndUpdateTopicConfig(broker(), new TopicConfig(topic, queues, queues, 6));
    Report.until(() -> admin.examineTopicRouteInfo(topic) != null, () -> "no route");
    return producer.fetchPublishMessageQueues(topic).stream().sorted(Comparator.comparingInt(MessageQueue::getQueueId)).toList();
  }

  static Message message(String topic, String body) {
    return new Message(topic, body.getBytes(UTF_8));
  }

  static SendResult send(String topic, String body) throws Exception {
    return producer.send(message(topic, body));
  }

  /** Not yet subscribed or started. It has one thread, so it handles a queue's messages in order. */
  static DefaultMQPushConsumer consumer(String group) {
    DefaultMQPushConsumer consumer = configure(new DefaultMQPushConsumer(group, SIGNER, new AllocateMessageQueueAveragely()));
    consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
    consumer.setConsumeThreadMin(1);
    consumer.setConsumeThreadMax(1);
    consumer.setAwaitTerminationMillisWhenShutdown(TIMEOUT_MS);
    return consumer;
  }

  /** Subscribed to every message of the topic, in a group of the same name. */
  static DefaultMQPushConsumer subscriber(String topic) throws MQClientException {
    DefaultMQPushConsumer consumer = consumer(topic);
    consumer.subscribe(topic, "*");
    return consumer;
  }

  /** Another member of that group, as if in another process. */
  static DefaultMQPushConsumer secondSubscriber(String topic) throws MQClientException {
    DefaultMQPushConsumer consumer = subscriber(topic);
    consumer.setInstanceName(Report.topicOf("second"));
    return consumer;
  }

  /** Starts the consumer. A message that does not succeed comes back after a second. */
  static Inbox listen(DefaultMQPushConsumer consumer, Predicate<MessageExt> succeeds) throws MQClientException {
    Inbox inbox = new Inbox();
    consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
      inbox.messages.add(messages.get(0));
      context.setDelayLevelWhenNextConsume(1);
      return succeeds.test(messages.get(0)) ? ConsumeConcurrentlyStatus.CONSUME_SUCCESS : ConsumeConcurrentlyStatus.RECONSUME_LATER;
    });
    consumer.start();
    return inbox;
  }

  static Inbox listen(DefaultMQPushConsumer consumer) throws MQClientException {
    return listen(consumer, message -> true);
  }

  /** Waits until the broker has that many messages as committed by the topic's group. */
  static void awaitCommitted(String topic, long count) throws InterruptedException {
    Report.until(() -> {
      var queues = admin.examineConsumeStats(topic, topic).getOffsetTable().values();
      return queues.stream().mapToLong(queue -> queue.getConsumerOffset()).sum() == count;
    }, () -> "a commit short of " + count);
  }

  /** The response code with which the call fails, or 0. */
  static int codeOf(Callable<?> call) throws Exception {
    try {
      call.call();
      return 0;
    } catch (MQBrokerException error) {
      return error.getResponseCode();
    } catch (MQClientException error) {
      if (error.getResponseCode() == ClientErrorCode.NOT_FOUND_TOPIC_EXCEPTION) throw error;
      return error.getCause() instanceof MQClientException cause ? cause.getResponseCode() : error.getResponseCode();
    }
  }
}
