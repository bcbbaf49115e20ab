"""train_gpt computes what Hugging Face's GPT-2 does, from the files that `.ci/run` fetches."""

import os
import shutil
import subprocess

import pytest

from support import TEXT, TINY_GPT, checkpoints, run_to_end
from test_pytorch import CACHE, PYTHON

PUBLISHED = CACHE / "stint/gpt2"

TOKENISE = """
import sys, numpy, transformers
model, text, out = sys.argv[1:]
ids = transformers.AutoTokenizer.from_pretrained(model)(open(text).read())["input_ids"]
numpy.array(ids, numpy.uint16).tofile(out)
"""

INVENT = """
import sys, numpy, torch, transformers
model, out = sys.argv[1:]
torch.manual_seed(1)
shape = dict(vocab_size=1000, n_positions=80, n_embd=128, n_layer=3, n_head=2)
config = transformers.GPT2Config(**shape, initializer_range=0.1)
transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(model, max_shard_size="500KB")
torch.randint(1000, (700,)).numpy().astype(numpy.uint16).tofile(out)
"""

# In fp32 the reference would add a rounding error like ours, which varies with the processor.
COMPARE = """
import sys, numpy, torch, transformers
model, tokens, *ours = sys.argv[1:]
tokens = numpy.fromfile(tokens, numpy.uint16).astype(numpy.int64)
window = torch.tensor(tokens[len(tokens) * 9 // 10 :][:64])
theirs = transformers.GPT2LMHeadModel.from_pretrained(model, dtype=torch.float64).eval()
expected = theirs(window[None]).logits.detach().numpy().ravel()
assert expected.std() > 1
print(max(abs(numpy.fromfile(each, numpy.float32) - expected).max() for each in ours))
"""

pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="PyTorch is not installed")


def python(script, *arguments):
    variables = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.check_output([PYTHON, "-c", script, *arguments], env=variables, text=True)


def logits(folder, model, tokens, ranks=1):
    program = f"train_gpt --init-from {model} --data {tokens} --steps 0 --context 64"
    out = folder / f"logits-{ranks}"
    run_to_end(folder / "run", f"-n {ranks}", f"{program} --tensor-parallel {ranks} --logits {out}")
    shutil.rmtree(folder / "run")
    return out


@pytest.mark.skipif(not (PUBLISHED / "model.safetensors").exists(), reason="GPT-2 is not fetched")
def test_the_published_weights_give_the_logits_of_pytorch(tmp_path):
    tokens = tmp_path / "tokens.bin"
    python(TOKENISE, PUBLISHED, TEXT, tokens)
    error = float(python(COMPARE, PUBLISHED, tokens, logits(tmp_path, PUBLISHED, tokens)))
    print(f"The logits differ by at most {error:.2g}.")
    assert error < 1e-3


def test_indexed_bf16_weights_load_whole_and_split(tmp_path):
    model, tokens = tmp_path / "model", tmp_path / "tokens.bin"
    python(INVENT, model, tokens)
    assert (model / "model.safetensors.index.json").exists()
    ours = [logits(tmp_path, model, tokens, ranks) for ranks in (1, 2)]
    assert float(python(COMPARE, model, tokens, *ours)) < 1e-3


def test_a_new_run_starts_from_the_weights_of_another(tmp_path):
    (tmp_path / "key").write_text("5a" * 32)
    key = f"--key-file {tmp_path}/key"
    first = run_to_end(tmp_path / "first", f"-n 2 {key}", f"{TINY_GPT} --steps 30 --zero")
    ((_, saved),) = checkpoints(tmp_path / "first")
    program = f"train_gpt --data {TEXT} --init-from {saved} --steps 0"
    second = run_to_end(tmp_path / "second", f"-n 3 {key}", program)
    before, after = (job.events("validation")[-1]["loss"] for job in (first, second))
    assert after == pytest.approx(before, abs=1e-5)
