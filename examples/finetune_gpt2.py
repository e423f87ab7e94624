"""Fine-tunes pretrained distilgpt2 with LoRA on Python's own manual. It needs peft."""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from trsolver import TRSolver
from trsolver.adapters import TorchProblem

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a directory"
)
parser.add_argument("--max-iter", type=int, default=100)
args = parser.parse_args()

text = " ".join(
    dict.fromkeys(" ".join(p.split()) for t in topics.values() for p in t.split("\n\n"))
)
tokens = AutoTokenizer.from_pretrained(args.model).encode(text, verbose=False)
windows = torch.tensor(tokens).unfold(0, 32, 32)
rows = [{"input_ids": window, "labels": window} for window in windows]
training_loader, validation_loader = (
    DataLoader(rows[:-128], 8, shuffle=True),
    DataLoader(rows[-128:], 8),
)

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(args.model)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)).train()
model.to("cuda" if torch.cuda.is_available() else "cpu")

problem = TorchProblem(model, training_loader, validation=validation_loader)
print(f"held-out loss before {problem.validation_loss():.3f}")
result = TRSolver(problem, batch_size=8).run(max_iter=args.max_iter)
print(result)
print(f"held-out loss after {result.validation_loss:.3f}")
