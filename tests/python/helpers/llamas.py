"""Small models from transformers, and text for them."""

import torch
import transformers

from processes import preload

preload("transformers.models.llama.modeling_llama", "zerod.hf", "peft")
transformers.logging.set_verbosity_error()
VOCABULARY = 101


def make_model(family="llama", seed=0, **more):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes | ids | more)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config)


def make_sample(*seed):
    """Samples differ in how many of their tokens count."""
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    ids = torch.randint(VOCABULARY, (10,), generator=generator)
    labels = ids.clone()
    labels[: int(ids[0]) % 6] = -100
    return {"input_ids": ids, "labels": labels}


def make_batch(*seed):
    return torch.utils.data.default_collate([make_sample(*seed, row) for row in range(2)])


def distance(state, expected, start):
    """From the expected weights, over how far those have moved."""

    def between(a):
        return sum(float((a[k].double() - expected[k].double()).square().sum()) for k in expected)

    assert state.keys() == expected.keys()
    return (between(state) / between(start)) ** 0.5
