"""Hard values, and typed expressions over them. None of the forms can stop BigQuery with an error."""

import random
import re

COLUMNS = (
    "id INT64, i INT64, j INT64, f FLOAT64, g FLOAT64, n NUMERIC, m NUMERIC, s STRING, u STRING, b BOOL, "
    "d DATE, e DATE, dt DATETIME, ts TIMESTAMP, tags ARRAY<STRING>"
)
_TEXTS = [
    "",
    " ",
    "a",
    "abc",
    "ABC",
    " a b ",
    "a,b,,c,",
    "Zürich",
    "東京",
    "😀x😀",
    "a%b_c",
    "back\\slash",
    "line\nbreak\n",
    "\tx\u00a0",
    "it's",
    "12",
    " -7 ",
    "+3",
    "0x1F",
    "1.5",
    "1e3",
    "-0.50",
    "inf",
    "NaN",
    "true",
    "99999999999999999999",
    "2024-02-29",
    "2023-02-29",
    "2024-1-5",
    "20240131",
    "2024-03-10 02:30:00",
    "2024-11-03 01:30:00.25",
    "2024-06-01T10:00:00+05:30",
    '{"a": "x", "b": {"c": 1.5}}',
    '{"a": {"z": 1}, "b": {"c": "{y"}}',
    '{"a": 12345678901234567890, "b": {"c": null}}',
]
_TIMES = [
    "1969-12-31 23:59:58",
    "1970-01-01 00:00:00",
    "2024-03-10 09:59:59.999999",
    "2024-03-10 10:00:00",
    "2024-11-03 01:30:00",
    "2024-11-03 08:30:00.5",
    "2024-11-03 09:30:00",
    "2023-12-31 23:59:59.000123",
    "2021-01-03 12:00:00",
    "1950-06-15 04:05:06",
]
_DATES = [
    "2024-02-29",
    "2023-02-28",
    "2024-01-31",
    "2020-12-31",
    "2021-01-03",
    "2024-03-10",
    "1969-12-31",
    "1900-03-01",
    "2018-12-31",
]
_VALUES = {
    "ij": [0, 1, -1, 2, -2, 3, 7, -7, 12, 64, 100, 3_000_000],
    "fg": [
        0.0,
        -0.0,
        0.5,
        -0.5,
        1.5,
        2.5,
        -2.5,
        2.675,
        1.005,
        0.125,
        0.49999999999999994,
        1e15,
        1e-7,
        -123.456,
        "NaN",
        "Infinity",
    ],
    "nm": ["0", "1", "-1", "0.5", "-2.5", "0.000000001", "1234.567891234", "3", "-0.333333333", "99999.999999999"],
    "su": _TEXTS,
    "b": [True, False],
    "de": _DATES,
}
_PARTS = ["DAY", "WEEK", "WEEK(MONDAY)", "ISOWEEK", "MONTH", "QUARTER", "YEAR"]
_OF_A_DATE = ["YEAR", "QUARTER", "MONTH", "DAY", "DAYOFWEEK", "DAYOFYEAR", "WEEK", "WEEK(FRIDAY)", "ISOWEEK", "ISOYEAR"]
_OF_A_CLOCK = ["HOUR", "MINUTE", "SECOND", "MILLISECOND", "MICROSECOND"]
_ZONES = ["'Europe/Berlin'", "'+05:30'", "'UTC'"]
# Capitals in braces are types: BOOL, INT64, FLOAT64, NUMERIC, STRING, DATE, a CLOCK (DATETIME), TIMESTAMP.
LEAVES = {
    "B": ["b"],
    "I": ["i", "j", "i", "2"],
    "F": ["f", "g"],
    "N": ["n", "m"],
    "S": ["s", "u"],
    "D": ["d", "e"],
    "C": ["dt"],
    "T": ["ts"],
}
FORMS = {
    "B": [
        *(f"({{{t}}} {op} {{{t}}})" for t in "IFS" for op in ("=", "<>", "<", ">=")),
        "({N} < {I})",
        "({F} > 0.5)",
        "(NOT {F} < 1)",
        "({D} <= {D})",
        "({D} > '2021-01-03')",
        "({T} < '2024-03-10 03:00:00')",
        "({C} > DATETIME({D}))",  # ZetaSQL's own cast of a DATE gives 1970
        "({B} AND {B})",
        "({B} OR {B})",
        "(NOT {B})",
        "({B} IS NOT TRUE)",
        "({S} IS NULL)",
        "({F} IS NOT DISTINCT FROM {F})",
        "({I} IN (1, 2))",
        "({I} NOT IN (1, NULL))",
        "({I} BETWEEN {I} AND 7)",
        "({S} IN UNNEST(tags))",
        "IS_NAN({F})",
        "IS_INF({F})",
        "({S} LIKE 'a%')",
        "({S} LIKE '_x_')",
        "({S} LIKE '%e%k%')",
        r"({S} LIKE '%\\%%')",
        "({S} LIKE CONCAT(LEFT(REPLACE(u, '\\\\', ''), 1), '%'))",
        "STARTS_WITH({S}, {S})",
        "ENDS_WITH({S}, {S})",
        "REGEXP_CONTAINS({S}, r'k$')",
        r"REGEXP_CONTAINS({S}, r'(?i)^z\pL+\b')",
        "SAFE_CAST({S} AS BOOL)",
        "CAST({I} AS BOOL)",
    ],
    "I": [
        "(i + j)",
        "(i - j)",
        "(i * j)",
        "(- {I})",
        "ABS({I})",
        "SIGN({I})",
        "SAFE_ADD({I}, 9223372036854775807)",
        "SAFE_SUBTRACT({I}, 9223372036854775807)",
        "SAFE_MULTIPLY({I}, 4611686018427387904)",
        "DIV({I}, NULLIF(j, 0))",
        "MOD({I}, NULLIF(j, 0))",
        "({I} & {I})",
        "({I} | {I})",
        "({I} ^ {I})",
        "(~ i)",
        "(i << ABS(j))",
        "(i >> ABS(j))",
        "BIT_COUNT({I})",
        "SAFE_CAST({F} AS INT64)",
        "CAST({N} AS INT64)",
        "SAFE_CAST({S} AS INT64)",
        "CAST({B} AS INT64)",
        "LENGTH({S})",
        "BYTE_LENGTH({S})",
        "STRPOS({S}, {S})",
        "ARRAY_LENGTH(SPLIT({S}))",
        "ARRAY_LENGTH(SPLIT({S}, ''))",
        "ARRAY_LENGTH(tags)",
        "GREATEST({I}, {I})",
        "LEAST({I}, {I}, 2)",
        "IF({B}, {I}, {I})",
        "COALESCE({I}, {I})",
        "NULLIF({I}, {I})",
        "CASE {I} WHEN 1 THEN 5 WHEN {I} THEN 6 END",
        *(f"DATE_DIFF({{D}}, {{D}}, {part})" for part in _PARTS),
        *(f"EXTRACT({part} FROM {{D}})" for part in _OF_A_DATE),
        *(f"EXTRACT({part} FROM {{T}})" for part in ("DAYOFWEEK", *_OF_A_CLOCK)),
        "EXTRACT(HOUR FROM {T} AT TIME ZONE 'Asia/Kathmandu')",
        "TIMESTAMP_DIFF({T}, {T}, HOUR)",
        "TIMESTAMP_DIFF({T}, TIMESTAMP '2024-03-10 10:00:01+00', DAY)",
        "DATETIME_DIFF({C}, {C}, HOUR)",
        "DATETIME_DIFF({C}, DATETIME(d), MONTH)",
        "UNIX_DATE({D})",
        "UNIX_SECONDS({T})",
        "UNIX_MILLIS({T})",
        "UNIX_MICROS({T})",
    ],
    "F": [
        "(f + g)",
        "(f - g)",
        "(f * g)",
        "({F} / -4)",
        "ROUND(SAFE.SQRT(f) / 4, 3)",
        "ROUND(POW(f, 2) / 4, 2)",
        "(- {F})",
        "ABS({F})",
        "SAFE_DIVIDE({I}, {I})",
        "(f / NULLIF(g, 0))",
        "({I} * 1.5)",
        "ROUND({F})",
        "ROUND({F}, 2)",
        "ROUND({I}, 1)",
        "FLOOR({F})",
        "CEIL({F})",
        "TRUNC({F})",
        "FLOOR({I})",
        "SAFE.SQRT({F})",
        "GREATEST({F}, {F})",
        "LEAST({F}, 1)",
        "CAST({N} AS FLOAT64)",
        "SAFE_CAST({S} AS FLOAT64)",
        "COALESCE({F}, {I})",
        *(
            f"ROUND(SAFE.{call}, 6)"
            for call in (
                "LN(f)",
                "LOG10(f)",
                "LOG(f, 2)",
                "POW(2, MOD(i, 9))",
                "EXP(MOD(i, 5))",
                "SIN(i)",
                "COS(i)",
                "TAN(i)",
                "ATAN(i)",
            )
        ),
    ],
    "N": [
        "({N} + {N})",
        "({N} - {I})",
        "(n * m)",
        "(n * 0.1)",
        "SAFE_DIVIDE(n, m)",
        "(n / 7)",
        "(- {N})",
        "ABS({N})",
        "ROUND({N})",
        "ROUND({N}, 2)",
        "FLOOR({N})",
        "CEIL({N})",
        "TRUNC({N})",
        "SAFE_CAST(LEFT({S}, 8) AS NUMERIC)",
        "GREATEST({N}, {N})",
    ],
    "S": [
        "CONCAT({S}, {S})",
        "({S} || '-')",
        "LOWER({S})",
        "UPPER({S})",
        "SUBSTR({S}, 2)",
        "SUBSTR({S}, {I})",
        "SUBSTR({S}, {I}, 2)",
        "SUBSTR({S}, 1, ABS(j))",
        "LEFT({S}, 2)",
        "RIGHT({S}, 2)",
        "TRIM({S})",
        "LTRIM({S})",
        "RTRIM({S}, 'c,')",
        "LPAD({S}, 4, 'xy')",
        "RPAD({S}, 2)",
        "REPLACE({S}, {S}, '$1')",
        "REVERSE({S})",
        r"REGEXP_EXTRACT({S}, r'\d+')",
        "REGEXP_EXTRACT({S}, r'^(.)[[:alpha:],]*$')",
        r"REGEXP_REPLACE({S}, r'(\w)\s*', r'<\1$>')",
        "REGEXP_REPLACE({S}, r'b*', '-')",
        "SPLIT({S}, ',')[SAFE_OFFSET({I})]",
        "SPLIT({S}, '.')[SAFE_ORDINAL(1)]",
        "SPLIT({S}, '')[SAFE_OFFSET(1)]",
        "tags[SAFE_OFFSET({I})]",
        "ARRAY_TO_STRING(tags, '|')",
        "TO_HEX(MD5({S}))",
        "TO_HEX(SHA256({S}))",
        "JSON_VALUE({S}, '$.a')",
        "JSON_EXTRACT_SCALAR({S}, '$.b.c')",
        "GREATEST({S}, {S})",
        *(f"CAST({{{t}}} AS STRING)" for t in "BINDCT"),
        "STRING({T}, 'UTC')",
        "FORMAT_DATE('%Y%m%d %j %U %W %V %G %Q', {D})",
        "FORMAT_DATE('%a %A %b %B %y %u %w %%', {D})",
        "FORMAT_TIMESTAMP('%F %T', {T})",
        "FORMAT_TIMESTAMP('%H', {T}, 'Europe/Berlin')",
        "FORMAT_DATETIME('%R', {C})",
    ],
    "D": [
        "({D} + MOD({I}, 99))",
        "({D} - 1)",
        *(
            f"DATE_{verb}({{D}}, INTERVAL MOD({{I}}, 15) {part})"
            for verb in ("ADD", "SUB")
            for part in ("DAY", "WEEK", "MONTH", "YEAR")
        ),
        *(f"DATE_TRUNC({{D}}, {part})" for part in _PARTS),
        "LAST_DAY({D})",
        "LAST_DAY({D}, QUARTER)",
        "DATE({T})",
        "DATE({C})",
        *(f"DATE({{T}}, {zone})" for zone in _ZONES),
        "SAFE.DATE(2024, {I}, 30)",
        "SAFE_CAST({S} AS DATE)",
        "SAFE.PARSE_DATE('%Y%m%d', IF(LENGTH(s) = 8, s, NULL))",
        "SAFE.PARSE_DATE('%Y-%m-%d', {S})",
        "PARSE_DATE('%d %b %y', FORMAT_DATE('%d %b %y', d))",
        "DATE_FROM_UNIX_DATE(MOD({I}, 999))",
        "CAST({T} AS DATE)",
        "EXTRACT(DATE FROM {T})",
        "GREATEST({D}, {D})",
    ],
    "C": [
        "DATETIME({T})",
        "DATETIME({T}, 'Europe/Berlin')",
        "DATETIME({D})",
        "SAFE.DATETIME(2024, 3, 10, MOD({I}, 24), 30, 0)",
        "DATETIME_ADD({C}, INTERVAL MOD({I}, 15) MONTH)",
        "DATETIME_SUB({C}, INTERVAL MOD({I}, 99) HOUR)",
        "({C} + INTERVAL 1 DAY)",
        *(f"DATETIME_TRUNC({{C}}, {part})" for part in ("HOUR", "WEEK", "YEAR")),
        "SAFE_CAST({S} AS DATETIME)",
        "SAFE.PARSE_DATETIME('%F %H:%M:%E*S', {S})",
    ],
    "T": [
        "TIMESTAMP({C})",
        "TIMESTAMP({D})",
        *(f"TIMESTAMP({{C}}, {zone})" for zone in _ZONES),
        "TIMESTAMP(DATETIME_ADD(DATETIME(d), INTERVAL 150 MINUTE))",
        "TIMESTAMP_ADD({T}, INTERVAL MOD({I}, 99) DAY)",
        "TIMESTAMP_SUB({T}, INTERVAL MOD({I}, 99) MILLISECOND)",
        "({T} - INTERVAL 1 HOUR)",
        *(f"TIMESTAMP_TRUNC({{T}}, {part})" for part in ("HOUR", "DAY", "MONTH")),
        "TIMESTAMP_TRUNC({T}, HOUR, '+05:30')",
        "TIMESTAMP_SECONDS(i)",
        "TIMESTAMP_MILLIS(i)",
        "TIMESTAMP_MICROS(i)",
        "SAFE_CAST({S} AS TIMESTAMP)",
        "SAFE.PARSE_TIMESTAMP('%F %T', {S})",
    ],
}


def hard_rows(count=80):
    chance, rows = random.Random(0), []
    pools = {column: pool for columns, pool in _VALUES.items() for column in columns} | {"dt": _TIMES, "ts": _TIMES}
    for number in range(count):
        row = {name: None if chance.random() < 0.08 else chance.choice(pool) for name, pool in pools.items()}
        rows.append(
            row
            | {"id": number, "tags": chance.sample(_TEXTS[1:8], chance.randint(0, 3))}
            | ({"s": _TEXTS[number]} if number < len(_TEXTS) else {})
        )
    return rows


def filled(form, chance, depth):
    def operand(found):
        return filled(
            chance.choice((FORMS if depth and chance.random() < 0.7 else LEAVES)[found[1]]), chance, depth - 1
        )

    return re.sub(r"\{([A-Z])\}", operand, form)


def every_form():
    chance = random.Random(0)
    return [filled(form, chance, 0) for forms in FORMS.values() for form in forms]


def drawn(seed, count):
    chance = random.Random(seed)
    return [filled(chance.choice(FORMS[chance.choice(list(FORMS))]), chance, 1) for _ in range(count)]
