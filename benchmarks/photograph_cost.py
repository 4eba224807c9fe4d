"""A ResNet on PACS at 224 pixels: plain DomainBed, --fast, and a bare loop over the same network.

    python benchmarks/photograph_cost.py DATA_DIR --steps 16 --precision bf16             # on a CPU
    taskset --cpu-list 0-3 python benchmarks/photograph_cost.py DATA_DIR --resnet 50 --precision bf16 --compile

It uses the GPU if there is one. Times are wall seconds of the whole command, with the cache of pictures full. For a
short run give a part of PACS, so that evaluation keeps its share: a whole run evaluates 0.37 pictures for each one
that it trains on. The bare loop takes as many steps and evaluations on one batch that is already on the device.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from plain import plain_train, wall_seconds

BARE = """
import sys, timm, torch
name, precision, steps, batch, evaluated = *sys.argv[1:3], *map(int, sys.argv[3:])
device = "cuda" if torch.cuda.is_available() else "cpu"
network = timm.create_model(name, pretrained=True, num_classes=7).to(device)
optimizer = torch.optim.Adam(network.parameters(), 5e-5, fused=True)
x = torch.randn(max(64, batch), 3, 224, 224, device=device).contiguous(memory_format=torch.channels_last)
for _ in range(steps):
    with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
        loss = torch.nn.functional.cross_entropy(network(x[:batch]), torch.arange(batch, device=device) % 7)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loss.item()
with torch.no_grad():
    for start in range(0, evaluated, 64):
        network.eval()(x[: min(64, evaluated - start)]).sum().item()
"""

parser = argparse.ArgumentParser()
parser.add_argument("data_dir", type=os.path.abspath)
parser.add_argument("--resnet", default="18", choices=["18", "50"])
parser.add_argument("--steps", type=int, default=5001)
parser.add_argument("--batch_size", type=int, default=32, help="of each source domain")
parser.add_argument("--precision", default="fp32")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--through", nargs="*", default=[], help="a script that runs a module, as tests/pretend_cuda.py")
args = parser.parse_args()

name = f"resnet{args.resnet}.a1_in1k"
hparams = json.dumps({"backbone": f"timm:{name}", "batch_size": args.batch_size})
flags = ["--dataset", "PACS", "--data_dir", args.data_dir, "--hparams", hparams, "--skip_model_save"]
ours = [*(map(os.path.abspath, args.through) if args.through else ["-m"]), "domainbed_sharp", "train", "--fast"]
ours += ["--precision", args.precision, *["--compile"] * args.compile]
seconds, rates = {}, {}
with tempfile.TemporaryDirectory() as scratch:
    small = json.dumps({"backbone": "mlp", "mlp_width": 4, "batch_size": 1})
    warm = ["--hparams", small, "--steps", 1, "--bounds", "--output_dir", f"{scratch}/warm"]
    wall_seconds("-m", "domainbed_sharp", "train", "--fast", *flags, *warm)
    for mode, words in (("plain", plain_train(name)), ("fast", ours)):
        seconds[mode] = wall_seconds(*words, *flags, "--steps", args.steps, "--output_dir", f"{scratch}/{mode}")
        records = [json.loads(line) for line in Path(scratch, mode, "results.jsonl").read_text().splitlines()]
        rates[mode] = 3 * args.batch_size / records[-1]["step_time"]
        print(f"{mode:5} {seconds[mode]:7.1f} s, {rates[mode]:7.1f} pictures a second in training", flush=True)
    evaluated = len(records) * sum(json.loads(Path(scratch, "fast/run.json").read_text())["data"]["sizes"])
bare = wall_seconds("-c", BARE, name, args.precision, args.steps, 3 * args.batch_size, evaluated)
print(f"bare  {bare:7.1f} s")
print(f"--fast is {seconds['plain'] / seconds['fast']:.2f} times as fast as plain DomainBed,")
print(f"and takes {seconds['fast'] / bare:.2f} times as long as the bare loop.")
