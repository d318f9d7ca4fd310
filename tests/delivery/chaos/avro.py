"""Quicker than fastavro, for millions of messages."""


def avro_longs(*numbers):
    encoded = bytearray()
    for number in numbers:
        bits = (number << 1) ^ (number >> 63)
        while bits > 0x7F:
            encoded.append(bits & 0x7F | 0x80)
            bits >>= 7
        encoded.append(bits)
    return bytes(encoded)
