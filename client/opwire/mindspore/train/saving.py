"""The callback that saves checkpoints as training goes on."""

import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from opwire.array_api.arguments import require_choice
from opwire.mindspore.train.callbacks import Callback, RunContext
from opwire.mindspore.train.checkpoints import save_checkpoint

__all__ = ["CheckpointConfig", "ModelCheckpoint"]


@dataclass
class CheckpointConfig:
    """Steps come before seconds, and a number of files before minutes."""

    save_checkpoint_steps: int | None = 1
    save_checkpoint_seconds: int | None = 0
    keep_checkpoint_max: int | None = 5
    keep_checkpoint_per_n_minutes: int | None = 0
    integrated_save: bool = True
    async_save: bool | str = False
    saved_network: Any = None
    append_info: list[Any] | None = None
    enc_key: bytes | None = None
    enc_mode: str = "AES-GCM"
    exception_save: bool = False
    crc_check: bool = False
    format: str = "ckpt"

    def __post_init__(self) -> None:
        require_choice("CheckpointConfig: format", self.format, ("ckpt", "safetensors"))
        self.append_dict: dict[str, Any] = {}
        for item in self.append_info or ():
            if not isinstance(item, dict):
                require_choice("CheckpointConfig: append_info", item, ("epoch_num", "step_num"))
            self.append_dict |= item if isinstance(item, dict) else {item: 0}


class ModelCheckpoint(Callback):
    """Writes PREFIX-EPOCH_STEP.ckpt. It removes only files that it wrote itself."""

    def __init__(
        self, prefix: Any = "CKP", directory: Any = None, config: CheckpointConfig | None = None
    ) -> None:
        if not callable(prefix) and "/" in prefix:
            raise ValueError(f"ModelCheckpoint: prefix is {prefix!r}; expected no '/' in it")
        self._config, self._prefix = config or CheckpointConfig(), prefix
        self._directory = directory if callable(directory) else Path(directory or ".").absolute()
        if not callable(directory):
            self._directory.mkdir(parents=True, exist_ok=True)
            if not callable(prefix):
                self._prefix = _unused(prefix, self._directory)
        self.latest_ckpt_file_name = ""
        self._written: list[Path] = []
        self._run: Any = None
        self._saved_step, self._saved_time, self._kept_time = 0, time.monotonic(), 0.0

    def on_train_begin(self, run_context: RunContext) -> None:
        self._saved_step = run_context.original_args().cur_step_num

    def step_end(self, run_context: RunContext) -> None:
        run = self._run = run_context.original_args()
        steps, seconds = self._config.save_checkpoint_steps, self._config.save_checkpoint_seconds
        if steps:
            is_due = run.cur_step_num >= self._saved_step + steps
        else:
            is_due = bool(seconds and time.monotonic() >= self._saved_time + seconds)
        if is_due:
            self._save(run)

    def end(self, run_context: RunContext) -> None:
        if (run := run_context.original_args()).cur_step_num != self._saved_step:
            self._save(run)

    def __exit__(self, *error: object) -> None:
        if error[0] is not None and self._config.exception_save and self._run is not None:
            self._save(self._run, "_breakpoint")

    def _save(self, run: Any, ending: str = "") -> None:
        config, step = self._config, (run.cur_step_num - 1) % run.batch_num + 1
        folder = Path(self._directory(run)) if callable(self._directory) else self._directory
        stem = (
            self._prefix(run)
            if callable(self._prefix)
            else f"{self._prefix}-{run.cur_epoch_num}_{step}"
        )
        folder.mkdir(parents=True, exist_ok=True)
        path, extras = folder / f"{stem}{ending}.{config.format}", dict(config.append_dict)
        for key in extras.keys() & {"epoch_num", "step_num"}:
            extras[key] += run[f"cur_{key}"]
        save_checkpoint(
            config.saved_network or run.train_network,
            path,
            append_dict=extras,
            enc_key=config.enc_key,
            crc_check=config.crc_check,
            format=config.format,
        )
        self._saved_step, self._saved_time = run.cur_step_num, time.monotonic()
        self.latest_ckpt_file_name = run["latest_ckpt_file"] = str(path)
        self._written = [*(x for x in self._written if x != path), path]
        self._remove_old()

    def _remove_old(self) -> None:
        most, minutes = self._config.keep_checkpoint_max, self._config.keep_checkpoint_per_n_minutes
        if not most and minutes:
            if not self._kept_time or self._saved_time >= self._kept_time + 60 * minutes:
                self._kept_time = self._saved_time
                self._written.pop()  # so it stays
            most = 1
        while most and len(self._written) > most:
            self._written.pop(0).unlink(missing_ok=True)


def _unused(prefix: str, folder: Path) -> str:
    """The prefix, with a number after it if an earlier run has left files under it."""
    used = {path.name.rpartition("-")[0] for path in folder.iterdir()}
    return next(x for n in count() if (x := f"{prefix}_{n}" if n else prefix) not in used)
