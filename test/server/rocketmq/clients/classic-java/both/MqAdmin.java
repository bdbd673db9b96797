import java.util.Scanner;
import org.apache.rocketmq.tools.command.MQAdminStartup;

/** Runs each line of its input as a command of mqadmin, which spares a JVM for each. The argument is a name server's address. */
public final class MqAdmin {
  public static void main(String[] arguments) {
    Report.tuneClients();
    System.setErr(System.out);
    for (Scanner input = new Scanner(System.in); input.hasNextLine(); ) {
      MQAdminStartup.main0((input.nextLine() + " -n " + arguments[0]).split(" "), Clients.SIGNER);
      System.out.println("\n-- done");
    }
    Runtime.getRuntime().halt(0);
  }
}
