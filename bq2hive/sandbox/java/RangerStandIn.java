import java.io.File;
import java.lang.reflect.InvocationHandler;
import java.lang.reflect.Method;
import java.lang.reflect.Proxy;
import java.util.*;
import java.util.stream.Collectors;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.fs.permission.FsAction;
import org.apache.hadoop.hive.common.FileUtils;
import org.apache.hadoop.hive.conf.HiveConf;
import org.apache.hadoop.hive.ql.security.HiveAuthenticationProvider;
import org.apache.hadoop.hive.ql.security.authorization.plugin.*;

/**
 * Decides as Ranger's RangerHiveAuthorizer does, with its words, from policies in a file.
 * It has no groups, roles, owners, tags or rights on single columns. A proxy, since the interface differs between Hives.
 */
public class RangerStandIn implements HiveAuthorizerFactory {
    @Override
    public HiveAuthorizer createHiveAuthorizer(
            HiveMetastoreClientFactory metastore, HiveConf conf, HiveAuthenticationProvider login, HiveAuthzSessionContext session) {
        Class<?>[] interfaces = {HiveAuthorizer.class};
        InvocationHandler handler = (proxy, method, arguments) -> new Question(conf, login.getUserName()).answer(method, arguments);
        return (HiveAuthorizer) Proxy.newProxyInstance(getClass().getClassLoader(), interfaces, handler);
    }

    private static class Question {
        final HiveConf conf;
        final String user;
        final Policies policies = new Policies(new File(System.getProperty("sandbox.policies")));

        Question(HiveConf conf, String user) {
            this.conf = conf;
            this.user = user;
        }

        @SuppressWarnings("unchecked")
        Object answer(Method method, Object[] given) throws Exception {
            switch (method.getName()) {
                case "applyAuthorizationConfigPolicy":
                    SettableConfigUpdater.setHiveConfWhiteList((HiveConf) given[0]);
                    return null;
                case "checkPrivileges":
                    check(given[0].toString(), (List<HivePrivilegeObject>) given[1], true);
                    check(given[0].toString(), (List<HivePrivilegeObject>) given[2], false);
                    return null;
                case "filterListCmdObjects":
                    return ((List<HivePrivilegeObject>) given[0]).stream()
                        .filter(one -> policies.reveal(user, one.getDbname(), tableOf(one)))
                        .collect(Collectors.toList());
                case "needTransform":
                    return true;
                case "applyRowFilterAndColumnMasking":
                    return ((List<HivePrivilegeObject>) given[1]).stream().filter(this::transform).collect(Collectors.toList());
                case "showPrivileges":
                    return listed((HivePrivilegeObject) given[1]);
                case "grantPrivileges":
                    grant((List<HivePrincipal>) given[0], (List<HivePrivilege>) given[1], (HivePrivilegeObject) given[2]);
                    return null;
                default:
                    return method.getReturnType() == List.class ? new ArrayList<>() : null;
            }
        }

        void check(String operation, List<HivePrivilegeObject> objects, boolean isInput) throws Exception {
            if (operation.equals("DFS")) {
                throw new HiveAccessControlException(
                    String.format("Permission denied: user [%s] does not have privilege for [DFS] command", user));
            }
            for (HivePrivilegeObject object : objects == null ? new ArrayList<HivePrivilegeObject>() : objects) {
                String kind = String.valueOf(object.getType());
                if (kind.endsWith("_URI")) {
                    require(mayUse(new Path(object.getObjectName())), "all", object.getObjectName());
                } else if (kind.equals("DATABASE") || kind.equals("TABLE_OR_VIEW")) {
                    check(rightFor(operation, object, isInput), object.getDbname(), tableOf(object), operation);
                }
            }
        }

        void check(String right, String database, String table, String operation) throws Exception {
            if (right == null) {
                return;
            }
            boolean allowed = right.equals("use") ? policies.reveal(user, database, table) : policies.allow(user, right, database, table);
            if (right.equals("update")) {
                allowed &= policies.of(user, database, table).allMatch(policy -> policy.filter == null && policy.mask.isEmpty());
            }
            String columns = operation.equals("QUERY") || operation.equals("DESCTABLE") ? "/*" : "";
            require(allowed, right, table == null ? database : database + "/" + table + columns);
        }

        void require(boolean allowed, String right, String resource) throws HiveAccessControlException {
            if (!allowed) {
                throw new HiveAccessControlException(String.format(
                    "Permission denied: user [%s] does not have [%s] privilege on [%s]", user, right.toUpperCase(), resource));
            }
        }

        /** Ownership of all that is in the folder, or full access to it. If it does not exist, to its nearest parent. */
        boolean mayUse(Path path) throws Exception {
            if (policies.openFolder(user, path.toUri().getPath())) {
                return true;
            }
            FileSystem files = path.getFileSystem(conf);
            FileStatus status = FileUtils.getFileStatusOrNull(files, path);
            if (status == null) {
                FileStatus parent = FileUtils.getPathOrParentThatExists(files, path);
                return FileUtils.isActionPermittedForFileHierarchy(files, parent, user, FsAction.ALL, false);
            }
            return FileUtils.isOwnerOfFileHierarchy(files, status, user)
                || FileUtils.isActionPermittedForFileHierarchy(files, status, user, FsAction.ALL);
        }

        /** Puts the user's filter and masks on the table, and says whether it has any. */
        boolean transform(HivePrivilegeObject table) {
            Map<String, String> masks = new HashMap<>();
            policies.of(user, table.getDbname(), table.getObjectName()).forEach(policy -> {
                masks.putAll(policy.mask);
                if (policy.filter != null) {
                    table.setRowFilterExpression(policy.filter);
                }
            });
            table.setCellValueTransformers(table.getColumns().stream().map(c -> masks.getOrDefault(c, c)).collect(Collectors.toList()));
            return !masks.isEmpty() || table.getRowFilterExpression() != null;
        }

        /** What the policies decide for this name. A denial is listed just as a grant is. */
        List<HivePrivilegeInfo> listed(HivePrivilegeObject object) {
            List<HivePrivilegeInfo> rows = new ArrayList<>();
            HivePrincipal grantor = new HivePrincipal("ranger", HivePrincipal.HivePrincipalType.USER);
            for (Policies.Policy policy : policies.all) {
                if (!policy.covers(object.getDbname(), tableOf(object))) {
                    continue;
                }
                for (String name : policy.users) {
                    HivePrincipal holder = new HivePrincipal(name, HivePrincipal.HivePrincipalType.USER);
                    for (String right : policy.allow.isEmpty() ? policy.deny : policy.allow) {
                        rows.add(new HivePrivilegeInfo(holder, new HivePrivilege(right, null), object, grantor, false, 0));
                    }
                }
            }
            return rows;
        }

        void grant(List<HivePrincipal> holders, List<HivePrivilege> rights, HivePrivilegeObject object) throws Exception {
            Policies.Policy policy = new Policies.Policy();
            policy.on = object.getDbname() + (tableOf(object) == null ? "" : "." + tableOf(object));
            holders.forEach(holder -> policy.users.add(holder.getName()));
            rights.forEach(right -> policy.allow.add(right.getName().toLowerCase()));
            policies.add(policy);
        }
    }

    private static String tableOf(HivePrivilegeObject object) {
        return object.getType() == HivePrivilegeObject.HivePrivilegeObjectType.DATABASE ? null : object.getObjectName();
    }

    private static String rightFor(String operation, HivePrivilegeObject object, boolean isInput) {
        if (object.getActionType() != HivePrivilegeObject.HivePrivObjectActionType.OTHER || operation.equals("TRUNCATETABLE")) {
            return "update";
        } else if (operation.equals("CREATEDATABASE")) {
            return "create";
        } else if (operation.matches("CREATE(TABLE.*|VIEW|_MATERIALIZED_VIEW)")) {
            return tableOf(object) == null ? null : isInput ? "select" : "create";
        } else if (operation.matches("ALTER.*|MSCK")) {
            return "alter";
        } else if (operation.matches("DROP(TABLE|VIEW|DATABASE|_MATERIALIZED_VIEW)")) {
            return "drop";
        } else if (operation.matches("QUERY|SHOW_(TABLESTATUS|CREATETABLE|TBLPROPERTIES)|SHOW(PARTITIONS|COLUMNS)|ANALYZE_TABLE|DESCTABLE")) {
            return "select";
        }
        return operation.matches("SWITCHDATABASE|DESCDATABASE|SHOW(TABLES|VIEWS)") ? "use" : null;
    }
}
