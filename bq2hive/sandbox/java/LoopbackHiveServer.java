import java.lang.reflect.Field;
import java.net.InetSocketAddress;
import org.apache.hadoop.hive.conf.HiveConf;
import org.apache.hadoop.hive.metastore.HiveMetaStoreClient;
import org.apache.hadoop.hive.metastore.api.ThriftHiveMetastore.Iface;
import org.apache.hadoop.hive.metastore.api.ThriftHiveMetastore.Processor;
import org.apache.hive.service.Service;
import org.apache.hive.service.cli.thrift.ThriftCLIService;
import org.apache.hive.service.server.HiveServer2;
import org.apache.thrift.server.TThreadPoolServer;
import org.apache.thrift.transport.TServerSocket;

/** Hive 2.3 and 3.1 ignore hive.server2.thrift.bind.host and would listen on every interface. */
public class LoopbackHiveServer {
    public static void main(String[] arguments) throws Exception {
        HiveConf settings = new HiveConf();
        if (settings.get("hive.txn.manager").endsWith("DbTxnManager")) {
            Class.forName("org.apache.hadoop.hive.metastore.txn.TxnDbUtil")
                .getMethod("prepDb", org.apache.hadoop.conf.Configuration.class)
                .invoke(null, settings);
        }
        HiveServer2 server = new HiveServer2();
        server.init(settings);
        Field host = ThriftCLIService.class.getDeclaredField("hiveHost");
        host.setAccessible(true);
        for (Service service : server.getServices()) {
            if (service instanceof ThriftCLIService) {
                host.set(service, "127.0.0.1");
            }
        }
        server.start();
        serveMetastore(settings);
    }

    /** For Spark and Trino. Derby lets in one process only, and Hive's own service listens on every interface. */
    private static void serveMetastore(HiveConf settings) throws Exception {
        Field handler = HiveMetaStoreClient.class.getDeclaredField("client");
        handler.setAccessible(true);
        Iface metastore = (Iface) handler.get(new HiveMetaStoreClient(settings));
        InetSocketAddress address = new InetSocketAddress("127.0.0.1", settings.getInt("sandbox.metastore.port", 0));
        TThreadPoolServer.Args options = new TThreadPoolServer.Args(new TServerSocket(address));
        new TThreadPoolServer(options.processor(new Processor<>(metastore))).serve();
    }
}
