import com.google.protobuf.ByteString;
import gantry.v1.*;
import java.util.concurrent.*;
import java.util.concurrent.locks.LockSupport;

/** Sends, runs a transaction, and consumes until it is stopped. */
public class Shop {
  static void bill(ReceivedMessage message) {
    if (message.getBody().isEmpty()) throw new IllegalArgumentException("the order is empty");
    System.out.println("received " + message.getBody().toStringUtf8());
    LockSupport.parkNanos(TimeUnit.SECONDS.toNanos(1)); // Stands for your work.
  }

  static SendRequest.Builder order(String body) {
    var message = Message.newBuilder().setBody(ByteString.copyFromUtf8(body)).setOrderKey("order-17");
    return SendRequest.newBuilder().setTopic("orders").addMessages(message);
  }

  public static void main(String[] args) throws Exception {
    var channel = Connection.connect();

    var producer = new Producing(ProducerGrpc.newBlockingStub(channel));
    new ForkJoinPool(1).submit(() -> producer.answerCheckBacks("checkout"));
    producer.send(order("placed"));
    var half = producer.send(order("paid").setTransaction(TransactionOptions.newBuilder().setGroup("checkout")));
    producer.endTransaction(half.get(0).getId(), Outcome.OUTCOME_COMMIT);

    // At a signal, the JVM exits as soon as its hooks have returned.
    var stop = new CompletableFuture<Void>();
    var stopped = new CompletableFuture<Void>();
    Runtime.getRuntime().addShutdownHook(new Thread(() -> {
      stop.complete(null);
      stopped.join();
    }));
    var request = PullRequest.newBuilder().setTopic("orders").setGroup("billing");
    try {
      new Consuming(ConsumerGrpc.newBlockingStub(channel), Shop::bill)
          .run(stop, request.setConcurrency(32).setMaxMessages(8192).setRenewLeases(true));
    } finally {
      stopped.complete(null);
    }
  }
}
