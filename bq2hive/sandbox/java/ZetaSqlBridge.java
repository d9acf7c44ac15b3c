import com.google.protobuf.Message;
import com.google.protobuf.util.JsonFormat;
import com.google.zetasql.ClientChannelProvider;
import com.google.zetasql.LocalService.*;
import com.google.zetasql.ZetaSqlLocalServiceGrpc;
import java.io.*;
import java.nio.charset.StandardCharsets;

/** Passes calls to ZetaSQL's in-process service. A request is a line with a method and JSON, and so is its answer. */
public class ZetaSqlBridge {
  public static void main(String[] arguments) throws Exception {
    var service = ZetaSqlLocalServiceGrpc.newBlockingStub(ClientChannelProvider.loadChannel()).withMaxInboundMessageSize(1 << 30);
    var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    var answers = new PrintStream(new FileOutputStream(FileDescriptor.out), true, StandardCharsets.UTF_8);
    for (String line; (line = requests.readLine()) != null; ) {
      String[] call = line.split(" ", 2);
      try {
        Message answer = switch (call[0]) {
          case "language" -> service.getLanguageOptions(read(call[1], LanguageOptionsRequest.newBuilder()).build());
          case "tables" -> service.extractTableNamesFromStatement(read(call[1], ExtractTableNamesFromStatementRequest.newBuilder()).build());
          case "prepare" -> service.prepareQuery(read(call[1], PrepareQueryRequest.newBuilder()).build());
          default -> service.evaluateQuery(read(call[1], EvaluateQueryRequest.newBuilder()).build());
        };
        answers.println("ok " + JsonFormat.printer().omittingInsignificantWhitespace().print(answer));
      } catch (RuntimeException | IOException error) {
        answers.println("error " + String.valueOf(error.getMessage()).replace("\n", " "));
      }
    }
    System.exit(0);
  }

  private static <T extends Message.Builder> T read(String json, T builder) throws IOException {
    JsonFormat.parser().merge(json, builder);
    return builder;
  }
}
