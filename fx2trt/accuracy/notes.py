"""Collects the sentences that say what verification left out, and logs each once."""

import logging

from fx2trt.errors import EagerError, PathError

_LOGGER = logging.getLogger("fx2trt")


class Notes:
    def __init__(self) -> None:
        self.sentences: list[str] = []

    def leave_out(self, what: str, reason: object, level: int = logging.WARNING) -> None:
        if isinstance(reason, EagerError):
            reason, level = f"PyTorch raises {type(reason.__cause__).__name__}", logging.INFO
        elif isinstance(reason, PathError):
            reason, level = "the generated values take another path through the model", logging.INFO
        first_line = str(reason).partition("\n")[0].removesuffix(".")
        self.add(f"Left out: {what}: {first_line}.", level)

    def add(self, note: str, level: int = logging.INFO) -> None:
        if note not in self.sentences:
            self.sentences.append(note)
            _LOGGER.log(level, "Verification: %s", note)
