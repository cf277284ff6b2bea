"""The runtimes that Outrider is measured beside."""

import atexit
import http.client
import json
import shlex
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench.common import is_bundled, model_path

# For a quarter of a second after OpenVINO has run, any other process's prefill was measured at half its speed.
_OPENVINO_SETTLING_SECONDS = 1


def load_transformers(model: str, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not is_bundled(model):
        return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, **options).to(device)
    with device:
        config = transformers.AutoConfig.from_pretrained(model_path(model))
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options).eval()


def transformers_seconds(model: Any, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
    """Seconds to the first token, and from there to the last. A GPU gets a static cache, and so compiled steps."""
    times = []

    class Clock:
        def put(self, tokens: torch.Tensor) -> None:  # called with the prompt, then with each step's tokens
            times.append(time.perf_counter())

        def end(self) -> None:
            pass

    ids = torch.tensor(prompts, device=model.device)
    cache = {"cache_implementation": "static"} if ids.is_cuda else {}
    lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    for _ in range(2 if ids.is_cuda else 1):  # the first run compiles
        times.clear()
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=Clock(), **lengths, **cache)
    return times[1] - times[0], times[-1] - times[1]


class BatchedBench(NamedTuple):
    """The `llama-batched-bench` of llama.cpp or of ik_llama.cpp, on as many threads as torch uses."""

    program: Path
    gguf: Path
    settings: list[str]  # Each is a line of flags to try.

    def version(self) -> str:
        banner = subprocess.run([self.program, "--version"], capture_output=True, text=True, check=True).stderr
        return banner.partition("version: ")[2].partition("\n")[0]

    def rates(self, batch: int, prompt: int, new: int, prefill_once: bool = False) -> tuple[float, float]:
        """Prefill and decode tokens/s, each with whichever settings are faster for it."""
        sizes = f"-npl {batch} -npp {prompt} -ntg {new} -c {batch * (prompt + new + 256)}" + " -pps" * prefill_once
        rows = [self._run(f"{sizes} {flags}") for flags in self.settings]
        return max(row["S_PP t/s"] for row in rows), max(row["S_TG t/s"] for row in rows)

    def _run(self, flags: str) -> dict[str, float]:
        """The one row of the table that the program prints."""
        command = [str(self.program), "-m", str(self.gguf), "-t", str(torch.get_num_threads()), *shlex.split(flags)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        table = [line.strip("| ").split("|") for line in done.stdout.splitlines() if line.startswith("|")]
        if done.returncode or len(table) != 3:
            raise RuntimeError(f"{shlex.join(command)} gave no result. It ended with:\n{done.stdout[-1000:]}")
        names, _, values = table
        return {name.strip(): float(value) for name, value in zip(names, values, strict=True)}


def openvino_version(python: Path) -> str:
    script = "import openvino_genai; print(openvino_genai.__version__)"
    return subprocess.run([python, "-c", script], capture_output=True, text=True, check=True).stdout.strip()


class OpenVino:
    """OpenVINO GenAI in a process of its own, on as many threads as torch uses. It sleeps between runs."""

    def __init__(self, python: Path, gguf: Path, properties: dict[str, Any]) -> None:
        properties = {"INFERENCE_NUM_THREADS": torch.get_num_threads()} | properties
        script = Path(__file__).with_name("openvino_peer.py")
        command = [str(python), "-P", str(script), str(gguf), json.dumps(properties)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        atexit.register(self._process.kill)

    def seconds(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        """To the first token, and from there to the last."""
        assert self._process.stdout
        print(json.dumps([prompts, new_tokens]), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("seconds "):  # the library prints too
                _, prefill, decode = line.split()
                time.sleep(_OPENVINO_SETTLING_SECONDS)
                return float(prefill), float(decode)
        raise RuntimeError(f"OpenVINO GenAI ended with status {self._process.wait()}")


class LlamaServer:
    """`llama-server`, which is where llama.cpp speculates. It listens on a socket file of its own."""

    def __init__(self, command: str) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._socket = f"{self._folder.name}/llama.sock"
        flags = (
            "--host",
            self._socket,
            "--threads",
            str(torch.get_num_threads()),
            "--parallel",
            "1",
            "--ctx-size",
            "2048",
        )
        self._process = subprocess.Popen([*shlex.split(command), *flags], stderr=subprocess.DEVNULL)
        atexit.register(self._process.kill)
        while not self._is_ready():
            if self._process.poll() is not None:
                raise RuntimeError(f"{command} ended with status {self._process.returncode}")
            time.sleep(0.2)

    def _request(self, method: str, route: str, body: object = None) -> dict[str, Any]:
        connection = http.client.HTTPConnection("llama")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(self._socket)
            connection.request(method, route, body and json.dumps(body))  # type: ignore[arg-type]
            return json.load(connection.getresponse())

    def _is_ready(self) -> bool:
        return Path(self._socket).exists() and self._request("GET", "/health").get("status") == "ok"

    def complete(self, prompt: list[int], new_tokens: int) -> tuple[list[int], dict[str, float]]:
        """Its greedy tokens, and its own timings."""
        settings = {"n_predict": new_tokens, "temperature": 0, "cache_prompt": False, "return_tokens": True}
        answer = self._request("POST", "/completion", {"prompt": prompt} | settings)
        return answer["tokens"], answer["timings"]
