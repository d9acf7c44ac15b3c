import java.lang.reflect.Proxy;
import java.util.ArrayList;
import java.util.List;
import org.apache.hadoop.hive.conf.HiveConf;
import org.apache.hadoop.hive.ql.security.HiveAuthenticationProvider;
import org.apache.hadoop.hive.ql.security.authorization.plugin.*;

/** Allows everything, but masks or filters three tables for the user etl, through the hook that Ranger uses. */
public class Masking implements HiveAuthorizerFactory {
  @Override
  @SuppressWarnings("unchecked")
  public HiveAuthorizer createHiveAuthorizer(
      HiveMetastoreClientFactory metastore, HiveConf conf, HiveAuthenticationProvider login, HiveAuthzSessionContext session) {
    return (HiveAuthorizer) Proxy.newProxyInstance(
        getClass().getClassLoader(), new Class<?>[] {HiveAuthorizer.class}, (proxy, method, arguments) -> {
          switch (method.getName()) {
            case "needTransform": return "etl".equals(login.getUserName());
            case "applyRowFilterAndColumnMasking": return guarded((List<HivePrivilegeObject>) arguments[1]);
            case "filterListCmdObjects": return arguments[0];
            default: return method.getReturnType() == List.class ? new ArrayList<>() : null;
          }
        });
  }

  private static List<HivePrivilegeObject> guarded(List<HivePrivilegeObject> tables) {
    List<HivePrivilegeObject> changed = new ArrayList<>();
    for (HivePrivilegeObject table : tables) {
      List<String> cells = new ArrayList<>(table.getColumns());
      switch (table.getObjectName()) {
        case "masked": cells.replaceAll(name -> name.equals("email") ? "mask(email)" : name); break;
        case "filtered": table.setRowFilterExpression("id > 1"); break;
        case "by_day": table.setRowFilterExpression("d > '2024-01-01'"); break;
        default: continue;
      }
      table.setCellValueTransformers(cells);
      changed.add(table);
    }
    return changed;
  }
}
