"""The metric that picks the best model, and whether lower or higher is better."""

import difflib
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from samestep.engine.protocols import DeclaresMetrics, Direction, NamesMetrics, implements
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.options import EvaluationOptions

_LOWER = """loss perplexity ppl error errors err bits bpb bpc bpd nll entropy ce xent kl divergence cost regret latency
    mse rmse nmse nrmse msle rmsle mae mape smape mase crps l1 l2 distance dist chamfer hausdorff hd95 emd mmd epe mpjpe
    ade fde absrel fid kid fvd fad lpips eer wer cer ter der fpr fnr far frr ece brier medr meanr"""
_HIGHER = """accuracy acc top1 top5 f1 auc auroc auprc precision recall r1 r5 r10 sensitivity specificity iou miou dice
    ap map map50 mrr ndcg psnr ssim snr bleu bleu4 rouge cider meteor match r2 mcc kappa correlation pearson spearman
    reward"""


def _words(metric: str) -> set[str]:
    """In `tpr_at_fpr` and `recall@5`, what follows only says where the metric is read."""
    measured = re.split(r"@|_at_", metric.lower())[0]
    return set(re.split(r"[^a-z0-9]+", measured))


def lower_is_better(metric: str) -> bool:
    words = _words(metric)
    is_a_loss = "loss" in metric.lower() and words.isdisjoint(_HIGHER.split())  # logloss, not gloss_accuracy
    return is_a_loss or not words.isdisjoint(_LOWER.split())


@dataclass(frozen=True)
class Criterion:
    name: str
    direction: Direction

    @classmethod
    def of(cls, args: EvaluationOptions, module: nn.Module, logger: Logger, sets: Sequence[str] = ()) -> "Criterion":
        """`sets` are the validation sets' names. A metric alone means the unnamed set's, or else the first set's."""
        name = args.criterion.removeprefix("val/")
        named = list(filter(None, sets))
        chosen, _, metric = name.partition("/")
        if chosen not in named or not metric:
            if named and metric:
                raise UserError(f"--criterion {name}: the validation sets are {', '.join(named)}, not {chosen}.")
            chosen, metric = "" if "" in sets or not sets else sets[0], name
        prefix = f"{chosen}/" if chosen else ""
        if metric == name and (others := [each for each in named if each != chosen]):
            logger.log_messages(f"val/{prefix}{metric} picks best/. For another set: --criterion {others[0]}/{metric}")
        return cls(prefix + metric, cls._direction(metric, args, module, logger))

    @staticmethod
    def _direction(name: str, args: EvaluationOptions, module: nn.Module, logger: Logger) -> Direction:
        """--criterion_direction, or else what the model declares, or else the usual one."""
        plain = re.sub(r"_\d+$", "", name)  # the metrics of a second validation loader end in _2
        declared = module.metric_directions if implements(module, DeclaresMetrics) else {}
        if implements(module, NamesMetrics):
            _check_name(plain if plain in module.metric_names else name, module.metric_names)
        direction = args.criterion_direction or declared.get(name) or declared.get(plain)
        if direction is not None:
            if direction not in ("min", "max"):
                raise UserError(f"The model's metric_directions gives {name} '{direction}'. Write 'min' or 'max'.")
            return direction
        is_lower = lower_is_better(name)
        choice = f"best/ is the model with the {'lowest' if is_lower else 'highest'} {name}"
        other = f"--criterion_direction {'max' if is_lower else 'min'} reverses that."
        if not is_lower and _words(name).isdisjoint(_HIGHER.split()):
            logger.warn(f"the model does not declare whether higher {name} is better, so {choice}. {other}")
        elif name != "loss":
            logger.log_messages(f"{choice}. {other}")
        return "min" if is_lower else "max"

    def value(self, metrics: Mapping[str, float]) -> float:
        _check_name(self.name, metrics)
        return metrics[self.name]

    def beats(self, metrics: Mapping[str, float], other: Mapping[str, float | None]) -> bool:
        worst = math.inf if self.direction == "min" else -math.inf
        score, to_beat = self.value(metrics), other.get(self.name)
        to_beat = worst if to_beat is None or math.isnan(to_beat) else to_beat
        return score < to_beat if self.direction == "min" else score > to_beat


def _check_name(name: str, names: Collection[str]) -> None:
    if name not in names:
        close = difflib.get_close_matches(name, names, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UserError(f"--criterion {name} is not one of the metrics: {', '.join(names)}.{hint}")
