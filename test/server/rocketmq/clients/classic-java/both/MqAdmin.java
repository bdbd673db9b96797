import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Scanner;
import org.apache.rocketmq.tools.command.MQAdminStartup;

/** Runs each line of its input as a command of mqadmin, which spares a JVM for each. The argument is a name server's address. */
public final class MqAdmin {
  public static void main(String[] arguments) throws Exception {
    // 4.9 does not start without this file of a RocketMQ installation.
    Path home = Path.of(System.getProperty("user.home"));
    Files.writeString(Files.createDirectories(home.resolve("conf")).resolve("logback_tools.xml"), "<configuration/>");
    System.setProperty("rocketmq.home.dir", home.toString());
    Report.tuneClients();
    System.setErr(System.out);
    for (Scanner input = new Scanner(System.in); input.hasNextLine(); ) {
      MQAdminStartup.main0((input.nextLine() + " -n " + arguments[0]).split(" "), Clients.SIGNER);
      System.out.println("\n-- done");
    }
    Runtime.getRuntime().halt(0);
  }
}
