"""One progress bar over all the members that a call solves."""

import math
import time
from typing import Any

_PATIENCE = 3.0  # seconds


class Progress:
    """With `wanted` None, the bar appears only once the work has gone on for a while."""

    def __init__(self, wanted: bool | None) -> None:
        self._delay = _PATIENCE if wanted is None else 0.0 if wanted else math.inf
        self._began: float | None = None  # at the first result, since a compilation announces itself
        self._bar: Any = None
        self._total, self._note, self.done = 0, "", 0

    def expect(self, total: int, note: str = "") -> None:
        self._total, self._note = total, note
        if self._delay == 0:
            self.show(self.done)

    def show(self, done: int) -> None:
        self.done, self._began = done, self._began or time.monotonic()
        if self._bar is None and time.monotonic() - self._began >= self._delay:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=self._total, initial=done, unit="solve")
        if self._bar is not None:
            self._bar.total = self._total
            self._bar.set_postfix_str(self._note, refresh=False)
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
