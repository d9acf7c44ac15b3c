import com.google.zetasql.*;
import java.util.*;

/**
 * Google's own analyser and evaluator, in a project whose default zone is Los Angeles. It reads requests that end in NUL,
 * and answers each with one line. A request's first line is `table PATH`, `analyse` or `evaluate`, and the rest is SQL.
 */
public class ZetaSql {
  public static void main(String[] arguments) throws Exception {
    LanguageOptions language = new LanguageOptions().enableMaximumLanguageFeatures();
    language.setProductMode(ZetaSQLOptions.ProductMode.PRODUCT_EXTERNAL);
    language.setSupportsAllStatementKinds();
    language.enableLanguageFeature(ZetaSQLOptions.LanguageFeature.FEATURE_INTERVAL_TYPE);
    AnalyzerOptions options = new AnalyzerOptions();
    options.setLanguageOptions(language);
    options.setDefaultTimezone("America/Los_Angeles");
    SimpleCatalog catalog = new SimpleCatalog("root");
    catalog.addZetaSQLFunctionsAndTypes(new ZetaSQLBuiltinFunctionOptions(language));
    Map<String, SimpleCatalog> folders = new HashMap<>();
    for (String request : new String(System.in.readAllBytes(), "UTF-8").split("\0")) {
      String kind = request.lines().findFirst().get(), sql = request.substring(kind.length());
      try {
        if (kind.equals("analyse")) {
          Analyzer.analyzeStatement(sql, options, catalog);
          System.out.println("ok");
          continue;
        }
        try (PreparedQuery query = PreparedQuery.builder().setSql(sql).setAnalyzerOptions(options).setCatalog(catalog).prepare()) {
          if (kind.equals("evaluate")) {
            System.out.println(query.execute(Map.of()).getTableData().get(0).get(0).getStringValue());
            continue;
          }
          String[] path = kind.substring("table ".length()).split("\\.");
          SimpleTable table = new SimpleTable(path[path.length - 1]);
          for (SimpleColumn column : query.getColumns()) {
            table.addSimpleColumn(column.getName(), column.getType(), column.getName().startsWith("_"), true);
          }
          SimpleCatalog folder = catalog;
          for (String name : Arrays.copyOf(path, path.length - 1)) {
            SimpleCatalog parent = folder;
            folder = folders.computeIfAbsent(name, parent::addNewSimpleCatalog);
          }
          folder.addSimpleTable(table);
          System.out.println("ok");
        }
      } catch (RuntimeException error) {
        System.out.println("ERROR " + String.valueOf(error.getMessage()).replace("\n", " "));
      }
    }
    System.exit(0);
  }
}
