"""Log formats."""

import logging
from datetime import UTC, datetime

import orjson

from tensorserve.settings import Settings


class JsonFormatter(logging.Formatter):
    def __init__(self, worker: int | None) -> None:
        super().__init__()
        self._worker = worker

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "worker": self._worker,
            "message": record.getMessage().encode(errors="replace").decode(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return orjson.dumps(entry).decode()


def configure_logging(settings: Settings, worker: int | None) -> None:
    """`worker` counts from 1, and is None in the supervisor of several."""
    handler = logging.StreamHandler()
    who = f"worker {worker}" if worker else "supervisor"
    text = logging.Formatter(f"%(asctime)s %(levelname)s [{who}] %(message)s")
    handler.setFormatter(JsonFormatter(worker) if settings.log_json else text)
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
