"""What the fork server imports once, so that the processes forked from it need not."""

import gc
import os
import pkgutil
from importlib import import_module
from importlib.util import find_spec

from samestep.utils import script
from samestep.utils.adapter_libraries import import_peft
from samestep.utils.options import TrainOptions
from samestep.utils.options.parsing import parse_options

script.prepare_environment()
script._PAUSE_SECONDS = 0.5  # a failed rank waits for a launcher to end it, and these have none
for module in (
    *("torch._dynamo", "torch.utils.tensorboard", "torch.distributed.fsdp", "torch.distributed.checkpoint"),
    *("tyro", "typeguard", "pandas", "pyarrow.parquet", "sklearn.metrics", "scipy.cluster", "scipy.ndimage"),
    *("pytest", "scipy.signal", "matplotlib.figure", "matplotlib.backends.backend_agg"),
):
    import_module(module)
for package in map(import_module, ("samestep.engine", "samestep.readers", "samestep.tasks", "samestep.train")):
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        import_module(found.name)
for name in (
    *("AutoTokenizer", "AutoImageProcessor", "BertModel", "ResNetModel", "ViTModel"),
    *("LlamaModel", "OPTModel", "PaliGemmaModel", "PaliGemmaProcessor", "SiglipModel"),
):
    getattr(import_module("transformers"), name)
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("bert")  # a thousand patterns
if find_spec("peft"):
    import_peft("LoRA")
if find_spec("open_clip"):
    import_module("open_clip")
if find_spec("deepspeed"):  # Accelerate then imports it in every run
    os.environ["DS_ACCELERATOR"] = "cpu"
    import_module("deepspeed")
parse_options(TrainOptions, [])
gc.freeze()  # or each child's first collection would walk, and so copy, all of this
