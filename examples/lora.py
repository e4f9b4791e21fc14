"""Fine-tunes low-rank adapters on a text, over the frozen quantised weights of a GGUF model.

The weights are never expanded in memory: the backward pass decodes them a panel at a time.
"""

import argparse
import functools
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import safetensors.numpy

from opweave import dsl
from opweave.dsl import ops, optim
from opweave.frontends import gguf

MATRICES = ("attn_q", "attn_v", "ssm_in", "ssm_out")  # Those of them that the model has.
HELD_OUT = 4  # Windows at the end of the text, which are never trained on.


def new_adapters(network, rank, rng):
    """`up` starts at zero, so training starts from the model as it is."""
    adapters = {}
    for layer in range(network.settings.layers):
        for matrix in (name for name in MATRICES if name in network.matrices):
            outputs, inputs = network.matrices[matrix]
            down = rng.normal(0, inputs**-0.5, (inputs, rank))
            adapters[f"blk.{layer}.{matrix}.down"] = down.astype(np.float32)
            adapters[f"blk.{layer}.{matrix}.up"] = np.zeros((rank, outputs), np.float32)
    return adapters


def adapt(adapters, name, x, product):
    if f"{name}.up" not in adapters:
        return product
    return product + x @ adapters[f"{name}.down"] @ adapters[f"{name}.up"]


def loss_of(adapters, network, window):
    hidden = network.hidden(window[:-1], adapter=functools.partial(adapt, adapters))
    return ops.cross_entropy(network.logits(hidden), window[1:])


def train(model, tokens, args):
    network, rng, size = model.transformer, np.random.default_rng(args.seed), args.length + 1
    if len(tokens) < (needed := (HELD_OUT + 1) * size):
        raise ValueError(f"the text has {len(tokens)} tokens, but this --length needs {needed}")
    if args.length > model.context:
        raise ValueError(f"--length is more than the model's context of {model.context}")
    tokens, held_out = np.split(np.array(tokens), [-HELD_OUT * size])
    optimizer = optim.AdamW(args.lr, weight_decay=0.0)
    adapters = {
        k: dsl.Buffer(x, args.device) for k, x in new_adapters(network, args.rank, rng).items()
    }
    state = optimizer.init(adapters)

    @dsl.graph(device=args.device)
    def step(adapters, state, window):
        loss, grads = dsl.value_and_grad(loss_of)(optim.load(adapters), network, window)
        optimizer.step(adapters, optim.clip_grad_norm(grads, 1.0)[0], state)
        return loss

    @dsl.graph(device=args.device)
    def evaluate(adapters, window):
        return loss_of(optim.load(adapters), network, window)

    def held_out_loss():
        return np.mean([float(evaluate(adapters, x)) for x in held_out.reshape(-1, size)])

    before = held_out_loss()
    for number in range(1, args.steps + 1):
        start = rng.integers(len(tokens) - args.length)
        loss = float(step(adapters, state, tokens[start : start + size]))
        if number % 10 == 0:
            print(f"Step {number}, loss {loss:.3f}", flush=True)
    print(f"Held-out loss {before:.3f} before, {held_out_loss():.3f} after.")
    return {name: np.asarray(x) for name, x in adapters.items()}


def load(path, network):
    adapters = safetensors.numpy.load_file(path)
    rank = min((x.shape[0] for x in adapters.values() if x.ndim), default=1)
    wanted = new_adapters(network, rank, np.random.default_rng(0))
    if {k: x.shape for k, x in adapters.items()} != {k: x.shape for k, x in wanted.items()}:
        raise ValueError(f"{path} does not hold adapters for this model")
    return adapters


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", help="a .gguf file")
    add("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's language reference)")
    add("--adapters", type=Path, default=Path("lora.safetensors"), help="default: %(default)s")
    add("--load", action="store_true", help="use the saved adapters, and do not train")
    add("--steps", type=int, default=60, help="default: %(default)s")
    add("--length", type=int, default=128, help="tokens in a step (default: %(default)s)")
    add("--rank", type=int, default=16, help="default: %(default)s")
    add("--lr", type=float, default=2e-3, help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--prompt", default="The", help="how the sample starts (default: %(default)s)")
    add("--sample", type=int, default=48, help="tokens to generate (default: %(default)s)")
    add("--device", default="cpu", help="cpu (default), cuda, vulkan or opencl")
    args = parser.parse_args(argv)
    if min(args.steps, args.length, args.rank) < 1:
        parser.error("--steps, --length and --rank must be at least 1")
    if not args.load and args.adapters.exists():
        parser.error(f"{args.adapters} exists: use it with --load, or give another --adapters")
    if not args.adapters.parent.is_dir():
        parser.error(f"there is no folder {args.adapters.parent}")
    return args


def main(argv=None):
    args, adapters = parse_arguments(argv), {}
    try:
        # It compiles when it first generates, by which time the adapters are there.
        model = gguf.Model(args.model, args.device, adapter=functools.partial(adapt, adapters))
        sample = model.generate(args.prompt, args.sample)
        if args.load:
            adapters |= load(args.adapters, model.transformer)
        else:
            text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
            adapters |= train(model, model.tokenizer.encode(text), args)
            safetensors.numpy.save_file(adapters, args.adapters)
        print(args.prompt + "".join(sample))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
