"""Two language models for `steps.py`, on which no path should be blamed."""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, LENGTH, BATCH = 64, 16, 4


class Gpt(nn.Module):
    def __init__(self, dim, layers):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, dim), nn.Embedding(LENGTH, dim)
        self.blocks = nn.Sequential(*(Block(dim) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(dim), nn.Linear(dim, VOCABULARY, bias=False)
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = F.dropout(self.tokens(ids) + self.places.weight, 0.1)
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


class Block(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(dim),
            nn.Linear(dim, 3 * dim),
            nn.Linear(dim, dim),
        )
        layers = nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim), nn.Dropout(0.1)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), *layers)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), 0.1)
        return x + self.mlp(x)


def step_of(net, autocast=False):
    optimiser = torch.optim.AdamW(net.parameters(), 1e-3)

    def step(x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            loss = net(x)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step


def text():
    """Counting from anywhere, which there is something to learn about."""
    return (torch.randint(VOCABULARY, (BATCH, 1)) + torch.arange(LENGTH)) % VOCABULARY


def calls():
    return [(text(),) for _ in range(200)]


def gpt(autocast=False, dim=32, layers=2):
    return step_of(Gpt(dim, layers), autocast), (text(),)


class Lora(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base, self.dropout = base, nn.Dropout(0.1)
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(self.dropout(x)))


class Tuned(nn.Module):
    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, use_cache=False, **sizes)
        self.llama = LlamaForCausalLM(config).requires_grad_(False)
        for attention in (layer.self_attn for layer in self.llama.model.layers):
            attention.q_proj, attention.v_proj = Lora(attention.q_proj), Lora(attention.v_proj)

    def forward(self, ids):
        return self.llama(ids, labels=ids).loss


def lora():
    return Tuned(), (text(),)
