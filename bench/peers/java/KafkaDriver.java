import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ArrayBlockingQueue;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Semaphore;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.RetriableException;
import org.apache.kafka.common.errors.WakeupException;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Kafka's Java client. The argument is the broker's address. */
public final class KafkaDriver implements Load.Client {
  /** As in Kafka Streams, when it processes exactly once. */
  private static final long COMMIT_INTERVAL_NS = 100_000_000;

  private final String address;
  private final Admin admin;

  private KafkaDriver(String address) {
    this.address = address;
    admin = Admin.create(config());
  }

  public static void main(String[] arguments) throws Exception {
    Load.serve(new KafkaDriver(arguments[0]));
  }

  private Map<String, Object> config() {
    return new HashMap<>(Map.of("bootstrap.servers", address, "send.buffer.bytes", -1, "receive.buffer.bytes", -1));
  }

  private static List<TopicPartition> partitions(Settings settings) {
    return settings.topicNames().stream()
        .flatMap(topic -> IntStream.range(0, settings.queues()).mapToObj(index -> new TopicPartition(topic, index)))
        .toList();
  }

  @Override
  public void createTopic(Settings settings) throws Exception {
    // One request can make at most 10,000 metadata records, and the topic itself is one of them.
    int first = Math.min(settings.queues(), 5000);
    admin.createTopics(settings.topicNames().stream().map(topic -> new NewTopic(topic, first, (short) 1)).toList()).all().get();
    if (first < settings.queues()) {
      var all = NewPartitions.increaseTo(settings.queues());
      admin.createPartitions(Map.of(settings.topic(), all)).all().get();
    }
    if (settings.forwards()) admin.createTopics(List.of(new NewTopic(settings.topic() + "-out", first, (short) 1))).all().get();
    if (settings.acknowledgeEach()) {
      var fromStart = new AlterConfigOp(new ConfigEntry("share.auto.offset.reset", "earliest"), AlterConfigOp.OpType.SET);
      var group = new ConfigResource(ConfigResource.Type.GROUP, settings.topic());
      admin.incrementalAlterConfigs(Map.of(group, List.of(fromStart))).all().get();
    }
    // Each partition answers once its files exist.
    var ends = partitions(settings).stream().collect(Collectors.toMap(partition -> partition, partition -> OffsetSpec.latest()));
    for (; ; Thread.sleep(100)) {
      try {
        admin.listOffsets(ends).all().get();
        return;
      } catch (ExecutionException error) {
        if (!(error.getCause() instanceof RetriableException)) throw error;
      }
    }
  }

  private KafkaProducer<byte[], byte[]> producer(Settings settings, Map<String, Object> more) {
    Map<String, Object> config = config();
    boolean fullLoad = settings.rate() == 0 && settings.inFlight() > 1 && !settings.transactions();
    config.put("linger.ms", fullLoad ? 1 : 0);
    // A batch takes its whole size from the buffer, however little it holds.
    int openBatches = settings.topics() * settings.queues() * (settings.transactions() ? settings.window() : settings.connections());
    config.put("batch.size", 1024 * (openBatches > 1000 ? 4 : openBatches > 8 ? 64 : 1024));
    config.put("buffer.memory", 256L * 1024 * 1024);
    config.put("max.request.size", 4 * 1024 * 1024);
    config.putAll(more);
    var producer = new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer());
    settings.topicNames().forEach(producer::partitionsFor);
    return producer;
  }

  @Override
  public Load.Connection connect(Settings settings, Semaphore window) {
    if (settings.transactions()) return connectForTransactions(settings, window);
    var producer = producer(settings, Map.of());
    byte[][] keys = IntStream.range(0, settings.keys()).mapToObj(key -> ("key-" + key).getBytes()).toArray(byte[][]::new);
    List<String> topics = settings.topicNames();
    Callback acknowledged = (metadata, error) -> {
      if (error != null) Load.fail(error);
      window.release();
    };
    return new Load.Connection() {
      public void send(byte[] body, int key, int number) {
        var record = new ProducerRecord<>(topics.get(number % topics.size()), key < 0 ? null : keys[key], body);
        if (settings.bodies() != null) Settings.headersOf(number).forEach((name, value) -> record.headers().add(name, value.getBytes()));
        producer.send(record, acknowledged);
      }

      public void close() {
        producer.close();
      }
    };
  }

  /** A producer has one transaction at a time, so there is a producer for each that is in flight. */
  private Load.Connection connectForTransactions(Settings settings, Semaphore window) {
    BlockingQueue<KafkaProducer<byte[], byte[]>> idle = new ArrayBlockingQueue<>(settings.window());
    ExecutorService threads = Executors.newFixedThreadPool(settings.window());
    for (int index = 0; index < settings.window(); index++) {
      Map<String, Object> config = Map.of("transactional.id", settings.topic() + index, "retry.backoff.ms", 5);
      window.acquireUninterruptibly();
      threads.execute(() -> {
        var producer = producer(settings, config);
        producer.initTransactions();
        idle.add(producer);
        window.release();
      });
    }
    window.acquireUninterruptibly(settings.window());
    window.release(settings.window());
    return new Load.Connection() {
      public void send(byte[] body, int key, int number) {
        var record = new ProducerRecord<byte[], byte[]>(settings.topic(), body.clone());
        threads.execute(() -> {
          var producer = idle.remove();
          producer.beginTransaction();
          producer.send(record);
          producer.commitTransaction();
          idle.add(producer);
          window.release();
        });
      }

      public void close() {
        new ArrayList<>(idle).forEach(KafkaProducer::close);
        threads.shutdown();
      }
    };
  }

  @Override
  public Load.Subscription subscribe(Settings settings, Ledger ledger) {
    Map<String, Object> config = config();
    config.put("group.id", settings.topic());
    config.put("max.poll.records", 8192);
    if (settings.acknowledgeEach()) return subscribeToShare(config, settings, ledger);
    config.put("auto.offset.reset", "earliest");
    if (settings.forwards()) return forwardInTransactions(config, settings, ledger);
    if (settings.transactions()) config.put("isolation.level", "read_committed");
    var consumer = new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer());
    consumer.assign(partitions(settings));
    Thread polling = Load.start(() -> {
      try {
        while (true) for (var record : consumer.poll(Duration.ofSeconds(1))) ledger.receive(record.value());
      } catch (WakeupException stopped) {
        consumer.commitSync();
      }
    });
    return new Load.Subscription() {
      public void settle() throws InterruptedException {
        consumer.wakeup();
        polling.join();
      }

      public void close() {
        consumer.close(CloseOptions.timeout(Duration.ZERO));
      }
    };
  }

  /** Consume, transform, produce: each transaction has the messages that were sent on, and the offsets of their inputs. */
  private Load.Subscription forwardInTransactions(Map<String, Object> config, Settings settings, Ledger ledger) {
    config.put("isolation.level", "read_committed");
    config.put("enable.auto.commit", false);
    String output = settings.topic() + "-out";
    var producer = producer(settings, Map.of("transactional.id", output, "retry.backoff.ms", 5));
    producer.partitionsFor(output);
    producer.initTransactions();
    var consumer = new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer());
    consumer.assign(partitions(settings));
    Thread polling = Load.start(() -> {
      while (ledger.backlogLeft > 0) {
        Map<TopicPartition, OffsetAndMetadata> offsets = new HashMap<>();
        producer.beginTransaction();
        for (long dueNs = System.nanoTime() + COMMIT_INTERVAL_NS; ledger.backlogLeft > 0 && System.nanoTime() < dueNs; ) {
          var records = consumer.poll(Duration.ofMillis(100));
          for (var record : records) {
            ledger.receive(record.value());
            producer.send(new ProducerRecord<>(output, onwardKey(record.key()), record.value()));
          }
          offsets.putAll(records.nextOffsets());
        }
        producer.sendOffsetsToTransaction(offsets, consumer.groupMetadata());
        producer.commitTransaction();
      }
    });
    return new Load.Subscription() {
      public void settle() throws InterruptedException {
        polling.join();
      }

      public void close() {
        producer.close();
        consumer.close(CloseOptions.timeout(Duration.ZERO));
      }
    };
  }

  private static byte[] onwardKey(byte[] key) {
    if (key == null) return null;
    byte[] onward = Arrays.copyOf(key, key.length + 1);
    onward[key.length] = '+';
    return onward;
  }

  /** A share group. Each poll carries the acknowledgements of the one before. */
  private Load.Subscription subscribeToShare(Map<String, Object> config, Settings settings, Ledger ledger) {
    config.put("share.acknowledgement.mode", "explicit");
    var consumer = new KafkaShareConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer());
    consumer.subscribe(settings.topicNames());
    Thread polling = Load.start(() -> {
      while (ledger.backlogLeft > 0) {
        for (var record : consumer.poll(Duration.ofSeconds(1))) {
          ledger.receive(record.value());
          consumer.acknowledge(record);
        }
      }
      consumer.commitSync().values().forEach(error -> error.ifPresent(Load::fail));
    });
    return new Load.Subscription() {
      public void settle() throws InterruptedException {
        polling.join();
      }

      public void close() {
        consumer.close();
      }
    };
  }
}
