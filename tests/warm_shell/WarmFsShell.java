import java.io.*;
import java.net.*;
import java.nio.charset.StandardCharsets;
import java.util.*;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FsShell;
import org.apache.hadoop.util.ToolRunner;

/** Runs Hadoop's own `hadoop fs` for each connection, in one JVM. A request is a count and that many words. */
public class WarmFsShell {
    static class PerRequest extends OutputStream {
        final InheritableThreadLocal<OutputStream> file = new InheritableThreadLocal<>();

        @Override
        public void write(int one) throws IOException {
            write(new byte[] {(byte) one}, 0, 1);
        }

        @Override
        public void write(byte[] bytes, int start, int length) throws IOException {
            if (file.get() != null) {
                file.get().write(bytes, start, length);
            }
        }
    }

    static final PerRequest OUTPUT = new PerRequest(), ERRORS = new PerRequest();

    public static void main(String[] arguments) throws IOException {
        System.setOut(new PrintStream(OUTPUT, true, StandardCharsets.UTF_8));
        System.setErr(new PrintStream(ERRORS, true, StandardCharsets.UTF_8));
        var defaults = new Configuration();
        // A cached file system would keep the first command's settings, and be closed under the others.
        for (String scheme : List.of("file", "hdfs", "gs")) {
            defaults.setBoolean("fs." + scheme + ".impl.disable.cache", true);
        }
        try (var server = new ServerSocket(Integer.parseInt(arguments[0]), 200, InetAddress.getLoopbackAddress())) {
            while (true) {
                Socket client = server.accept();
                new Thread(() -> serve(client, new Configuration(defaults))).start();
            }
        }
    }

    static void serve(Socket client, Configuration settings) {
        try (client) {
            var words = new Scanner(client.getInputStream(), StandardCharsets.UTF_8).useDelimiter("\0");
            String folder = words.next();
            var command = new String[words.nextInt()];
            Arrays.setAll(command, number -> words.next());
            int status;
            try (var output = new FileOutputStream(folder + "/output");
                    var errors = new FileOutputStream(folder + "/errors")) {
                OUTPUT.file.set(output);
                ERRORS.file.set(errors);
                status = ToolRunner.run(settings, new FsShell(), command);
            }
            client.getOutputStream().write(((status & 255) + "\n").getBytes());
        } catch (Exception error) {
            // The client gets no status, and fails.
        }
    }
}
