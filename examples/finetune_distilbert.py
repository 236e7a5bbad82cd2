"""Fine-tune a pruned DistilBERT on SST-2, with its masks held.

    oarlock prune distilbert.onnx --calibration samples.npz -o distilbert.oarlock
    python examples/finetune_distilbert.py distilbert.oarlock tuned.oarlock --data sst2

The folder has train.tsv and dev.tsv, with a sentence, a tab and a label on each line. It needs `transformers`
for the tokenizer.
"""

import argparse
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import oarlock
from oarlock.incubate import asp

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("output")
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--steps", type=int, default=150)
parser.add_argument("--learning-rate", type=float, default=2e-5)
options = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased-finetuned-sst-2-english")


def batches(split, size=16):
    """Sentences of similar length go together, so that there is little padding."""
    lines = (options.data / f"{split}.tsv").read_text(encoding="utf-8").splitlines()
    rows = [line.rsplit("\t", 1) for line in sorted(lines, key=len)]
    for start in range(0, len(rows), size):
        texts, labels = zip(*rows[start : start + size], strict=True)
        tokens = tokenizer(list(texts), padding=True)
        yield [
            oarlock.to_tensor(one)
            for one in (tokens["input_ids"], tokens["attention_mask"], list(map(int, labels)))
        ]


def report(title, model):
    model.eval()
    hits = np.concatenate([model(ids, mask).argmax(1) == labels for ids, mask, labels in batches("dev")])
    halved = sum(asp.calculate_density(one) <= 0.5 for one in model.parameters() if one.ndim == 2)
    print(f"{title}: {hits.sum()} of {len(hits)} correct, {halved} weights at 2:4")


model = oarlock.jit.load(options.model)
report("pruned", model)

for name, parameter in model.named_parameters():
    parameter.trainable = "embeddings" not in name
schedule = oarlock.optimizer.lr.PolynomialDecay(options.learning_rate, options.steps, end_lr=0)
optimizer = asp.decorate(oarlock.optimizer.AdamW(schedule, parameters=model.parameters()))


@oarlock.jit.to_static(
    input_spec=[oarlock.static.InputSpec(shape, "int64") for shape in (["b", "s"], ["b", "s"], ["b"])]
)
def step(ids, mask, labels):
    loss = oarlock.nn.functional.cross_entropy(model(ids, mask), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad(set_to_zero=False)
    return loss


model.train()
training, losses = list(batches("train")), []
for index in np.resize(np.random.default_rng(0).permutation(len(training)), options.steps):
    losses.append(step(*training[index]).item())
    schedule.step()
    if len(losses) % 25 == 0:
        print(f"step {len(losses)}: loss {np.mean(losses[-25:]):.3f}", flush=True)

oarlock.jit.save(model, options.output)  # which refuses a weight that has lost its pattern
report("fine-tuned, saved and loaded", oarlock.jit.load(options.output))
