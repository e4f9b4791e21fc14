"""Trains a small character-level GPT on a text file, plots its loss and prints a sample.

Under mpiexec the ranks share each batch, and rank 0 does the writing and the printing.
"""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from char_gpt import Config, Run, Tokens
from matplotlib.figure import Figure
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from opweave import dsl

CHECK_STEPS = 50
CHECK_TOLERANCE = 1e-3
SETTINGS = {
    "layers": "transformer blocks",
    "heads": "attention heads",
    "width": "size of an embedding",
    "context": "characters that the model sees",
    "batch": "windows of text per step",
    "lr": "peak learning rate",
    "dropout": "share of each block's outputs that is dropped",
    "seed": "decides the weights, the batches and the dropout",
}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's language reference)")
    add("--steps", type=int, default=1000, help="the step to stop at (default: %(default)s)")
    add("--out", type=Path, default=Path("gpt-run"), help="where files go (default: %(default)s)")
    add("--save-every", type=int, default=200, help="steps per checkpoint (default: %(default)s)")
    add("--resume", action="store_true", help="continue from the checkpoint, with its settings")
    add("--prompt", help="how the sample starts (default: as the text does)")
    add("--sample", type=int, default=400, help="characters to generate (default: %(default)s)")
    add("--check", action="store_true", help=f"only compare {CHECK_STEPS} steps with PyTorch")
    add("--device", default="cpu", help="cpu, cuda, vulkan or opencl (default: %(default)s)")
    add("--bf16", action="store_true", default=None, help="compute in bf16, over f32 parameters")
    for name, meaning in SETTINGS.items():
        default = getattr(Config, name)
        add(f"--{name}", type=type(default), help=f"{meaning} (default: {default})")
    args = parser.parse_args(argv)
    if min(args.steps, args.save_every) < 1:
        parser.error("--steps and --save-every must be at least 1")
    if args.check and (args.resume or args.bf16 or args.dropout):
        parser.error("--check starts afresh, in f32 and without dropout")
    return args


def start(args: argparse.Namespace, text: str, checkpoint: Path) -> Run:
    given = {name: x for name in [*SETTINGS, "bf16"] if (x := getattr(args, name)) is not None}
    if args.resume:
        run = Run.load(checkpoint, args.device)
        for name, value in given.items():
            if value != (saved := getattr(run.config, name)):
                raise ValueError(f"--{name} is {value}, but the checkpoint was made with {saved}")
        return run
    config = Config("".join(sorted(set(text))), **given)
    if args.check:
        return Run(dataclasses.replace(config, dropout=0.0), device=args.device)
    if checkpoint.exists():
        raise ValueError(f"{checkpoint} exists: continue it with --resume, or give another --out")
    return Run(config, device=args.device)


def train(run: Run, tokens: Tokens, steps: int, checkpoint: Path, save_every: int) -> None:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    leads = dsl.world().rank == 0
    with Progress(*columns, TextColumn("{task.fields[loss]}"), disable=not leads) as progress:
        bar = progress.add_task("Training", total=steps, completed=len(run.losses), loss="")
        for step in range(len(run.losses) + 1, steps + 1):
            progress.update(bar, advance=1, loss=f"loss {run.advance(tokens):.3f}")
            if leads and (step % save_every == 0 or step == steps):
                run.save(checkpoint)


def plot(losses: Sequence[float], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    steps, span = np.arange(1, len(losses) + 1), max(len(losses) // 40, 1)
    axes.plot(steps, losses, color="C0", alpha=0.3, linewidth=1, label="each batch")
    averages = [np.convolve(x, np.ones(span) / span, "valid") for x in (steps, losses)]
    axes.plot(*averages, color="C0", label=f"mean of {span} steps")
    axes.set(title="Training loss", xlabel="step", ylabel="cross-entropy (nats per character)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


def difference_from_pytorch(run: Run, tokens: Tokens) -> float:
    """The largest difference between a fresh run's losses and its twin's."""
    import char_gpt_twin  # Only the check needs PyTorch.

    twin = char_gpt_twin.losses(run.config, tokens, CHECK_STEPS)
    return float(np.max([abs(run.advance(tokens) - loss) for loss in twin]))


def main(argv: Sequence[str] | None = None) -> None:
    args, leads = parse_arguments(argv), dsl.world().rank == 0
    checkpoint, picture = args.out / "checkpoint.safetensors", args.out / "loss.png"
    try:
        text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
        run = start(args, text, checkpoint)
        if len(text) <= run.config.context:
            raise ValueError(f"the text must be longer than the context of {run.config.context}")
        tokens, prompt = run.config.encode(text), args.prompt or text[:4]
        run.config.encode(prompt)  # Refuses a bad prompt before training, not after.
        if leads and not args.check:
            args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if args.check:
        difference = difference_from_pytorch(run, tokens)
        if leads:
            print(f"Loss {run.losses[0]:.4f} to {run.losses[-1]:.4f} in {CHECK_STEPS} steps.")
            print(f"Largest difference from PyTorch: {difference:.1e}")
        if not difference <= CHECK_TOLERANCE:
            sys.exit(f"error: that is more than {CHECK_TOLERANCE}")
        return
    try:
        train(run, tokens, args.steps, checkpoint, args.save_every)
    except KeyboardInterrupt:
        sys.exit("Interrupted. --resume continues from the last checkpoint.")
    if not leads:
        return
    plot(run.losses, picture)
    print(f"Step {len(run.losses)}, loss {run.losses[-1]:.3f}. See {picture} and {checkpoint}.\n")
    print(run.sample(prompt, args.sample))


if __name__ == "__main__":
    main()
