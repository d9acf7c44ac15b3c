"""Two small tables, and a query for each form of GoogleSQL that is more than an expression."""

TABLES = {
    "orders": (
        "id INT64, who STRING, qty INT64, price FLOAT64, paid NUMERIC, day DATE, tags ARRAY<STRING>, "
        "ship STRUCT<city STRING, zip INT64>, lines ARRAY<STRUCT<sku STRING, n INT64, codes ARRAY<INT64>>>",
        [
            {
                "id": n,
                "who": [None, "a", "b", "b", "c"][n % 5],
                "qty": [3, None, -2, 7][n % 4],
                "price": [0.5, 2.25, None, -0.0, 0.0, 8.0, "NaN"][n % 7],
                "paid": ["1.000000001", "2.5", None][n % 3],
                "day": f"2024-0{1 + n % 3}-1{n % 2}",
                "tags": ["z", "a", "z", "m"][: n % 5],
                "ship": {"city": ["x", None][n % 2], "zip": n} if n % 3 else None,
                "lines": [{"sku": ["k", "l", None][k], "n": n + k, "codes": [k] * k} for k in range(n % 4)],
            }
            for n in range(14)
        ],
    ),
    "people": (
        "who STRING, age INT64",
        [{"who": "a", "age": 3}, {"who": "b", "age": None}, {"who": "d", "age": 7}, {"who": None, "age": 9}],
    ),
}
QUERIES = {
    "stars": "SELECT * EXCEPT (lines, tags, ship) REPLACE (qty * 2 AS qty), o.ship.* FROM d.orders o",
    "using": "SELECT * FROM (SELECT id, who FROM d.orders) FULL JOIN d.people USING (who)",
    "outer joins": """SELECT o.id, p.who, q.age FROM d.orders o
        LEFT JOIN d.people p ON o.who = p.who AND p.age > o.qty - 5
        RIGHT JOIN d.people q ON q.age = o.qty""",
    "unnest": "SELECT id, sku, k, code FROM d.orders o, o.lines LEFT JOIN UNNEST(codes) code WITH OFFSET k",
    "a filter across unnest": """SELECT DISTINCT id FROM (SELECT 'l' AS wanted), d.orders, UNNEST(lines) AS lines
        WHERE lines.sku = wanted""",
    "correlated, after unnest": """SELECT id, tag FROM d.orders o, UNNEST(tags) tag
        WHERE tag IN (SELECT who FROM d.people p WHERE p.age < o.id)""",
    "unnest with on": "SELECT id, tag FROM d.orders LEFT JOIN UNNEST(tags) tag ON tag > 'b' AND id > 2",
    "literal rows": "SELECT * FROM UNNEST(ARRAY<STRUCT<a STRING, b FLOAT64>>[('x', 1), (NULL, 2.5)]) WITH OFFSET",
    "series": """SELECT id, d, n FROM d.orders, UNNEST(GENERATE_DATE_ARRAY(day, '2024-02-01', INTERVAL 1 WEEK))
        AS d, UNNEST(GENERATE_ARRAY(qty, 0, -4)) n""",
    "aggregates": """SELECT who, COUNT(*), COUNT(DISTINCT qty), COUNTIF(qty > 0), SUM(qty), AVG(qty), AVG(paid),
        SUM(paid), MIN(price), MAX(price), SUM(price), AVG(price), LOGICAL_AND(qty > 0), LOGICAL_OR(qty < 0),
        ANY_VALUE(day HAVING MAX id), ANY_VALUE(day HAVING MIN id),
        ANY_VALUE(who), SUM(DISTINCT qty) FROM d.orders GROUP BY who""",
    "no rows": "SELECT COUNT(*), SUM(qty), STRING_AGG(who), ARRAY_LENGTH(ARRAY_AGG(id)) FROM d.orders WHERE id < 0",
    "spread": """SELECT who, ROUND(STDDEV(qty), 6), ROUND(STDDEV_POP(qty), 6), ROUND(VARIANCE(qty), 6),
        ROUND(VAR_POP(qty), 6) FROM d.orders WHERE id < 7 GROUP BY 1""",
    "collected": """SELECT who, ARRAY_AGG(qty IGNORE NULLS ORDER BY id DESC LIMIT 2),
        STRING_AGG(DISTINCT CAST(day AS STRING), '|' ORDER BY CAST(day AS STRING)),
        ARRAY_AGG(STRUCT(id, qty) ORDER BY qty, id)[OFFSET(0)].id FROM d.orders GROUP BY who""",
    "keys": """SELECT price AS p, EXTRACT(MONTH FROM day) AS m, 'x' AS k, COUNT(*) AS n FROM d.orders
        GROUP BY p, EXTRACT(MONTH FROM day), k HAVING n > 0 AND MAX(id) > 1""",
    "group by all": "SELECT who, day, MAX(id) FROM d.orders GROUP BY ALL",
    "null order": """(SELECT id FROM d.orders ORDER BY price DESC, id LIMIT 11 OFFSET 1)
        UNION ALL (SELECT id FROM d.orders ORDER BY qty, 1 LIMIT 3)""",
    "distinct": "SELECT DISTINCT who, qty > 0 AS up FROM d.orders ORDER BY up NULLS LAST, who LIMIT 6",
    "ranks": """SELECT id, ROW_NUMBER() OVER (w ORDER BY id), RANK() OVER (ORDER BY qty DESC),
        DENSE_RANK() OVER (ORDER BY price),
        NTILE(3) OVER (ORDER BY id), PERCENT_RANK() OVER (ORDER BY qty), CUME_DIST() OVER (ORDER BY qty)
        FROM d.orders WINDOW w AS (PARTITION BY who)""",
    "neighbours": """SELECT id, LAG(qty) OVER w, LEAD(qty, 2, 99) OVER w, LAST_VALUE(qty IGNORE NULLS) OVER w,
        FIRST_VALUE(qty) OVER w, FIRST_VALUE(qty IGNORE NULLS) OVER w, LAST_VALUE(qty) OVER w, LAG(day) OVER w
        FROM d.orders WINDOW w AS (PARTITION BY who ORDER BY id)""",
    "frames": """SELECT id, SUM(qty) OVER (ORDER BY day), SUM(id) OVER (ORDER BY qty),
        COUNT(qty) OVER (ORDER BY qty DESC), AVG(qty) OVER (ORDER BY id ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING),
        MAX(qty) OVER (ORDER BY id ROWS 1 PRECEDING),
        SUM(qty) OVER (ORDER BY id ROWS BETWEEN 2 PRECEDING AND 1 PRECEDING),
        SUM(id) OVER (ORDER BY qty RANGE BETWEEN 4 PRECEDING AND CURRENT ROW) FROM d.orders""",
    "whole partitions": """SELECT id, COUNT(DISTINCT qty) OVER w, PERCENTILE_CONT(qty, 0.25) OVER w, COUNT(*) OVER ()
        FROM d.orders WINDOW w AS (PARTITION BY who)""",
    "qualify": "SELECT who, SUM(id) AS total FROM d.orders GROUP BY 1 QUALIFY RANK() OVER (ORDER BY total DESC) < 3",
    "over an array": """SELECT id, (SELECT n FROM UNNEST(lines) WHERE sku = 'l'), (SELECT SUM(n) * qty FROM o.lines),
        EXISTS(SELECT 1 FROM UNNEST(tags) t WHERE t = who), 'k' IN (SELECT sku FROM UNNEST(lines)) FROM d.orders o""",
    "made arrays": """SELECT id, ARRAY(SELECT AS STRUCT IFNULL(sku, '?') AS sku, n FROM UNNEST(lines)),
        ARRAY(SELECT DISTINCT t FROM UNNEST(tags) t ORDER BY t DESC LIMIT 2),
        (SELECT COUNT(*) FROM UNNEST(lines) l, UNNEST(l.codes)) FROM d.orders""",
    "inside an aggregate": "SELECT who, SUM((SELECT MAX(n) FROM UNNEST(lines))) FROM d.orders GROUP BY who",
    "alone": """SELECT id, qty - (SELECT MIN(age) FROM d.people), who IN (SELECT who FROM d.people),
        ARRAY(SELECT age FROM d.people WHERE age > 0 ORDER BY age DESC) FROM d.orders""",
    "not in": """SELECT id FROM d.orders
        WHERE who NOT IN (SELECT who FROM d.people WHERE age < 9) OR qty IN (SELECT age FROM d.people)""",
    "correlated": """SELECT who, (SELECT COUNT(*) FROM d.orders o WHERE o.who = p.who AND o.id > 2) FROM d.people p
        WHERE NOT EXISTS(SELECT 1 FROM d.orders WHERE qty = age AND id > 11)""",
    "sets": """WITH a AS (SELECT who, 1 AS n FROM d.orders), b AS (SELECT who, 1.0 FROM d.people)
        (SELECT * FROM a EXCEPT DISTINCT SELECT * FROM b) UNION ALL (SELECT * FROM a INTERSECT DISTINCT SELECT * FROM b)
        UNION ALL (SELECT NULL, 2 UNION DISTINCT SELECT 'e', 2)""",
    "structs": """SELECT id, (SELECT AS STRUCT ship.* REPLACE (UPPER(ship.city) AS city)) AS a,
        IF(id > 3, STRUCT(1 AS x, 'p' AS y), NULL) AS b, IF(id > 3, NULL, [id, 2]) AS c,
        (id, qty) IN ((0, 3), (3, 7)) FROM d.orders""",
}
