package org.eclipse.jetty.server;

import java.io.IOException;
import java.util.concurrent.Executor;
import org.eclipse.jetty.io.ByteBufferPool;
import org.eclipse.jetty.util.thread.Scheduler;

/** Takes the place of Jetty's class, because in HTTP mode Hive has no setting that keeps it to loopback. */
public abstract class AbstractNetworkConnector extends AbstractConnector implements NetworkConnector {
    private int port;

    public AbstractNetworkConnector(
            Server server, Executor executor, Scheduler timer, ByteBufferPool pool, int acceptors, ConnectionFactory... kinds) {
        super(server, executor, timer, pool, acceptors, kinds);
    }

    public String getHost() { return "127.0.0.1"; }
    public void setHost(String ignored) {}
    public int getPort() { return port; }
    public void setPort(int wanted) { port = wanted; }
    public void close() { interruptAcceptors(); }

    protected void doStart() throws Exception {
        open();
        super.doStart();
    }

    public abstract void open() throws IOException;
}
