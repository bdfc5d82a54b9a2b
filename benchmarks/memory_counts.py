"""PaliGemma 3B with recipes/paligemma.yaml, through the engine's backends, on tensors that have no values.

Counted is every tensor that is alive, and so neither the allocator's slack nor the CUDA context.
"""

import os
import weakref
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist
import transformers as hf
import yaml
from accelerate import Accelerator
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from samestep.engine import build_optimizer, internals
from samestep.engine.checkpoints.shards import FILE_BYTES
from samestep.engine.distributed import launch
from samestep.engine.distributed.backends import Backend
from samestep.engine.distributed.fsdp import Fsdp
from samestep.engine.modules import enable_checkpointing
from samestep.engine.optim.optimizers import Optimizers
from samestep.engine.weights.deferred import computed, values_of
from samestep.engine.weights.placement import choose_precision
from samestep.tasks.common.adapters.lora import weights_to_export
from samestep.tasks.vlm.building import prepare_for_training
from samestep.tasks.vlm.families.paligemma import PaliGemma
from samestep.tasks.vlm.objectives import cross_entropy as loss
from samestep.tasks.vlm.options import VlmOptions
from tests.cases.vlm_models import tokenizer

RANKS, IMAGE_TOKENS, PROMPT_TOKENS, ANSWER_TOKENS = 8, 256, 8, 24
RECIPE = Path(__file__).parents[1] / "recipes" / "paligemma.yaml"


class Memory(TorchDispatchMode):
    """The bytes of the fake tensors' storages."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes: dict[int, int] = {}
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.add(result)
        return result

    def add(self, tensors: Any) -> None:
        for each in tree_leaves(tensors):
            local = each._local_tensor if isinstance(each, DTensor) else each
            if isinstance(local, FakeTensor) and local.device.type != "meta":
                self.note(local.untyped_storage())

    def note(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self._free, key)
        self.now += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key], self.peak = storage.nbytes(), max(self.peak, self.now)

    def _free(self, key: int) -> None:
        self.now -= self.sizes.pop(key)

    def take_peak(self) -> int:
        peak, self.peak = self.peak, self.now
        return peak


def options(**more: Any) -> VlmOptions:
    return VlmOptions(**yaml.safe_load(RECIPE.read_text()) | more)


def random_paligemma(device: str) -> tuple[Any, Any]:
    """The network and its processor. transformers' default configuration has the real model's sizes."""
    pictures = hf.SiglipImageProcessorPil(size={"height": 224, "width": 224}, image_seq_length=IMAGE_TOKENS)
    processor = hf.PaliGemmaProcessor(pictures, tokenizer())
    config = hf.PaliGemmaConfig(image_token_index=processor.image_token_id)
    config.text_config.vocab_size = config.vocab_size = 257_216
    config.vision_config.intermediate_size, config.vision_config.projection_dim = 4304, 2048
    with torch.device(device):
        return hf.PaliGemmaForConditionalGeneration(config), processor


def paligemma() -> PaliGemma:
    """Its matrices are deferred, as when loaded."""
    network, processor = random_paligemma("meta")
    replace_tensors(network, lambda each: computed(lambda: torch.zeros(()), each.shape, each.dtype))
    return PaliGemma(network, processor)


def replace_tensors(model: nn.Module, make: Any, parameters: bool = True) -> None:
    made = {each: nn.Parameter(make(each), each.requires_grad) for each in model.parameters() if parameters}
    for layer in model.modules():
        for name, each in list(layer.named_parameters(recurse=False)) if parameters else ():
            setattr(layer, name, made[each])
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, make(buffer))


def empty(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype)


def micro_batch(size: Any) -> dict[str, Tensor]:
    shape = (size, IMAGE_TOKENS + PROMPT_TOKENS + ANSWER_TOKENS)
    batch = {name: torch.ones(shape, dtype=torch.long) for name in ("input_ids", "attention_mask", "in_prompt")}
    batch |= {name: torch.ones(size * ANSWER_TOKENS, dtype=torch.long) for name in ("answer_positions", "answer_ids")}
    batch["image_positions"] = torch.ones(size * IMAGE_TOKENS, dtype=torch.long)
    return batch | {"pixels": torch.ones(size, 3, 224, 224, dtype=torch.uint8)}


def train(backend: Backend, args: VlmOptions) -> None:
    """The second micro-batch has the first one's gradients beside its own, and the optimizer's state."""
    accelerator = backend.accelerator
    for parameter in backend.trainable:
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        backend.optimizers.all[0].state[parameter] = moments  # the fused step adds nothing to these
    backend.module.train()
    with patch.object(loss, "CPU_SLICE", loss.GPU_SLICE), internals.accumulation_steps(accelerator, 3):
        for _ in range(2):
            with accelerator.accumulate(backend.model):
                with accelerator.autocast():
                    value = backend.model(micro_batch(args.micro_batch_size))["loss"]
                accelerator.backward(value)
    backend.zero_grad()


def lora() -> None:
    args, accelerator = options(lora_rank=16, freeze="image"), Accelerator(cpu=True, mixed_precision="bf16")
    model, tested = prepare_for_training(paligemma(), args), paligemma().requires_grad_(False).eval()
    enable_checkpointing(model)
    for each in (model, tested):
        choose_precision(each, accelerator)
    with FakeTensorMode(allow_non_fake_inputs=True), Memory() as memory:
        replace_tensors(model, empty)
        weights = memory.now
        accelerator.device_placement = False  # a fake parameter cannot be moved
        train(Backend(accelerator, model, Optimizers(build_optimizer(args, model))), args)
        training = memory.take_peak()

        # Only merging is done on the device. Reading the source, which is on the host, is counted with it.
        adapted = [f"{name}.weight" for name, layer in model.network.named_modules() if hasattr(layer, "lora_A")]
        with patch("samestep.engine.weights.precision.Compression.in_float32", lambda _, stored: stored.float()):
            state = weights_to_export(model.network)
            for name in adapted:
                values_of(state[name])
        export = memory.take_peak()

        replace_tensors(tested, empty)
        with torch.no_grad(), accelerator.autocast(), patch.object(loss, "CPU_SLICE", loss.GPU_SLICE):
            tested(micro_batch(args.micro_batch_size))
        test = memory.take_peak() - weights  # the trained model waits on the host
    print("result", training, export, test, flush=True)


def fsdp() -> None:
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS), RANK="0", LOCAL_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    args, accelerator = options(), Accelerator(cpu=True, mixed_precision="bf16")
    launch._use_fsdp(accelerator)
    model = prepare_for_training(paligemma(), args)
    replace_tensors(model, lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"))
    enable_checkpointing(model)
    backend = Fsdp(accelerator, model, Optimizers(build_optimizer(args, model)))
    memory, resize = Memory(), torch.UntypedStorage.resize_

    def counted_resize(storage: torch.UntypedStorage, size: int) -> None:
        resize(storage, size)  # as FSDP frees and refills a block
        memory.note(storage)

    with FakeTensorMode(allow_non_fake_inputs=True), patch.object(torch.UntypedStorage, "resize_", counted_resize):
        internals.allocate_meta_tensors(model, torch.device("cpu"))
        memory.add(list(model.parameters()))
        with memory, patch.object(FakeTensor, "is_cpu", False):  # takes a GPU's path through the tied embedding
            train(backend, args)

    # Each rank has this process's libraries, and a file's tensors three times: copied, serialised and as bytes.
    largest = 4 * max(each.numel() for each in model.parameters())
    one_rank = psutil.Process().memory_info().rss + 3 * (FILE_BYTES + largest // RANKS)
    print("result", memory.peak, RANKS * one_rank + largest, flush=True)
