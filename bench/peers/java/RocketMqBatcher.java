import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Semaphore;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageQueue;

/**
 * Gathers sends into RocketMQ's batches, with no timer. A batch goes to one queue. Unkeyed batches take the queues in
 * turn. Keyed ones wait for the queue's previous batch, since the broker may reorder requests.
 */
final class RocketMqBatcher implements Load.Connection {
  private static final int UNKEYED_BATCH_MAX = 512;
  /** A request may have 4 MiB. */
  private static final int KEYED_BATCH_MAX = 2048;
  private static final long TIMEOUT_MS = 30_000;

  private final DefaultMQProducer producer;
  private final Settings settings;
  private final Semaphore window;
  private final List<Lane> lanes;
  private final List<Lane> touched = new ArrayList<>();
  private List<Message> unkeyed = new ArrayList<>();
  private int turn;

  RocketMqBatcher(DefaultMQProducer producer, List<MessageQueue> queues, Settings settings, Semaphore window) {
    this.producer = producer;
    this.settings = settings;
    this.window = window;
    lanes = queues.stream().map(Lane::new).toList();
  }

  @Override
  public void send(byte[] body, int key, int number) throws Exception {
    Message message = new Message(settings.topic(), body.clone());
    if (settings.bodies() != null) {
      Settings.headersOf(number).forEach((name, value) -> {
        if (name.equals("tag")) message.setTags(value);
        else if (name.equals("lookup")) message.setKeys(value);
        else message.putUserProperty(name, value);
      });
    }
    if (settings.inFlight() == 1) {
      // The blocking call saves a hop between threads.
      RocketMqDriver.check(producer.send(message, nextQueue()));
      window.release();
    } else if (settings.unary() || (settings.topics() > 1 && key < 0)) {
      // A batch is of one topic, and the messages of many topics must lie interleaved in the log.
      MessageQueue queue = nextQueue();
      message.setTopic(queue.getTopic());
      dispatch(List.of(message), queue, () -> {});
    } else if (key < 0) {
      unkeyed.add(message);
      if (unkeyed.size() == UNKEYED_BATCH_MAX) flush();
    } else {
      Lane lane = lanes.get(key % lanes.size());
      message.setTopic(lane.queue.getTopic());
      if (lane.add(message)) touched.add(lane);
    }
  }

  @Override
  public void flush() throws Exception {
    for (Lane lane : touched) lane.sendNext(false);
    touched.clear();
    if (unkeyed.isEmpty()) return;
    dispatch(unkeyed, nextQueue(), () -> {});
    unkeyed = new ArrayList<>();
  }

  @Override
  public void close() throws InterruptedException {
    RocketMqDriver.shutDown(settings, producer::shutdown);
  }

  private MessageQueue nextQueue() {
    return lanes.get(turn++ % lanes.size()).queue;
  }

  private void dispatch(List<Message> batch, MessageQueue queue, Load.Work then) throws Exception {
    SendCallback callback = new SendCallback() {
      public void onSuccess(SendResult result) {
        RocketMqDriver.check(result);
        window.release(batch.size());
        Load.orFail(then).run();
      }

      public void onException(Throwable error) {
        Load.fail(error);
      }
    };
    if (batch.size() == 1) producer.send(batch.get(0), queue, callback, TIMEOUT_MS);
    else producer.send(batch, queue, callback, TIMEOUT_MS);
  }

  private final class Lane {
    final MessageQueue queue;
    private final List<Message> waiting = new ArrayList<>();
    private boolean busy;

    Lane(MessageQueue queue) {
      this.queue = queue;
    }

    /** Whether the lane now needs a flush. */
    synchronized boolean add(Message message) {
      waiting.add(message);
      return !busy && waiting.size() == 1;
    }

    void sendNext(boolean answered) throws Exception {
      List<Message> batch;
      synchronized (this) {
        if (busy && !answered) return;
        busy = !waiting.isEmpty();
        if (!busy) return;
        List<Message> head = waiting.subList(0, Math.min(waiting.size(), KEYED_BATCH_MAX));
        batch = new ArrayList<>(head);
        head.clear();
      }
      dispatch(batch, queue, () -> sendNext(true));
    }
  }
}
