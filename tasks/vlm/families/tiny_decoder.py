"""The built-in language model: a small transformer with a vocabulary learned from the training texts."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from samestep.tasks.vlm.detection.boxes import LOCATION_TOKENS, without_locations
from samestep.tasks.vlm.options import HEAD_WIDTH, TinyDecoderOptions
from samestep.utils.files import read_json


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Any:
    """Byte-level, so that any text can be written back exactly. Data with boxes also gets the 1,024 location tokens."""
    has_boxes = False

    def words() -> Iterator[str]:
        nonlocal has_boxes
        for text in texts:
            has_boxes |= "<loc" in text
            yield without_locations(text) if "<loc" in text else text

    core = Tokenizer(models.BPE())
    # With a space before it, an answer's first word is the same token as that word anywhere else.
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=True), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=["<pad>", "<eos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(words(), trainer)
    if has_boxes:
        core.add_tokens(list(LOCATION_TOKENS))
    return _wrapped(core)


def read_tokenizer(folder: Path) -> Any:
    """One that `train_tokenizer` made, exactly as it was then. None if the folder has none."""
    saved = read_json(folder / "tokenizer.json")
    return _wrapped(Tokenizer.from_str(json.dumps(saved))) if saved else None


def _wrapped(core: Tokenizer) -> Any:
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


def small_decoder(tokenizer: Any, args: TinyDecoderOptions, positions: int) -> Any:
    """Qwen3's layers, for their rotary positions and normalised queries and keys: both speed up the first steps."""
    config = AutoConfig.for_model(
        "qwen3",
        vocab_size=len(tokenizer),
        max_position_embeddings=positions,
        hidden_size=args.width,
        intermediate_size=max(1, round(args.mlp_ratio * args.width)),
        num_hidden_layers=args.layers,
        num_attention_heads=args.width // HEAD_WIDTH,
        num_key_value_heads=args.width // HEAD_WIDTH,
        head_dim=HEAD_WIDTH,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return AutoModelForCausalLM.from_config(config)
