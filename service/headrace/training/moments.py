"""Reads the times that `start`, `stop` and `between` take."""

from datetime import UTC, date, datetime

from headrace.errors import ConfigError

Moment = datetime | date | str


def as_datetime(
    moment: object, option: str, expected: str = "a time such as 2026-01-31T12:00:00Z"
) -> datetime:
    """With no zone it is in UTC. A number is refused: it could be seconds, milliseconds or an offset."""
    try:
        parsed = datetime.fromisoformat(moment.isoformat() if isinstance(moment, date) else moment)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ConfigError(f"{option}: expected {expected}, not {moment!r}") from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)
