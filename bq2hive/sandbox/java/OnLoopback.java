import java.lang.instrument.ClassDefinition;
import java.lang.instrument.Instrumentation;
import javassist.ClassPool;
import javassist.CtClass;
import javassist.CtMethod;

/** Application masters listen on every interface and have no setting for it. This agent gives them loopback instead. */
public class OnLoopback {
    public static void premain(String options, Instrumentation jvm) throws Exception {
        CtClass sockets = ClassPool.getDefault().get("sun.nio.ch.Net");
        for (CtMethod bind : sockets.getDeclaredMethods("bind")) {
            // The one that the others call takes a family, a descriptor, an address and a port.
            if (bind.getParameterTypes().length == 4) {
                bind.insertBefore("if ($3.isAnyLocalAddress()) $3 = java.net.InetAddress.getLoopbackAddress();");
            }
        }
        jvm.redefineClasses(new ClassDefinition(Class.forName(sockets.getName()), sockets.toBytecode()));
    }
}
