"""Random schemas and values, from fixed seeds, through a real Hive."""

import base64
import random
import struct
from datetime import date, datetime, timedelta

import pytest

from expected import assert_hive_holds


def _decimal(chance, whole, places):
    fraction = "".join(chance.choices("0123456789", k=chance.randint(0, places))).rstrip("0")
    text = str(chance.randrange(10 ** chance.randint(1, whole))) + f".{fraction}" * bool(fraction)
    return "-" * (chance.random() < 0.3 and text != "0") + text


def _moment(chance):
    """Noon-ish, and whole seconds before 1970, so that every Hive has some right encoding for it."""
    moment = datetime(
        chance.choice([1, 1200, 1700, 1950, 2024, 9999]), chance.randint(1, 12), chance.randint(1, 28), 12
    )
    return (
        moment + timedelta(seconds=chance.randrange(3600), microseconds=chance.randrange(10**6) * (moment.year > 1970))
    ).isoformat(" ")


_MAKERS = {
    "BOOL": lambda chance: chance.random() < 0.5,
    "INT64": lambda chance: chance.randrange(-(2**63), 2**63) >> chance.choice([0, 30, 60]),
    "FLOAT64": lambda chance: repr(struct.unpack("d", chance.randbytes(8))[0]),
    "STRING": lambda chance: "".join(chance.choices("ab ,'\"\\\n\t\x01\x02$%{;é日😀", k=chance.randrange(1, 8))),
    "BYTES": lambda chance: base64.b64encode(chance.randbytes(chance.randrange(1, 7))).decode(),
    "NUMERIC": lambda chance: _decimal(chance, 29, 9),
    "BIGNUMERIC": lambda chance: _decimal(chance, 38, 38),
    "DATE": lambda chance: date.fromisoformat(_moment(chance)[:10]).isoformat(),
    "TIMESTAMP": _moment,
    "DATETIME": _moment,
    "TIME": lambda chance: f"{chance.randrange(24):02}:00:59" + chance.choice(["", ".120", ".000001"]),
}


def _field(chance, name, depth):
    mode = "REPEATED" if chance.random() < 0.3 else "NULLABLE"
    if depth and chance.random() < 0.35:
        children = [_field(chance, f"F{number}x", depth - 1) for number in range(chance.randint(1, 3))]
        return {"name": name, "type": "RECORD", "mode": mode, "fields": children}
    return {"name": name, "type": chance.choice(list(_MAKERS)), "mode": mode}


def _value(chance, field, in_array=False):
    if field["mode"] == "REPEATED" and not in_array:
        return [_value(chance, field, True) for _ in range(chance.choice([0, 1, 2]))]
    if not in_array and chance.random() < 0.25:
        return None
    if field["type"] == "RECORD":
        return {child["name"]: _value(chance, child) for child in field["fields"]}
    return _MAKERS[field["type"]](chance)


def random_table(seed):
    chance = random.Random(seed)
    fields = [_field(chance, f"c{number}", seed % 4) for number in range(chance.randint(2, 6))]
    count = 2500 if seed % 4 == 0 else 25  # past Hive's batches of 1,024 rows
    rows = [{"id": number} | {field["name"]: _value(chance, field) for field in fields} for number in range(count)]
    return [{"name": "id", "type": "INT64"}, *fields], rows


@pytest.mark.hives("spark", "2.3", "3.1", "4.0")
@pytest.mark.long("2.3", "4.0")
def test_random_tables_arrive_whole(rig):
    first = {"spark": 0, "2.3": 100, "3.1": 200, "4.0": 300}[rig.hive]
    tables = {f"t{seed}": random_table(seed) for seed in range(first, first + 9)}
    for name, (fields, rows) in tables.items():
        rig.load(name, fields, rows)
    ways = [{}, {"format": "orc"}, {"route": "jdbc"}] if rig.hive != "spark" else [{}]
    rig.publish(*({"source": name} | ways[n % len(ways)] for n, name in enumerate(tables)), verify=True)
    for name, (fields, rows) in tables.items():
        assert_hive_holds(rig, name, fields, rows)
