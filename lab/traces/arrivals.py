"""Traces of calls that arrive at recorded times, in the layouts of three public ones.

Azure LLM inference (github.com/Azure/AzurePublicDataset) and BurstGPT (github.com/HPMLL/BurstGPT)
are CSV. Mooncake (github.com/kvcache-ai/Mooncake) is JSON Lines, and names shared prefixes.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from lab.errors import LabError
from lab.scenario.lengths import MAX_TOKENS
from lab.traces.table import dates, opened, read_table, seconds, tokens

BLOCK = 512  # tokens, in Mooncake's traces
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class Arrival(NamedTuple):
    at: float  # seconds
    prompt: int
    output: int
    blocks: tuple[int, ...] = ()  # names the prompt's blocks: the same number, the same text


class _MooncakeRow(msgspec.Struct):
    timestamp: float  # milliseconds
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: tuple[int, ...]


def read_arrivals(path: Path) -> Iterator[Arrival]:
    """Timed from the first row. Rows with no tokens, which record failed requests, are left out."""
    rows = (
        _json_rows(path)
        if path.suffix.lower() in (".jsonl", ".ndjson", ".json")
        else _csv_rows(path)
    )
    first, latest = None, -math.inf
    for line, row in rows:
        if row.at < latest:
            raise LabError(f"{path}:{line}: earlier than the row before it; sort the rows by time")
        first, latest = row.at if first is None else first, row.at
        if row.prompt and row.output:
            yield row._replace(at=row.at - first)


def _csv_rows(path: Path) -> Iterator[tuple[int, Arrival]]:
    azure = dates("TIMESTAMP"), tokens("ContextTokens"), tokens("GeneratedTokens")
    burst_gpt = seconds("Timestamp"), tokens("Request tokens"), tokens("Response tokens")
    for line, values in read_table(path, azure, burst_gpt):
        yield line, Arrival(*values)


def _json_rows(path: Path) -> Iterator[tuple[int, Arrival]]:
    decode = msgspec.json.Decoder(_MooncakeRow, strict=False).decode
    with opened(path) as file:
        for line, text in enumerate(file, start=1):
            if not text.strip():
                continue
            try:
                row = decode(text)
            except (msgspec.DecodeError, RecursionError) as error:
                raise LabError(f"{path}:{line}: not a row of a Mooncake trace: {error}") from None
            if len(row.hash_ids) != (blocks := math.ceil(row.input_length / BLOCK)):
                raise LabError(
                    f"{path}:{line}: {len(row.hash_ids)} hash_ids, but {row.input_length} tokens "
                    f"are {blocks} blocks of {BLOCK}"
                )
            at = row.timestamp / 1000
            yield line, Arrival(at, row.input_length, row.output_length, row.hash_ids)
