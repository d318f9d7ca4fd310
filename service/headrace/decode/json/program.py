"""The tables that tell the kernel how to read tokens as one reader schema.

A *place* is where a value may stand: the top, a field, an array's item or a map's value. For each kind of
token it names a *step*, which reads that value as one type. So a null, a type check and most unions cost
one look-up. Only where several branches take the same kind does a CHOOSE step try each of them.
"""

from typing import NamedTuple

import numpy as np

from headrace.decode.json.scanner import FIRST_UNREADABLE
from headrace.kernels.jit import Ints

# A place's first columns are the steps for each kind, with one for all the unreadable kinds.
(
    IS_READ,  # Whether any selected feature is at or under it.
    UNCHECKED,  # The step for a value of any other kind, where only the mask is selected.
    NAMES_BRANCHES,  # Whether it is a union, whose value Avro's JSON encoding wraps in the branch's name.
    OBJECT_CHOICE,  # A CHOOSE step for all of the union's branches that take an object.
    KEY_START,  # A field's name, in the text.
    KEY_LENGTH,
    DEFAULT,  # The token that stands in for a missing key.
    DEFAULT_BYTES,
    BLANK,  # In a row that may be partial, the token for a null, or for a missing key with no default.
    CONSTANTS,  # The token of an array of the values that tell this record from others in a union.
    PLACE_COLUMNS,
) = range(FIRST_UNREADABLE + 1, FIRST_UNREADABLE + 12)

# Columns of a step. KIND_BITS has a bit for each kind that it takes. The last three are for times.
OP, SLOT, MASK, HAS_FEATURES, KIND_BITS, FIRST, LENGTH, OTHER = range(8)
CLOCK, TEXT_SCALE, TEXT_ONLY, STEP_COLUMNS = range(OTHER + 1, OTHER + 5)
LEVEL = SLOT

(
    BOOLEAN,
    INT,
    LONG,
    DOUBLE,
    STRING,
    BYTES,  # Latin-1, of LENGTH characters if that is not NONE.
    DECIMAL_BYTES,  # As BYTES. They are a decimal's integer.
    ENUM,  # OTHER is the token of its default.
    JSON_TEXT,
    VERBATIM,  # The value's text as it is written.
    ARRAY,  # Its items are at the place FIRST.
    MAP,  # Its values are at the place FIRST. LENGTH is the slot of its keys. OTHER's fields are left out.
    RECORD,  # Its fields are LENGTH places from FIRST. OTHER is the MAP for the rest of its keys.
    CHOOSE,  # Among LENGTH steps, from FIRST in the candidates.
) = range(14)
KEY_SLOT = LENGTH

# In place of a step. NONE is also for any other column that has nothing to say.
NONE, NOTHING, WRONG = -1, -2, -3

NULL_TOKEN = 0
TOP_PLACE = 0


class Program(NamedTuple):
    places: Ints
    steps: Ints
    candidates: Ints
    names: Ints
    """A name table. Under a step are its fields or symbols. Under `~place` are the names of its branches."""


# Columns of the table of plans. Each slot's scale follows them: a multiplier, or a divisor with a minus.
UNWRAPS, FILLS_BLANKS, SCALES = range(3)


def plan_row(slots: int) -> Ints:
    return np.array([False, False, *[1] * slots], np.int64)
