"""What a training runner writes, and when; and going on from it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import numpy as np

from oarlock import Tensor, static
from oarlock.extension.files import kept_restorers
from oarlock_runner._checkpoints import (
    Checkpoint,
    last_epoch_in,
    phase_name_in,
    publish,
    read_index,
    sole_writer,
    unfinished_folder,
    write_index,
)
from oarlock_runner._context import Context
from oarlock_runner._settings import check_resuming, data_of, settings_of, start_of
from oarlock_runner._warm_start import match
from oarlock_runner._wording import nearest

if TYPE_CHECKING:
    from oarlock_runner._building import Builder
    from oarlock_runner._config.schema import RunnerConfig
    from oarlock_runner._phase import Phase


def is_due(epoch: int, interval: int, epochs: int | None) -> bool:
    return epoch + 1 == epochs or (interval != 0 and (epoch + 1) % interval == 0)


def folders_of(runner: RunnerConfig) -> list[Path]:
    paths = (runner.save_checkpoint_path, runner.save_step_path, runner.save_inference_path)
    return [] if runner.is_infer else list(dict.fromkeys(path.resolve() for path in paths if path))


def exported_tensors(phase: Phase, runner: RunnerConfig) -> tuple[list[Tensor], list[Tensor]]:
    """The feeds and fetches of a saved model: by default, the prediction and what it needs."""
    known = {tensor.name: tensor for tensor in phase.main_program.list_vars()}
    for name in (*runner.save_inference_feed_varnames, *runner.save_inference_fetch_varnames):
        if name not in known:
            raise ValueError(f"the model has no variable {name!r} to save; {nearest(name, known)}")
    fetches = [known[name] for name in runner.save_inference_fetch_varnames]
    if not fetches:
        if phase.outputs is None or phase.outputs.prediction is None:
            raise ValueError("the model has no prediction to save; set save_inference_fetch_varnames")
        fetches = [phase.outputs.prediction]
    needed, feeds = {tensor.name for tensor in fetches}, set[str]()
    for node in reversed(phase.main_program.nodes):
        if any(value.name in needed for value in node.outputs):
            needed.update(value.name for value in node.inputs)
            feeds.update(value.name for value in node.inputs if value.kind == "feed")
    names = runner.save_inference_feed_varnames or [name for name in known if name in feeds]
    if missing := [name for name in known if name in feeds and name not in names]:
        raise ValueError(
            f"the saved model needs {missing} too; add them, or leave save_inference_feed_varnames out"
        )
    return [known[name] for name in names], fetches


@attrs.frozen
class Saver:
    builder: Builder
    runner: RunnerConfig
    context: Context
    _data: dict[str, dict[str, str]] = attrs.field(factory=dict, init=False)  # as training found it
    _start: dict[str, str] = attrs.field(factory=dict, init=False)

    @contextlib.contextmanager
    def claiming_folders(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.context.fleet.rank == 0 and not self.context.fleet.is_server:
                for folder in folders_of(self.runner):
                    stack.enter_context(sole_writer(folder))
            self.context.fleet.require_same_run(self._description, self._shared_folders())
            if self.runner.save_checkpoint_path and not self.runner.is_infer:
                self.context.resume_from = last_epoch_in(self.runner.save_checkpoint_path)
            yield

    def _description(self) -> dict[str, object]:
        data = data_of(self.builder, self.runner)
        return {
            **settings_of(self.builder, self.runner),
            **{key: getattr(self.runner, key) for key in ("epochs", "server_num", "distribute_strategy")},
            **{f"the data of {phase}": list(files.values()) for phase, files in data.items()},
        }

    def _shared_folders(self) -> list[Path]:
        """Every process reads a checkpoint to resume, and servers write their parts of each."""
        runner = self.runner
        others = [runner.save_step_path, runner.save_inference_path] if self.context.fleet.servers else []
        return [path for path in (runner.save_checkpoint_path, *others) if path and not runner.is_infer]

    def resume(self) -> None:
        context, path = self.context, self.context.resume_from
        is_first = context.fleet.rank == 0
        if is_first and not self.runner.is_infer and self.runner.save_checkpoint_path:
            self._data.update(data_of(self.builder, self.runner))
            self._start.update(start_of(self.runner, path))
        if path is None:
            return
        changes = check_resuming(self.builder, self.runner, path) if is_first else []
        remedy = f"To start afresh, move {path.parent} away or choose another save_checkpoint_path"
        try:
            index = read_index(path)
            context.say(f"resuming after epoch {int(path.name)}. {remedy}")
            for phase in context.phases:
                phase.init_phase = None  # that is about init_model_path
                saved = index["phases"][phase_name_in(index, phase, path)]
                if len(context.phases) > 1 and phase.name not in index["phases"]:
                    raise ValueError(f"{path} has no phase {phase.name!r}")
                context.warm_start(phase, path, whole_model=True)
                for restore in kept_restorers(phase.main_program, saved["kept"]):
                    restore()
        except ValueError as error:
            error.add_note(f"This was to resume from {path}. {remedy}.")
            raise
        context.current_epoch = int(path.name) + 1
        if changes:
            warnings.warn(
                f"{path} was trained with other settings: {'; '.join(changes)}. The new ones hold from epoch "
                f"{context.current_epoch}. {remedy}",
                stacklevel=2,
            )

    def export_if_missing(self) -> None:
        """For a finished run that is given a `save_inference_path` afterwards."""
        path, exports = self.context.resume_from, self.runner.save_inference_path
        if path and exports and self.context.fleet.rank == 0 and not (exports / path.name).exists():
            for phase in self.context.phases:
                self._export(phase, path, exports / path.name / phase.name)
            self.context.say(f"saved the model in {exports / path.name}")

    def after_step(self, epoch: int, steps: int) -> None:
        runner = self.runner
        if runner.save_step_path and steps % runner.save_step_interval == 0 and self.context.fleet.rank == 0:
            with self._written(
                runner.save_step_path, name := f"epoch_{epoch}_batch_{steps}", epoch
            ) as folder:
                publish(folder, name)

    def after_epoch(self, epoch: int) -> Path | None:
        """Returns the new checkpoint, if one is due."""
        runner, saved = self.runner, None
        saves = (
            runner.save_checkpoint_path
            if is_due(epoch, runner.save_checkpoint_interval, runner.epochs)
            else None
        )
        exports = (
            runner.save_inference_path
            if is_due(epoch, runner.save_inference_interval, runner.epochs)
            else None
        )
        if (parent := saves or exports) and self.context.fleet.rank == 0:
            with self._written(parent, str(epoch), epoch) as folder:
                try:  # first, since a run that is killed after the checkpoint does not come back here
                    for phase in self.context.phases if exports else ():
                        self._export(phase, folder, Path(exports or "", str(epoch), phase.name))
                finally:
                    saved = publish(folder, str(epoch)) if saves else None
        self.context.fleet.total(np.zeros(1))  # nobody trains on while the servers write
        return saved

    @contextlib.contextmanager
    def _written(self, parent: Path, name: str, epoch: int) -> Iterator[Path]:
        with unfinished_folder(parent, name) as folder:
            saved = {phase: self.context.fleet.write(phase, folder) for phase in self.context.phases}
            settings = settings_of(self.builder, self.runner) | self._start
            write_index(folder, saved, epoch, settings, self._data)
            yield folder

    def _export(self, trained: Phase, checkpoint: Path, target: Path) -> None:
        """By way of the checkpoint, which is the one place that has the whole of every table."""
        phase = self.builder.empty_phase(self.builder.config.phases[trained.name])
        self.builder.record(phase, self.runner, is_infer=True).init_phase = None
        saved = Checkpoint(checkpoint).phase_for(phase)
        Context(phase, exe=self.context.exe).fleet.load(
            phase, saved.only(match(phase, saved, None, True).loaded)
        )
        with static.scope_guard(phase.scope):
            static.save_inference_model(
                target, *exported_tensors(phase, self.runner), program=phase.main_program
            )
