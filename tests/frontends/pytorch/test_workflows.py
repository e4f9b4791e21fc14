"""What surrounds a model: a later compile, a profile, an optimiser, `generate` and `Trainer`."""

import copy

import gpt2_saved
import pytest
import ship_generator
import torch
import transformers
from effort import long
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close

from opweave import runtime
from opweave.frontends.pytorch import profiling, reporting

pytestmark = pytest.mark.usefixtures("fresh")


def test_a_later_compile_skips_tracing_and_reads_its_own_weights():
    def hits(scale):
        torch._dynamo.reset()
        counters.clear()
        model, x = nn.Linear(4, 3), torch.randn(5, 4)

        def loss(x):
            return (model(x) * scale).sin().sum()

        runs = torch.compile(loss, backend="opweave"), loss
        assert_close(*(torch.autograd.grad(run(x), model.weight) for run in runs))
        return counters["aot_autograd"]["autograd_cache_hit"]

    assert [hits(scale) for scale in (2, 2, 3)] == [0, 1, 0]


def test_a_profile_names_modules_lines_and_fallbacks():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(8, 8)

        def forward(self, x):
            return torch.linalg.matrix_exp(self.project(x))

    compiled, x = torch.compile(Net(), backend="opweave"), torch.randn(8, 8)
    with profiling() as profile:
        compiled(x).sum().backward()
    for part in ("forward/", "backward/", "project", "test_workflows.py:", "matrix_exp"):
        assert part in str(profile)


def test_a_compiled_optimiser_step_is_one_kernel_for_each_parameter():
    model = nn.Linear(40, 30, bias=False)
    twin = copy.deepcopy(model)
    optimizers = [torch.optim.AdamW(each.parameters(), 0.1) for each in (model, twin)]
    step = torch.compile(optimizers[0].step, backend="opweave", options={"fallback": False})
    for _ in range(3):
        model.weight.grad = twin.weight.grad = torch.randn(30, 40)
        with profiling() as profile:
            step()
        optimizers[1].step()
    assert_close(model.weight, twin.weight)
    assert sum(row.gigabytes * row.seconds * 1e9 > 4 * 30 * 40 for row in profile.rows) == 1


def tiny_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=40, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@long
def test_generate_runs_a_model_that_is_compiled_in_place():
    model = tiny_llama()
    prompts = [torch.randint(3, 40, shape) for shape in [(1, 5), (1, 9), (1, 3), (1, 7)]]
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    expected = [model.generate(ids, **options) for ids in prompts]
    model.compile(backend="opweave", options={"fallback": False})
    with reporting() as report:
        assert_close([model.generate(ids, **options) for ids in prompts], expected)
    assert 0 < len(report.graphs) <= 4


@long
def test_trainer_trains_a_model_that_is_compiled_in_place(tmp_path):
    model = tiny_llama()
    twin = copy.deepcopy(model)
    model.compile(backend="opweave", options={"fallback": False})
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 40, (8, 6))]
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=4, optim="sgd", learning_rate=0.5, use_cpu=True
    )
    with reporting() as report:
        for each in (model, twin):
            transformers.Trainer(each, arguments, train_dataset=data).train()
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(
        type(model).from_pretrained(tmp_path / "checkpoint-6").state_dict(), twin.state_dict()
    )


@long
def test_a_shipped_generator_gives_the_tokens_of_its_model(tmp_path):
    model, prompt = tiny_llama(), [5, 9, 3, 7]
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    expected = model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    ship_generator.as_graph(model, context=16).compile().save(tmp_path / "model.opweave")
    assert [*gpt2_saved.generate(runtime.load(tmp_path / "model.opweave"), prompt, 8)] == expected
