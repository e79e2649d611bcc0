"""Real vLLM on the CPU, and the prompts that dictate what it says (see plugin/dictation.py)."""

import asyncio
import collections
import contextlib
import json
from pathlib import Path

import aiohttp
from huggingface_hub import hf_hub_download
from prometheus_client.parser import text_string_to_metric_families

from lab.fleet.processes import HOST, free_port, url_of
from tests.gateway.waiting import until

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "the-engine's-key"
CONTEXT, SEQUENCES, BLOCKS, BLOCK_SIZE = 2048, 8, 256, 128
PATIENCE = 90  # for a busy machine: only a failing test spends it

ENDLESS = " on" * 900
"""Takes far longer to say than a test listens."""

_RENAMED = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
    "<gh_stars>": "<say>",
    "<issue_start>": "</say>",
    "<issue_comment>": "<hold>",
}
_TEMPLATE = (  # the model's own cannot render a message that is only a tool call
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content or '' }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def say(text):
    return f"<say>{text}</say>"


def write_tokenizer(folder):
    """The chat model's tokenizer, with spare tokens renamed for the parsers and for dictation."""
    text = Path(hf_hub_download(CHAT_MODEL, "tokenizer.json")).read_text()
    for spare, name in _RENAMED.items():
        text = text.replace(f'"{spare}"', f'"{name}"')
    tokenizer = json.loads(text)
    for token in tokenizer["added_tokens"]:
        token["special"] = token["content"] not in _RENAMED.values()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)


def chat_options(tokenizer):
    return {
        "tokenizer": tokenizer,
        "max-model-len": CONTEXT,
        "max-num-seqs": SEQUENCES,
        "num-gpu-blocks-override": BLOCKS,
        "block-size": BLOCK_SIZE,
        "scheduling-policy": "priority",
        "logits-processors": "dictation:Dictation",
        "reasoning-parser": "qwen3",
        "default-chat-template-kwargs": json.dumps({"enable_thinking": False}),
        "tool-call-parser": "hermes",
        "enable-auto-tool-choice": None,
        "enable-prompt-tokens-details": None,
    }


class Vllm:
    """One server, whose model is called `m`."""

    def __init__(self, processes, command, model, options):
        port = free_port()
        self.url = url_of(port)
        self._hold = processes.folder / f"hold-{port}"
        options = options | {"host": HOST, "port": port, "served-model-name": "m", "api-key": KEY}
        options["disable-access-log-for-endpoints"] = "/metrics,/health"
        flags = [f"--{name}" if v is None else f"--{name}={v}" for name, v in options.items()]
        env = {
            "PYTHONPATH": str(Path(__file__).with_name("plugin")),
            "DICTATION_HOLD": str(self._hold),
            "VLLM_ENABLE_RESPONSES_API_STORE": "1",
            "VLLM_SERVER_DEV_MODE": "1",  # for /abort_requests
        }
        self.child = processes.start(f"vllm-{port}", [command, "serve", model, *flags], env)

    def kill(self):
        self.child.kill()
        self.child.process.wait()

    @contextlib.contextmanager
    def holding(self):
        """Meanwhile the engine pauses at a `<hold>` in what it is saying."""
        self._hold.touch()
        try:
            yield
        finally:
            self._hold.unlink()

    async def metrics(self):
        """Its `vllm:` figures, read apart from the gateway. Each is the sum of its series."""
        async with aiohttp.request("GET", f"{self.url}/metrics") as response:
            page = await response.text()
        figures = collections.Counter()
        for family in text_string_to_metric_families(page):
            for sample in family.samples:
                figures[sample.name.removeprefix("vllm:")] += sample.value
        return figures

    async def shows(self, *, running, waiting=0):
        """Wait until it has so many sequences, and return its figures."""

        async def shown():
            await asyncio.sleep(0.05)
            figures = await self.metrics()
            found = figures["num_requests_running"], figures["num_requests_waiting"]
            return found == (running, waiting) and figures

        return await until(shown, PATIENCE)

    async def work_since(self, before):
        """The prompt and output tokens that it has computed since then, once it is idle."""
        after = await self.shows(running=0)
        counters = "prompt_tokens_total", "generation_tokens_total"
        return tuple(after[name] - before[name] for name in counters)
