import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Scanner;
import org.apache.rocketmq.tools.command.MQAdminStartup;

/** Runs each line of its input as a command of mqadmin, which spares a JVM for each. The argument is a name server's address. */
public final class MqAdmin {
  public static void main(String[] arguments) throws Exception {
    // It reads these two files of a RocketMQ installation.
    Path home = Path.of(System.getProperty("user.home"));
    Path conf = Files.createDirectories(home.resolve("conf"));
    Files.writeString(conf.resolve("logback_tools.xml"), "<configuration/>");
    String key = "accessKey: '%s'\nsecretKey: '%s'\n".formatted(System.getenv("ACCESS_KEY"), System.getenv("SECRET_KEY"));
    if (System.getenv("ACCESS_KEY") != null) Files.writeString(conf.resolve("tools.yml"), key);
    System.setProperty("rocketmq.home.dir", home.toString());
    Report.tuneClients();
    System.setErr(System.out);
    for (Scanner input = new Scanner(System.in); input.hasNextLine(); ) {
      MQAdminStartup.main0((input.nextLine() + " -n " + arguments[0]).split(" "), null);
      System.out.println("\n-- done");
    }
    Runtime.getRuntime().halt(0);
  }
}
