"""TFRecord files made without Headrace's code."""

import gzip
import struct
import zlib

PACK = {"none": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


def _table_entry(crc):
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc


TABLE = [_table_entry(byte) for byte in range(256)]


def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(length):
    return struct.pack("<Q", length) + checksum(struct.pack("<Q", length))


def framed(records):
    return b"".join(header(len(record)) + record + checksum(record) for record in records)


def write(path, records, compression="none"):
    path.write_bytes(PACK[compression](framed(records)))
    return str(path)


def numbered(prefix, count):
    return [f"{prefix}{index}".encode() for index in range(count)]
