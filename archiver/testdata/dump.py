"""Prints the records of Avro containers, read by Apache's library, one to a line."""

import struct
import sys

from avro.datafile import DataFileReader
from avro.io import DatumReader


def spell(v):
    if v is None:
        return "null"
    if isinstance(v, bool):
        return str(v).lower()
    if isinstance(v, float):
        return "NaN" if v != v else "f" + struct.pack(">d", v).hex()
    if isinstance(v, str):
        return "s" + v.encode().hex()
    if isinstance(v, bytes):
        return "b" + v.hex()
    if isinstance(v, list):
        return "[" + ",".join(map(spell, v)) + "]"
    if isinstance(v, dict):
        return "{" + ",".join(map(spell, v.values())) + "}"
    return str(v)


for name in sys.argv[1:]:
    with DataFileReader(open(name, "rb"), DatumReader()) as records:
        for record in records:
            print(" ".join(f"{field}={spell(v)}" for field, v in record.items()))
