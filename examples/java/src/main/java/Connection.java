import com.google.gson.Gson;
import com.google.gson.reflect.TypeToken;
import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import io.grpc.Status.Code;
import io.grpc.StatusRuntimeException;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;

class Connection {
  /** A call that fails with one of these is worth repeating. A proxy's reset shows as INTERNAL. */
  static final Set<Code> PASSING =
      Set.of(Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED, Code.INTERNAL, Code.DEADLINE_EXCEEDED);

  /** Returns a channel that retries unary calls. */
  static ManagedChannel connect() throws IOException {
    var serviceConfig = Files.readString(Path.of("../service-config.json"));
    return ManagedChannelBuilder.forTarget(System.getenv().getOrDefault("GANTRY_SERVER", "127.0.0.1:7440"))
        .usePlaintext()
        .defaultServiceConfig(new Gson().fromJson(serviceConfig, new TypeToken<Map<String, ?>>() {}))
        .perRpcBufferLimit(5 << 20) // A larger request is not retried.
        .keepAliveTime(10, TimeUnit.SECONDS) // Keepalive notices a connection that has gone silent.
        .build();
  }

  /** Goes on repeating a failed call in the background, since the broker renews a lease until it is settled. */
  static void settle(Runnable call) {
    try {
      call.run();
    } catch (StatusRuntimeException error) {
      System.err.println("could not settle: " + error.getMessage());
      if (PASSING.contains(error.getStatus().getCode())) {
        CompletableFuture.delayedExecutor(1, TimeUnit.SECONDS).execute(() -> settle(call));
      }
    }
  }
}
