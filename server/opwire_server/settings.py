"""What the front tells a worker when it starts it."""

import json
from dataclasses import asdict, dataclass

from opwire_server.limits import Limits


@dataclass(frozen=True)
class WorkerSettings:
    threads: int | None
    lease: float  # Seconds. 0 is for good.
    log_level: str
    log_format: str
    limits: Limits

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> "WorkerSettings":
        values = json.loads(text)
        return cls(**values | {"limits": Limits(**values["limits"])})
