"""The daemon logs to standard error, in the journal's form when that is where it leads."""

import logging
import os
import sys

_SYSLOG_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}
_SYSLOG_ERROR = 3


class _JournalFormatter(logging.Formatter):
    """This log formatter starts each line with its syslog level, such as `<6>`, for systemd.

    `start_logging` uses it when standard error leads to the journal.
    """

    def format(self, record: logging.LogRecord) -> str:
        """Return a record's text, with its syslog priority before every line."""
        priority = _SYSLOG_PRIORITIES.get(record.levelno, _SYSLOG_ERROR)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def start_logging(level: str) -> None:
    """Send all logging at or above `level` to standard error, replacing any earlier setup."""
    stream = os.fstat(sys.stderr.fileno())
    handler = logging.StreamHandler()
    if os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}":
        handler.setFormatter(_JournalFormatter("%(name)s: %(message)s"))
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
