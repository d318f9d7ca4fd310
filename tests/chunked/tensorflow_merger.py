"""Runs TensorFlow's C++ Merger: `tensorflow_merger.py TYPE FILE.cpb ...` writes FILE.merged beside each.

It is reached through private symbols and aborts on some input, so tests run it in a process of its own.
"""

import ctypes
import importlib.util
import sys
from pathlib import Path

NO_MERGER = 77
OK_STATUS = 1
READ = (
    "_ZN10tensorflow5tools14proto_splitter6Merger21ReadChunkedFromString"
    "ESt17basic_string_viewIcSt11char_traitsIcEEPN6google8protobuf7MessageE"
)
SERIALIZE = "_ZNK6google8protobuf11MessageLite17SerializeAsStringB5cxx11Ev"


def main(type_name, *paths):
    folder = Path(importlib.util.find_spec("tensorflow").origin).parent
    try:
        library = ctypes.CDLL(str(folder / "libtensorflow_framework.so.2"))
        construct = library[f"_ZN10tensorflow{len(type_name)}{type_name}C1EPN6google8protobuf5ArenaE"]
        read, serialize = library[READ], library[SERIALIZE]
    except (OSError, AttributeError):
        sys.exit(NO_MERGER)
    for path in map(Path, paths):
        message, status, text = (ctypes.c_uint64 * 128)(), ctypes.c_uint64(), (ctypes.c_uint64 * 4)()
        data = path.read_bytes()
        construct(message, None)
        read(ctypes.byref(status), ctypes.c_size_t(len(data)), data, message)
        if status.value != OK_STATUS:
            sys.exit(f"the Merger refused {path}")
        serialize(text, message)
        path.with_suffix(".merged").write_bytes(ctypes.string_at(text[0], text[1]))


if __name__ == "__main__":
    main(*sys.argv[1:])
