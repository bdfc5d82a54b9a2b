"""What the fork server imports once, so that the processes forked from it need not."""

import gc
from importlib import import_module

from samestep.utils.script import prepare_environment

prepare_environment()
for module in ("torch._dynamo", "torch.utils.tensorboard", "torch.distributed.fsdp", "samestep.engine", "tyro"):
    import_module(module)
for name in ("AutoTokenizer", "AutoImageProcessor", "BertModel", "ResNetModel", "LlamaModel", "PaliGemmaModel"):
    getattr(import_module("transformers"), name)
gc.freeze()  # or each child's first collection would walk, and so copy, all of this
