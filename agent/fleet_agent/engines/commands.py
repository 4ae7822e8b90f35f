"""Recognising an engine by its command line. Only chosen options are kept, never the whole line."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fleet_core.metrics.engines import DYNAMO_WORKERS, KINDS, EngineName
from fleet_core.metrics.page import Role, precision_name

_COMMANDS = {tuple(c.split()): name for name, kind in KINDS.items() for c in kind.commands}
_PYTHON = re.compile(r"python[\d.]*")
_ROLE_OPTIONS = ("--disaggregation-mode", "--server_role")
_ROLES: Mapping[str, Role] = {
    **dict.fromkeys(("prefill", "context", "kv_producer"), "prefill"),
    **dict.fromkeys(("decode", "generation", "kv_consumer"), "decode"),
}
# vLLM's connectors that carry prompts from prefill to decode, as opposed to a cache's.
_HANDOVER = re.compile("(Nixl|Mooncake|P2pNccl|MoRIIO)Connector")


class Command(NamedTuple):
    """What a command line says of an engine."""

    kind: EngineName
    port: int | None
    model: str = ""
    role: Role = ""
    precision: str = ""
    headless: bool = False  # a further node of a deployment whose first node has the endpoint
    unread: str = ""  # why it is not scraped, with the fix
    split: bool = False  # it is one half of a split deployment, though it may not say which
    config: str = ""  # a file that may set another port
    ranked: bool = False  # each of its ranks listens, at the port plus the rank's place
    path: str = ""  # of its metrics, where that is not its engine's usual one


def recognise(argv: Sequence[str], environment: Callable[[], Mapping[str, str]]) -> Command | None:
    """Return the engine that `argv` starts, if any. Options outrank its environment."""
    words = _program_and_arguments(argv)
    if not words:
        return None
    worker = DYNAMO_WORKERS.get(words[0])
    name = worker or _COMMANDS.get(tuple(words[:2])) or _COMMANDS.get((words[0],))
    if name is None or words[:2] == ["trtllm-serve", "disaggregated"]:  # a router without counts
        return None
    kind, variables = KINDS[name], environment()

    def option(*names: str) -> str:
        return _option(words, variables, names)

    port_text = option("DYN_SYSTEM_PORT") if worker else option(*kind.port_options)
    port = int(port_text) if re.fullmatch(r"[1-9][0-9]{0,4}", port_text) else None
    transfer = option("--kv-transfer-config")
    mode = option(*_ROLE_OPTIONS, *([f"DYN_{name.upper()}_DISAGGREGATION_MODE"] if worker else []))
    role = _role(words, mode, transfer)
    command = Command(
        kind=name,
        port=port or (None if worker else kind.port),
        model=option(*kind.model_options),
        role="frontend" if name == "dynamo" else role,
        precision=precision_name(option("--quantization")),
        headless="--headless" in words
        or (name == "sglang" and option("--node-rank") not in ("", "0")),
        split=not role and bool(_HANDOVER.search(transfer)),
        config="" if port or worker or name not in ("vllm", "sglang") else option("--config"),
        ranked="--data-parallel-multi-port-external-lb" in words,
        path="/metrics" if worker == "trtllm" else "",
    )
    if name == "llamacpp":
        if not option("-m", "--model", "-hf", "--hf-repo", "LLAMA_ARG_MODEL") and option(
            "--models-dir", "--models-preset"
        ):
            return None  # a router, whose children serve the models
        if option("--sleep-idle-seconds") not in ("", "-1"):
            why = (
                "scraping would keep it from sleeping; add an [[engines]] entry to scrape it anyway"
            )
            return command._replace(unread=why)
    if command.port is None and kind.path:
        fix = KINDS["dynamo"].switch if worker else kind.switch
        return command._replace(unread=f"its metrics port is unknown; {fix}")
    return command


def _program_and_arguments(argv: Sequence[str]) -> list[str]:
    """Return `argv` from the program, script or module on, which is named without its path."""
    words = list(argv)
    if words and _PYTHON.fullmatch(words[0].rpartition("/")[2]):
        del words[0]
        while words and words[0].startswith("-"):
            if (flag := words.pop(0)) == "-c":
                return []
            if flag in ("-X", "-W"):
                del words[:1]
    if words:
        words[0] = words[0].rpartition("/")[2].removesuffix(".py")
        if words[0].endswith(".maxengine_server"):  # its package has been renamed more than once
            words[0] = "maxengine_server"
    return words


def _option(words: Sequence[str], variables: Mapping[str, str], names: Iterable[str]) -> str:
    for name in names:
        found = variables.get(name, "") if name.isupper() else ""
        wanted = name.replace("_", "-")
        for word, following in zip(words, [*words[1:], "-"], strict=True):
            key, equals, value = word.partition("=")
            if key.replace("_", "-") == wanted:
                found = value if equals else "" if following.startswith("-") else following
        if found:
            return found
    return ""


def _role(words: Sequence[str], mode: str, transfer: str) -> Role:
    flags = (re.fullmatch("--is-(prefill|decode)-worker", word) for word in words)
    said = [mode.lower(), *(flag[1] for flag in flags if flag), *re.findall(r"kv_\w+", transfer)]
    return next((_ROLES[each] for each in said if each in _ROLES), "")
