import com.google.protobuf.ByteString;
import gantry.v1.*;
import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.AtomicInteger;

/** Takes the place of the Java example's Shop. main.ts explains the arguments. */
public class Load {
  public static void main(String[] args) throws Exception {
    var topic = args[0];
    var numbers = Arrays.stream(args).skip(1).mapToInt(Integer::parseInt).toArray();
    int senders = numbers[0], batches = numbers[1], batchSize = numbers[2], rounds = numbers[4], orderKeys = numbers[5];
    var body = ByteString.copyFrom(new byte[numbers[3]]);
    var channel = Connection.connect();
    var producer = new Producing(ProducerGrpc.newBlockingStub(channel));
    Callable<Object> sendBatch = () -> {
      var request = SendRequest.newBuilder().setTopic(topic);
      for (int index = 0; index < batchSize; index++) {
        var message = Message.newBuilder().setBody(body);
        if (orderKeys > 0) {
          message.setOrderKey("" + ThreadLocalRandom.current().nextInt(orderKeys));
          message.setIdempotencyKey(UUID.randomUUID().toString());
        }
        request.addMessages(message);
      }
      return producer.send(request).size();
    };
    var pool = Executors.newFixedThreadPool(senders);
    for (int round = 0; round < rounds; round++) {
      System.out.println("start");
      for (var result : pool.invokeAll(Collections.nCopies(senders * batches, sendBatch))) result.get();
      System.out.println("sent");

      var stop = new CompletableFuture<Void>();
      var handled = new AtomicInteger();
      var request = PullRequest.newBuilder().setTopic(topic).setGroup("bench");
      new Consuming(ConsumerGrpc.newBlockingStub(channel), message -> {
        if (handled.incrementAndGet() == senders * batches * batchSize) stop.complete(null);
      }).run(stop, request.setConcurrency(32).setMaxMessages(8192).setRenewLeases(true));
      System.out.println("consumed");
    }
    Thread.sleep(3_600_000);
  }
}
