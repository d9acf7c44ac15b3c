"""One table with every BigQuery type, and with the values that some Hive gets wrong in some format."""

from bq2hive.sandbox.loading import parse_fields

_TEXTS = ["it's", "50%", "${env:HOME}", "a;b", "a\nb\r\n", "\x01\t\x02\x1f", "\\N", "", " é日本😀 ", "back\\", "NULL"]
_COLUMNS = {
    "flag BOOL": [True, False, None],
    "big INT64": [-(2**63), 2**63 - 1, 0, None],
    "real FLOAT64": ["NaN", "Infinity", "-Infinity", "5e-324", "1.7976931348623157e308", "0.1", "-0.0", "2e-3", None],
    "num NUMERIC": [
        "12345678901234567890.123456789",
        "-99999999999999999999999999999.999999999",
        "0.000000001",
        "0",
        None,
    ],
    "money NUMERIC(9, 2)": ["1234567.89", "-0.01", None],
    "huge BIGNUMERIC": [
        "1" + "0" * 38,
        "0." + "0" * 37 + "1",
        "-578960446186580977117854925043439539266.34992332820282019728792003956564819968",
        "0",
        None,
    ],
    "wide BIGNUMERIC(38, 20)": ["123456789012345678.12345678901234567891", None],
    "words STRING": [*_TEXTS, None],
    "blob BYTES": ["AP8K", "", "UVVKRA==", None],
    "day DATE": ["0001-01-01", "9999-12-31", "1969-12-31", "2024-02-29", "1582-10-04", "1000-03-01", None],
    "lost_day DATE": ["1582-10-10", "2024-01-01"],
    "moment TIMESTAMP": [
        "2024-01-15 12:00:00",
        "2024-07-01 08:00:00",
        "0001-01-01 00:00:00",
        "9999-12-31 23:59:59.999999",
        None,
    ],
    "clock DATETIME": [
        "2024-03-01 10:20:30.123456",
        "2024-07-01 08:00:00",
        "1900-01-01 00:00:00",
        "1753-01-01 00:00:00",
        None,
    ],
    "early TIMESTAMP": ["1960-01-01 00:00:00.250", "2024-01-01 00:00:00"],
    "eve TIMESTAMP": ["1969-12-31 23:59:59.500", "2024-01-01 00:00:00"],
    "skipped TIMESTAMP": ["2024-03-10 02:30:00", "2024-01-01 00:00:00"],
    "pico TIMESTAMP(12)": ["2024-01-01 00:00:00.123456789012+00", None],
    "tod TIME": ["00:00:00", "23:59:59.999999", "12:30:00.500", None],
    "doc JSON": [{"a": [1, None, "x\ny"]}, "text", None],
    "place GEOGRAPHY": ["POINT(1 2)", None],
    "span INTERVAL": ["10000-0 3660000 87840000:0:0", "-0-1 -2 -3:4:5.000006", None],
    "stay RANGE<DATE>": [{"start": "2024-01-01", "end": "2024-02-01"}, {"start": "2024-01-01"}, {}, None],
    "numbers ARRAY<INT64>": [[], [1], [1, 2, 3]],
    "tags ARRAY<STRING>": [_TEXTS, [], [""], ["", ""]],
    "totals STRUCT<timeOnSite INT64, label STRING>": [{"timeOnSite": 7, "label": "x"}, None, {}],
}
_NESTED = {
    "singles ARRAY<STRUCT<only INT64>>": [[{"only": 1}, {}], [], [{}]],
    "deep STRUCT<inner STRUCT<x FLOAT64, b BYTES>, "
    "items ARRAY<STRUCT<n NUMERIC, h BIGNUMERIC, t TIME, ds ARRAY<DATE>>>>": [
        {
            "inner": {"x": "NaN", "b": "AAE="},
            "items": [{"n": "1.5", "h": "0.25", "t": "01:02:03", "ds": ["0001-01-01"]}, {}],
        },
        {"items": []},
        None,
        {"inner": {"x": "-0.0"}, "items": [{"ds": ["2024-01-01", "9999-12-31"]}]},
    ],
    "waits ARRAY<STRUCT<label STRING, wait INTERVAL>>": [[{"label": "a", "wait": "0-1 2 3:4:5"}, {"label": "b"}], []],
}
NOT_FOR_THE_CONNECTOR = ("huge", "pico", "span", "stay", "moment", "deep", "waits")


def table(nested=True, without=()):
    """Hive reads a table with nested columns in another way than one without, so both are worth trying."""
    columns = {
        name: values
        for name, values in (_COLUMNS | (_NESTED if nested else {})).items()
        if name.split()[0] not in without
    }
    rows = [
        {"id": number} | {name.split()[0]: values[number % len(values)] for name, values in columns.items()}
        for number in range(12)
    ]
    return parse_fields(", ".join(["id INT64", *columns])), rows


def long_table():
    group = [{"name": f"a_rather_long_field_name_{n}", "type": "INT64"} for n in range(60)]
    children = [
        {"name": "kept", "type": "INT64"},
        *({"name": f"g{n}", "type": "RECORD", "fields": group} for n in range(3)),
    ]
    row = {"hits": [{"kept": 1} | {f"g{n}": {"a_rather_long_field_name_7": n} for n in range(3)}]}
    return [{"name": "hits", "type": "RECORD", "mode": "REPEATED", "fields": children}], [row]
