"""A CLIP model with random weights, and a tokenizer that is learned from some texts."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any


def write_clip(folder: Path, texts: Iterable[str], vision: dict[str, Any], text: dict[str, Any], **more: Any) -> None:
    """The settings change transformers' default configuration, which is ViT-B/32."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
    from tokenizers.trainers import BpeTrainer

    from samestep.tasks.common.pretrained import save_model

    folder.mkdir(parents=True, exist_ok=True)
    bpe = Tokenizer(models.BPE(end_of_word_suffix="</w>"))
    bpe.normalizer, bpe.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    bpe.train_from_iterator(texts, BpeTrainer(vocab_size=10_000, end_of_word_suffix="</w>", show_progress=False))
    bpe.add_special_tokens(["<|startoftext|>", "<|endoftext|>"])
    merges = Path(bpe.model.save(str(folder))[1]).read_text().splitlines()[1:]
    tokenizer = transformers.CLIPTokenizer(
        vocab=bpe.get_vocab(), merges=[tuple(line.split()) for line in merges], model_max_length=77
    )
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.CLIPConfig(text_config=text | ids, vision_config=vision, **more)
    torch.manual_seed(0)
    save_model(transformers.CLIPModel(config), folder)
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer).save_pretrained(folder)
