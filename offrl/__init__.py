"""Offline reinforcement learning: collect datasets, train from them, fine-tune online.

The names below are the public interface. They load on first use, so that reading a store does not pay for
importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offrl.data.arrays import from_arrays as from_arrays
    from offrl.data.cache import cache as cache
    from offrl.data.checks.check import check as check
    from offrl.data.dataset import Dataset as Dataset
    from offrl.data.edit import filter as filter
    from offrl.data.edit import merge as merge
    from offrl.data.edit import relabel as relabel
    from offrl.data.edit import split as split
    from offrl.data.open import info as info
    from offrl.data.open import open_dataset as open_dataset
    from offrl.envs.recording import RecordDataset as RecordDataset
    from offrl.errors import DivergedError as DivergedError
    from offrl.errors import OffrlError as OffrlError
    from offrl.errors import OffrlWarning as OffrlWarning
    from offrl.evaluation.estimate import estimate as estimate
    from offrl.evaluation.evaluate import evaluate as evaluate
    from offrl.learners.learner import Learner as Learner
    from offrl.learners.learner import LearnerSettings as LearnerSettings
    from offrl.models.acting.policy import Policy as Policy
    from offrl.models.acting.policy import load_policy as load_policy
    from offrl.models.settings import list_settings as list_settings
    from offrl.nets.batch import Batch as Batch
    from offrl.nets.distributions import TanhGaussian as TanhGaussian
    from offrl.nets.networks import Target as Target
    from offrl.replay.loader import Loader as Loader
    from offrl.replay.ring import RingBuffer as RingBuffer
    from offrl.reports.report import report as report
    from offrl.runs.run import Run as Run
    from offrl.runs.run import open_run as open_run
    from offrl.settings import setting as setting
    from offrl.shipping.export import export as export
    from offrl.shipping.predict import predict as predict
    from offrl.training.agent import Agent as Agent
    from offrl.training.finetune import finetune as finetune
    from offrl.training.resume import resume as resume
    from offrl.training.train import train as train
    from offrl.workflows.collect import collect as collect
    from offrl.workflows.convert import convert as convert
    from offrl.workflows.demo import demo as demo
    from offrl.workflows.improve.steps import improve as improve
    from offrl.workflows.publish import publish as publish
    from offrl.workflows.sweep import Sweep as Sweep
    from offrl.workflows.sweep import sweep as sweep

_HOMES = {
    "Agent": "training.agent",
    "Batch": "nets.batch",
    "Dataset": "data.dataset",
    "DivergedError": "errors",
    "Learner": "learners.learner",
    "LearnerSettings": "learners.learner",
    "Loader": "replay.loader",
    "OffrlError": "errors",
    "OffrlWarning": "errors",
    "Policy": "models.acting.policy",
    "RecordDataset": "envs.recording",
    "RingBuffer": "replay.ring",
    "Run": "runs.run",
    "Sweep": "workflows.sweep",
    "TanhGaussian": "nets.distributions",
    "Target": "nets.networks",
    "cache": "data.cache",
    "check": "data.checks.check",
    "collect": "workflows.collect",
    "convert": "workflows.convert",
    "demo": "workflows.demo",
    "estimate": "evaluation.estimate",
    "evaluate": "evaluation.evaluate",
    "export": "shipping.export",
    "filter": "data.edit",
    "finetune": "training.finetune",
    "from_arrays": "data.arrays",
    "improve": "workflows.improve.steps",
    "info": "data.open",
    "merge": "data.edit",
    "relabel": "data.edit",
    "split": "data.edit",
    "list_settings": "models.settings",
    "load_policy": "models.acting.policy",
    "open_dataset": "data.open",
    "open_run": "runs.run",
    "predict": "shipping.predict",
    "publish": "workflows.publish",
    "report": "reports.report",
    "resume": "training.resume",
    "setting": "settings",
    "sweep": "workflows.sweep",
    "train": "training.train",
}
__all__ = [name for name in _HOMES if name != "filter"]  # `import *` must not hide the built-in


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("offrl")
    if name not in _HOMES:
        raise AttributeError(f"module 'offrl' has no attribute {name!r}")
    return getattr(import_module(f"offrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
