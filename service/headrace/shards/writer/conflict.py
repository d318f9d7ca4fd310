from headrace.errors import HeadraceError


class Conflict(HeadraceError):
    """What is buffered for a partition can no longer be committed. Drop it, and recover."""
