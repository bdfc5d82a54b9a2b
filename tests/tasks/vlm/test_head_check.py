"""A model whose logits the loss would not reproduce is refused."""

import pytest
import torch
import transformers as hf

from samestep.tasks.vlm.families.head_check import check_head
from samestep.utils.errors import UserError

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.fixture
def network():
    config = hf.Gemma2Config(
        vocab_size=3000, pad_token_id=2999, num_hidden_layers=3, final_logit_softcapping=0.1, **SIZES
    )
    return hf.Gemma2ForCausalLM(config)


def test_the_check_runs_one_block_and_leaves_the_model_as_it_was(network):
    before, calls = dict(network.named_parameters(remove_duplicate=False)), []
    for number, block in enumerate(network.model.layers):
        block.register_forward_hook(lambda *_, number=number: calls.append(number))
    check_head(network, "it")
    assert set(calls) == {0}
    after = dict(network.named_parameters(remove_duplicate=False))
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    assert network.training and network.model.embed_tokens.padding_idx == 2999


def test_logits_that_the_configuration_does_not_explain_are_refused(network):
    network.lm_head.register_forward_hook(lambda layer, inputs, logits: torch.relu(logits))
    with pytest.raises(UserError, match="does not end in a decoder and one linear layer"):
        check_head(network, "it")
