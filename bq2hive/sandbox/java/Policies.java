import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.File;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.StandardCopyOption;
import java.util.*;
import java.util.regex.Pattern;
import java.util.stream.Stream;

/** The sandbox's policies.json, read afresh for every question. */
public class Policies {
    /** `on` is DATABASE, DATABASE.TABLE or an HDFS folder. A star in a name matches any text. */
    public static class Policy {
        public String on, filter;
        public List<String> users = new ArrayList<>(), allow = new ArrayList<>(), deny = new ArrayList<>();
        public Map<String, String> mask = new HashMap<>();

        /** With no table, the database itself is meant, which a policy on all of its tables covers too. */
        boolean covers(String database, String table) {
            String[] names = on.split("\\.", 2);
            if (table == null) {
                return matches(names[0], database) && (names.length == 1 || names[1].equals("*"));
            }
            return names.length == 2 && matches(names[0], database) && matches(names[1], table);
        }
    }

    private static final ObjectMapper JSON = new ObjectMapper();
    private final File file;
    final List<Policy> all;

    Policies(File file) {
        this.file = file;
        try {
            all = new ArrayList<>(Arrays.asList(JSON.readValue(file, Policy[].class)));
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    Stream<Policy> of(String user, String database, String table) {
        return of(user).filter(policy -> policy.covers(database, table));
    }

    /** A denial outweighs any number of allowances. */
    boolean allow(String user, String right, String database, String table) {
        return of(user, database, table).anyMatch(policy -> includes(policy.allow, right))
            && of(user, database, table).noneMatch(policy -> includes(policy.deny, right));
    }

    /** Whether the user may do anything at all with it, or with a table in it. */
    boolean reveal(String user, String database, String table) {
        if (table != null) {
            return Stream.of("select", "update", "create", "drop", "alter").anyMatch(r -> allow(user, r, database, table));
        }
        return of(user).anyMatch(policy -> !policy.allow.isEmpty() && matches(policy.on.split("\\.")[0], database))
            && of(user, database, null).noneMatch(policy -> policy.deny.contains("all"));
    }

    /** As a recursive policy of Ranger's HDFS plug-in would. */
    boolean openFolder(String user, String path) {
        return of(user).anyMatch(policy -> policy.allow.contains("all") && (path + "/").startsWith(policy.on.replaceAll("/?$", "") + "/"));
    }

    void add(Policy policy) throws IOException {
        all.add(policy);
        File next = new File(file + ".new");
        JSON.writerWithDefaultPrettyPrinter().writeValue(next, all);
        Files.move(next.toPath(), file.toPath(), StandardCopyOption.ATOMIC_MOVE);
    }

    private Stream<Policy> of(String user) {
        return all.stream().filter(policy -> policy.users.contains(user));
    }

    private static boolean includes(List<String> rights, String right) {
        return rights.contains(right) || rights.contains("all");
    }

    private static boolean matches(String pattern, String name) {
        return name.matches("(?i)" + Pattern.quote(pattern).replace("*", "\\E.*\\Q"));
    }
}
