import gantry.v1.*;
import io.grpc.*;
import java.util.*;
import java.util.concurrent.*;

/** Runs the handler for each message, `concurrency` at a time. An exception from it is a failed attempt. */
record Consuming(ConsumerGrpc.ConsumerBlockingStub stub, java.util.function.Consumer<ReceivedMessage> handler) {
  /** After `stop`, it finishes the messages that it has been sent, and returns. */
  void run(CompletableFuture<?> stop, PullRequest.Builder request) throws InterruptedException {
    var done = new LinkedBlockingQueue<String>();
    new ForkJoinPool(1).submit(() -> acknowledge(done)); // Its thread does not keep the program alive.
    for (; !stop.isDone(); Thread.sleep(stop.isDone() ? 0 : 1000)) {
      var pool = Executors.newFixedThreadPool(request.getConcurrency());
      var waiting = ConcurrentHashMap.<String>newKeySet();
      try {
        stub.pull(request.build()).forEachRemaining(response -> {
          request.setMustExist(true); // A reconnect must not bring a deleted group back.
          var leave = ReleaseRequest.newBuilder().addAllMembers(response.getMembersList()).setEndPull(true);
          if (response.getMembersCount() > 0) stop.thenRun(() -> Connection.settle(() -> stub.release(leave.build())));
          response.getWithdrawnLeasesList().forEach(waiting::remove);
          for (var message : response.getMessagesList()) {
            waiting.add(message.getLease());
            pool.execute(() -> process(message, waiting, done));
          }
        });
      } catch (StatusRuntimeException error) {
        if (!Connection.PASSING.contains(error.getStatus().getCode())) throw error;
        System.err.println("reconnecting: " + error.getMessage());
      } finally {
        waiting.clear(); // Their leases ended with the stream.
        pool.shutdown();
        pool.awaitTermination(1, TimeUnit.DAYS); // The next pull may bring the same order keys.
      }
    }
  }

  private void process(ReceivedMessage message, Set<String> waiting, Queue<String> done) {
    if (!waiting.remove(message.getLease())) return;
    try {
      handler.accept(message);
      done.add(message.getLease());
    } catch (Throwable error) {
      var nack = NackRequest.newBuilder().addLeases(message.getLease()).setError("%.1000s".formatted(error));
      Connection.settle(() -> stub.nack(nack.build()));
    }
  }

  /** All that finished during the last call goes in the next one. */
  private Void acknowledge(BlockingQueue<String> done) throws InterruptedException {
    while (true) {
      var leases = new ArrayList<>(List.of(done.take()));
      done.drainTo(leases);
      Connection.settle(() -> stub.ack(AckRequest.newBuilder().addAllLeases(leases).build()));
    }
  }
}
