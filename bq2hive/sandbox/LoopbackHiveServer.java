import java.lang.reflect.Field;
import org.apache.hadoop.hive.conf.HiveConf;
import org.apache.hive.service.Service;
import org.apache.hive.service.cli.thrift.ThriftCLIService;
import org.apache.hive.service.server.HiveServer2;

/** Hive 2.3 and 3.1 ignore hive.server2.thrift.bind.host and would listen on every interface. */
public class LoopbackHiveServer {
    public static void main(String[] arguments) throws Exception {
        HiveServer2 server = new HiveServer2();
        server.init(new HiveConf());
        Field host = ThriftCLIService.class.getDeclaredField("hiveHost");
        host.setAccessible(true);
        for (Service service : server.getServices()) {
            if (service instanceof ThriftCLIService) {
                host.set(service, "127.0.0.1");
            }
        }
        server.start();
    }
}
