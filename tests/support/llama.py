"""A real llama.cpp server, with a model small enough to build on the spot."""

import json
import string
from urllib.error import URLError
from urllib.request import Request

from tests.support.processes import Process, free_port, program
from tests.support.servers import open_url

WIDTH = 32


def write_model(path, inner=WIDTH):
    """Write a one-layer model that recites the alphabet, a letter a token.

    Its layer is all zeros, so each token's embedding alone chooses the next one. A larger
    `inner` makes it slower.
    """
    import gguf
    import numpy

    kinds = {"<unk>": gguf.TokenType.UNKNOWN} | dict.fromkeys(
        ("<s>", "</s>"), gguf.TokenType.CONTROL
    )
    kinds |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    letters = [list(kinds).index(f"<0x{ord(letter):02X}>") for letter in string.ascii_lowercase]
    embedding, unembedding = numpy.zeros((2, len(kinds), WIDTH), "f")
    embedding[:, len(letters) - 1] = 1  # any other token is followed by "a", as "z" is
    for place, token in enumerate(letters):
        embedding[token] = numpy.eye(WIDTH)[place]
        unembedding[token, (place - 1) % len(letters)] = 10

    tensor, names = gguf.MODEL_TENSOR, gguf.TENSOR_NAMES
    weights = {tensor.TOKEN_EMBD: embedding, tensor.OUTPUT: unembedding}
    for part in ("OUTPUT_NORM", "ATTN_NORM", "FFN_NORM"):
        weights[tensor[part]] = numpy.ones(WIDTH, "f")
    for part in ("ATTN_Q", "ATTN_K", "ATTN_V", "ATTN_OUT"):
        weights[tensor[part]] = numpy.zeros((WIDTH, WIDTH), "f")
    weights[tensor.FFN_GATE] = weights[tensor.FFN_UP] = numpy.zeros((inner, WIDTH), "f")
    weights[tensor.FFN_DOWN] = numpy.zeros((WIDTH, inner), "f")

    writer = gguf.GGUFWriter(path, "llama")
    for key, value in {
        "block_count": 1,
        "context_length": 4096,
        "embedding_length": WIDTH,
        "feed_forward_length": inner,
        "head_count": 1,
        "layer_norm_rms_eps": 1e-6,
        "tokenizer_model": "llama",
        "token_list": list(kinds),
        "token_types": [int(kind) for kind in kinds.values()],
    }.items():
        getattr(writer, f"add_{key}")(value)
    for part, values in weights.items():
        writer.add_tensor(names[part].format(bid=0) + ".weight", values)
    for section in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{section}_to_file")()
    writer.close()


class Llama(Process):
    """Serves the model `tiny`. `usage` adds up the server's own replies, across restarts."""

    def __init__(self, folder, *arguments, metrics=True, inner=WIDTH):
        server = program("llama-server")
        folder.mkdir(parents=True, exist_ok=True)
        write_model(folder / "tiny.gguf", inner)
        port = free_port()
        command = [server, "-m", folder / "tiny.gguf", "--alias", "tiny", "--offline"]
        command += ["--host", "127.0.0.1", "--port", port, "-t", 1, "-c", 2048, "-np", 2]
        command += [*(["--metrics"] if metrics else []), *arguments]
        super().__init__(command, folder / "log", port=port)
        self.url = f"http://127.0.0.1:{port}"
        self.usage = {"prompt_tokens": 0, "completion_tokens": 0}

    def ready(self):
        try:
            open_url(f"{self.url}/health", timeout=30).close()
        except (URLError, ConnectionError):
            return False
        return True

    def complete(self, tokens=16, prompt="the fleet", cache=False):
        """Generate exactly `tokens` tokens, and return the reply's `usage`."""
        body = {"prompt": prompt, "max_tokens": tokens, "cache_prompt": cache}
        body |= {"temperature": 0, "ignore_eos": True}
        headers = {"Content-Type": "application/json"}
        request = Request(f"{self.url}/v1/completions", json.dumps(body).encode(), headers)
        with open_url(request, timeout=120) as reply:
            usage = json.load(reply)["usage"]
        for key in self.usage:
            self.usage[key] += usage[key]
        return usage
