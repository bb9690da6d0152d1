"""What the first rank shows while a phase trains: a progress bar and TensorBoard scalars."""

from pathlib import Path

from distrib import console


class Tracker:
    def __init__(self, folder: Path, phase: str, step: int, limit: int) -> None:
        self._bar = console.progress(phase, limit, "step", initial=step)
        self._writer = None
        self._shown: dict[str, str] = {}
        if console.is_first_rank():
            from torch.utils.tensorboard import SummaryWriter

            # Points past a resumed step belong to work that is about to be redone.
            self._writer = SummaryWriter(str(folder / phase), purge_step=step + 1)

    def advance(self) -> None:
        self._bar.update()

    def record(self, step: int, **scalars: float) -> None:
        if self._writer:
            for name, value in scalars.items():
                self._writer.add_scalar(name, value, step)
                self._shown[name] = f"{value:.4g}"
            self._bar.set_postfix(self._shown, refresh=False)

    def close(self) -> None:
        self._bar.close()
        if self._writer:
            self._writer.close()
