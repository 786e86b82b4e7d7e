"""Measure the time to the first token, peak memory, and how prefill grows with the prompt."""

import os
import subprocess
import sys
import tempfile
import time

from jssm.benchmark.compare import random_file
from jssm.formats.configs import configs

PEAK = "print(*(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
PREFILL = f"""
import sys, time, jax, numpy as np, jssm
model, tokens = jssm.load(sys.argv[1]), np.arange(int(sys.argv[2])) % 256
jax.block_until_ready(jssm.prefill(model, jssm.init_state(model), tokens[:296]))
started = time.perf_counter()
jax.block_until_ready(jssm.prefill(model, jssm.init_state(model), tokens))
print(time.perf_counter() - started)
{PEAK}
"""
GENERATE = f"import sys, jssm.cli; jssm.cli.main(sys.argv[1:], standalone_mode=False); {PEAK}"


def generate(path: os.PathLike[str], prompt: str, cache: str) -> str:
    command = [sys.executable, "-c", GENERATE, "generate", prompt, "--model", os.fspath(path), "-n", "20"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"JSSM_CACHE_DIR": cache}) as run:
        assert run.stdout
        run.stdout.read(len(prompt) + 1)
        seconds, peak = time.perf_counter() - started, int(run.stdout.read().split()[-1])
    total = time.perf_counter() - started
    return f"first token after {seconds:.1f} s, done after {total:.1f} s, peak {peak * 1024 / 1e6:.0f} MB"


def main() -> None:
    # Random-weight files spell each digit as one token.
    for shape, file_type, prompt in [
        ("mamba2-130m", "Q8_0", "It was"),
        ("granite-4.0-h-350m", "Q4_K_M", "It was"),
        ("plamo-2-1b", "Q4_K_M", "1" * 512),
    ]:
        path = random_file(configs()[shape], file_type)
        with tempfile.TemporaryDirectory() as cache:
            for run in ("first", "second"):
                print(
                    f"{path.name} ({path.stat().st_size / 1e6:.0f} MB), {run} run:",
                    generate(path, prompt, cache),
                )

    path = random_file(configs()["mamba2-130m"], "Q8_0")
    for count in (2000, 2000, 100_000):  # the first fills the cache
        seconds, peak = map(
            float, subprocess.check_output([sys.executable, "-c", PREFILL, path, str(count)]).split()
        )
        print(f"prefill of {count:,}: {count / seconds:.0f} tokens/s, peak {peak * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
