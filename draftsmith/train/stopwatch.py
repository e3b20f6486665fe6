"""Where a step's time goes, measured without making the host wait for the GPU."""

import time
from collections import defaultdict

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.is_gpu = device.type == "cuda"
        self._laps: list[tuple[str | None, float | torch.cuda.Event]] = []

    def lap(self, name: str | None) -> None:
        """Charge the time since the last lap to `name`, or to nothing."""
        if self.is_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        self._laps.append((name, event if self.is_gpu else time.perf_counter()))

    def read(self) -> dict[str, float]:
        """Seconds by name since the last reading."""
        if self.is_gpu:
            torch.cuda.synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (_, start), (name, end) in zip(self._laps, self._laps[1:], strict=False):
            if name:
                seconds[name] += start.elapsed_time(end) / 1000 if self.is_gpu else end - start  # type: ignore[union-attr, operator, arg-type]
        self._laps = self._laps[-1:]
        return seconds
