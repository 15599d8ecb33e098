"""Starts the servers under test, loads them, and reads what the kernel knows of them."""

import json
import os
import platform
import re
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SMOLLM2 = "smollm2"
MODELS = {SMOLLM2: "SmolLM2-360M-Instruct", "hybrid": "random-hybrid", "experts": "random-experts"}
"""Their folders among the tools. All have SmolLM2's tokenizer."""
# Not just the first ids, which are bytes: the replies would then be broken characters, which llama.cpp holds back.
VOCABULARY = 49152
THREADS = 2
TIMEOUT_SECONDS = 300
LLAMA_CPP_FLAGS = f"-t {THREADS} -np 16 -c 16384 -fa on --kv-unified --cache-ram 0 --ctx-checkpoints 0"

OURS, SHARDED = "ours", "sharded"
OUR_FLAGS = {OURS: "", SHARDED: "--shards 2", "int8": "--quantization int8", "int4": "--quantization int4"}
PEERS = {"f16": "F16", "bf16": "BF16", "q8_0": "Q8_0", "q4_0": "Q4_0"}
RIVALS = {OURS: ("f16", "bf16"), "int8": ("q8_0",), "int4": ("q4_0",)}
"""The llama.cpp format that each of our precisions is compared with."""
TITLES = {
    OURS: "Shardwright",
    SHARDED: "Shardwright, 2 shards",
    "f16": "llama.cpp F16",
    "bf16": "llama.cpp BF16",
    "int8": "Shardwright int8",
    "q8_0": "llama.cpp Q8_0",
    "int4": "Shardwright int4",
    "q4_0": "llama.cpp Q4_0",
}

AVX512, AVX2 = "avx512", "avx2"
ISA_TITLES = {AVX512: "AVX-512", AVX2: "AVX2"}
AVX2_FLAGS = {"avx2", "fma", "f16c"}
ISA_FLAGS = {AVX512: AVX2_FLAGS | {"avx512f", "avx512bw", "avx512vl", "avx512_vnni"}, AVX2: AVX2_FLAGS}
"""What /proc/cpuinfo lists on a processor with each instruction set, best first."""

JSON = {"Content-Type": "application/json"}
WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Failure(Exception):
    """Ends the run with a message, and no traceback."""


@dataclass(frozen=True)
class Load:
    """A number of requests, all sent at once."""

    streams: int
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[bytes]"
    url: str
    log: Path
    client: Path
    models: Sequence[str] = ()
    """The names that a load's requests take in turn. Without any, they are for the first that the server lists."""

    def load(self, load: Load) -> dict[str, Any]:
        flags = (
            f"--concurrency {load.streams} --requests {load.streams} --prompt-tokens {load.prompt_tokens}"
            f" --output-tokens {load.output_tokens} --vocabulary {VOCABULARY} --output json"
        )
        flags += "".join(f" --model {name}" for name in self.models)
        run = subprocess.run([self.client, "bench", self.url, *flags.split()], capture_output=True, text=True)
        if run.returncode != 0:
            raise Failure(f"{run.stderr.strip()}\nThe server's log is {self.log}")
        # The model's name is a local path, which has no place in results that get published.
        return {name: figure for name, figure in json.loads(run.stdout).items() if name != "model"}

    def get(self, path: str) -> Any:
        with WITHOUT_PROXY.open(self.url + path, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), JSON)
        with WITHOUT_PROXY.open(request, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)

    def wait_for(self, path: str) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.get(path)
                return
            except OSError:
                time.sleep(0.02)
        raise Failure(f"a server did not become ready; {self.log} ends:\n{self.log.read_text()[-2000:]}")

    def peak_memory_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    def cpu_seconds(self) -> float:
        after_name = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        user, system = after_name[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Setup:
    """Where things are: our program, what `install-tools bench` made, and the folder for results."""

    shardwright: Path
    tools: Path
    output: Path
    model_name: str = MODELS[SMOLLM2]
    isa: str | None = None
    """The cap on both programs' instruction set."""

    @property
    def model(self) -> Path:
        return self.tools / self.model_name

    def our_command(self, flags: str = "") -> list[str | Path]:
        return [self.shardwright, "serve", self.model, "--device", "cpu", *flags.split()]

    def gguf(self, peer: str) -> Path:
        return self.tools / f"{self.model_name}-{PEERS[peer]}.gguf"

    def command(self, name: str) -> list[str | Path]:
        if name in OUR_FLAGS:
            return self.our_command(f"--threads {THREADS} {OUR_FLAGS[name]}")
        return [self.tools / "llama.cpp/bin/llama-server", "-m", self.gguf(name), *LLAMA_CPP_FLAGS.split()]

    def environment(self) -> dict[str, str]:
        variables = {**os.environ, "SHARDWRIGHT_MAX_CPU_ISA": self.isa or ""}
        if self.isa == AVX2:
            variables["LD_LIBRARY_PATH"] = str(self.tools / "llama.cpp-avx2/bin")
        return variables

    def check_isa(self, name: str, server: Server) -> None:
        if name in PEERS:
            is_capped = "llama.cpp-avx2/bin/libggml-cpu" in Path(f"/proc/{server.process.pid}/maps").read_text()
            is_right = is_capped == (self.isa == AVX2)
        else:
            is_right = not self.isa or f"{ISA_TITLES[self.isa]} kernels" in server.log.read_text()
        if not is_right:
            raise Failure(f"{TITLES[name]} does not use the instruction set {self.isa}; its log is {server.log}")

    @contextmanager
    def serve(self, name: str, command: Sequence[str | Path] | None = None) -> Iterator[Server]:
        """Starts a server, yields it once it is ready, and stops it afterwards."""
        port, log = free_port(), self.output / f"{name}.log"
        words = [*(command or self.command(name)), "--host", "127.0.0.1", "--port", str(port)]
        with log.open("wb") as sink, subprocess.Popen(words, stdout=sink, stderr=sink, env=self.environment()) as process:
            try:
                server = Server(process, f"http://127.0.0.1:{port}", log, self.shardwright)
                server.wait_for("/health" if name in PEERS else "/readyz")
                yield server
            finally:
                process.kill()


def describe_machine() -> str:
    name = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()}"


def available_isas() -> list[str]:
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [isa for isa, needed in ISA_FLAGS.items() if needed <= flags]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
