"""A checkpoint with an embedding and a head, and how to tell which precision gave some logits."""

import torch

from plugins.checkpoints import Checkpoint, quantized

# Engines pad the vocabulary to 1,024. Untuned, this size runs FP8 up to M = 128 and 16 bits above.
VOCABULARY, DEPTH = 1000, 1024
SHAPE = 1024, DEPTH


class WithHead(Checkpoint):
    """`head` is "own", "fp8", or a kind of tie: "weight", "module", or "unnamed" for no `lm_head` at all."""

    def __init__(self, form="channel", head="own", *, head_bias=False, seed=0, config=(), **options):
        super().__init__(form, seed=seed, **options)
        random = torch.Generator().manual_seed(100 + seed)
        # Rows of unlike sizes, so that a misplaced scale shows.
        sizes = torch.linspace(0.3, 1.5, VOCABULARY)[:, None] / DEPTH**0.5
        self.embedding, own = (torch.randn(2, VOCABULARY, DEPTH, generator=random) * sizes).to(self.dtype)
        self.head = own if head in ("own", "fp8") else self.embedding
        self.head_bias = torch.randn(VOCABULARY, generator=random).to(self.dtype) if head_bias else None
        self.tensors["embed_tokens.weight"] = self.embedding.clone()
        if head == "own":
            self.tensors["lm_head.weight"] = own.clone()
        elif head == "fp8":
            self.tensors |= {f"lm_head.{name}": part for name, part in quantized(own.float(), form).items()}
            self.config["quantization_config"]["ignore"].remove("lm_head")
            self.config["quantization_config"]["config_groups"]["group_0"]["targets"].append("lm_head")
        if head_bias:
            self.tensors["lm_head.bias"] = self.head_bias
        self.config |= {"architectures": ["WithHeadForCausalLM"], "vocab_size": VOCABULARY}
        self.config |= {"kind_of_head": head, "head_bias": head_bias, **dict(config)}

    def rows(self, m, device="cpu"):
        return torch.randn(m, DEPTH).to(device, self.dtype)

    def precision(self, logits, x):
        """Rounding to 16 bits gives an error of 0.002, and to FP8 of 0.02 to 0.04."""
        want = x.cpu().float() @ self.head.float().t()
        offset = 0 if self.head_bias is None else self.head_bias.float()
        error = float((logits.cpu().float() - offset - want).norm() / want.norm())
        return "16 bits" if error < 0.008 else "fp8" if error < 0.06 else f"wrong by {error}"


def add_head(model, config, quant_config, embedding_class, head_class):
    model.embed_tokens = embedding_class(VOCABULARY, DEPTH)
    if config.kind_of_head == "module":
        model.lm_head = model.embed_tokens
    elif config.kind_of_head != "unnamed":
        options = {"bias": config.head_bias, "quant_config": quant_config, "prefix": "lm_head"}
        model.lm_head = head_class(VOCABULARY, DEPTH, **options)
        if config.kind_of_head == "weight":
            model.lm_head.weight = model.embed_tokens.weight


def head_of(model):
    return getattr(model, "lm_head", model.embed_tokens)


def lose_copy(model):
    """What sleep does to memory of which it keeps no backup."""
    values, scales, *_ = head_of(model).autotune_head.operands()
    values.untyped_storage().fill_(255)
    scales.fill_(float("nan"))
