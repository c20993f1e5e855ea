"""Small models that use their weights in every way that real ones do. Each returns its loss."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from oracle import VOCABULARY, make_config

# A key's bias has a gradient of rounding noise alone, which a tiny eps would blow up.
CALM_ADAMW = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}
RELEASE_ALL = {
    "stage": 3,
    "param_persistence_threshold": 0,
    "max_reuse_distance": 0,
    "prefetch_bucket_size": 5000,
}


def calm_adamw(model):
    return torch.optim.AdamW(model.parameters(), **CALM_ADAMW)


def stage3(accumulation=1, **limits):
    zero = RELEASE_ALL | limits
    return make_config(3, accumulation, ("AdamW", CALM_ADAMW), zero_optimization=zero)


class Causal(nn.Module):
    """A language model from transformers."""

    def __init__(self, family):
        import transformers

        super().__init__()
        torch.manual_seed(0)
        if family == "gpt2":
            config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, n_positions=64)
            config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0
        else:
            sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
            sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
            if family == "mixtral":
                sizes |= {"num_local_experts": 8, "num_experts_per_tok": 1}
            config = transformers.AutoConfig.for_model(family, **sizes)
        config.vocab_size, config.bos_token_id, config.eos_token_id = VOCABULARY, 0, None
        self.lm = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, batch):
        return self.lm(input_ids=batch[None], labels=batch[None], use_cache=False).loss


class Outsiders(nn.Module):
    """Uses weights outside their own modules' forward."""

    def __init__(self, recompute=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.attention = nn.MultiheadAttention(16, 2)
        self.recurrent = nn.LSTM(16, 16)
        self.convolution = nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 16, 3, padding=1))
        self.never_called = nn.Linear(16, 32)
        self.recompute = recompute

    def mix(self, hidden):
        hidden = hidden + self.attention(hidden, hidden, hidden)[0]
        first, second = self.never_called.weight.chunk(2)
        return self.convolution(hidden.T).T + (hidden @ first.t()) * (hidden @ second)

    def forward(self, tokens):
        hidden = self.recurrent(self.embedding(tokens[:-1]))[0]
        for _ in range(2):
            if self.recompute is None:
                hidden = self.mix(hidden)
            else:
                hidden = checkpoint(self.mix, hidden, use_reentrant=self.recompute == "reentrant")
        loss = functional.cross_entropy(hidden @ self.embedding.weight.T, tokens[1:])
        return loss + self.never_called.bias.square().sum()


class Routed(nn.Module):
    """A batch is the list of the experts to apply, in order."""

    def __init__(self, experts=6, width=64):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(experts))
        self.register_buffer("start", torch.randn(2, width), persistent=False)

    def forward(self, route):
        hidden = self.start
        for index in route:
            hidden = hidden + self.experts[index](hidden).tanh()
        return hidden.square().mean()


def released(engine):
    return engine._weights.released


class Adapted(nn.Module):
    def __init__(self, base, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.down, self.base, self.up = nn.Linear(128, 4), base, nn.Linear(4, 96)

    def forward(self, hidden):
        return self.base(hidden) + self.up(self.down(hidden))


def adapt(model, optimizer, seed=0):
    """It renames a trained tensor, too."""
    model.block[0] = added = Adapted(model.block[0], seed)
    optimizer.add_param_group(
        {"params": [*added.down.parameters(), *added.up.parameters()], "lr": 0.03}
    )
