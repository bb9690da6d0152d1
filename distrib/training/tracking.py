"""What the first rank shows while a phase trains: a progress bar and TensorBoard scalars."""

from contextlib import ExitStack

from distrib import console, files


class Tracker:
    def __init__(self, folder: files.Location, phase: str, step: int, limit: int) -> None:
        self._bar = console.progress(phase, limit, "step", initial=step)
        self._writer, self._uploading = None, ExitStack()
        self._shown: dict[str, str] = {}
        if console.is_first_rank():
            from torch.utils.tensorboard import SummaryWriter

            local = self._uploading.enter_context(files.uploading(folder / phase))
            # Points past a resumed step belong to work that is about to be redone.
            self._writer = SummaryWriter(str(local), purge_step=step + 1)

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
        self._uploading.close()
