"""char_gpt.py's model and training in PyTorch, without dropout, to check it against."""

from collections.abc import Iterator

import char_gpt
import optree
import torch
from char_gpt import OPTIMIZER, Config, Tokens, Tree
from torch.nn import functional


def logits(config: Config, params: Tree, tokens: torch.Tensor) -> torch.Tensor:
    def norm(x: torch.Tensor, weights: Tree) -> torch.Tensor:
        return functional.layer_norm(x, [config.width], weights["gamma"], weights["beta"])

    x = params["characters"][tokens] + params["positions"]
    for block in params["blocks"]:
        qkv = norm(x, block["attention_norm"]) @ block["qkv"]
        heads = qkv.reshape(*tokens.shape, 3, config.heads, -1).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + seen.transpose(1, 2).reshape(x.shape) @ block["mix"]
        x = x + functional.gelu(norm(x, block["mlp_norm"]) @ block["up"]) @ block["down"]
    return norm(x, params["norm"]) @ params["characters"].T


def losses(config: Config, tokens: Tokens, steps: int) -> Iterator[float]:
    """The loss at each step, from the same weights and batches as a `char_gpt.Run`."""
    params = optree.tree_map(
        lambda x: torch.tensor(x, requires_grad=True), char_gpt.initial_params(config)
    )
    leaves = optree.tree_leaves(params)
    optimizer = torch.optim.AdamW(
        leaves, betas=OPTIMIZER.betas, eps=OPTIMIZER.eps, weight_decay=OPTIMIZER.weight_decay
    )
    for step in range(steps):
        windows = torch.from_numpy(char_gpt.batch_at(config, tokens, step))
        scores = logits(config, params, windows[:, :-1])
        loss = functional.cross_entropy(scores.flatten(0, 1), windows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(leaves, char_gpt.MAX_GRAD_NORM)
        optimizer.param_groups[0]["lr"] = char_gpt.lr_at(config, step)
        optimizer.step()
        yield loss.item()
