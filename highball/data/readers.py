"""Reads documents from a file in any supported format, compression and encoding, in constant memory."""

import bz2
import codecs
import csv
import gzip
import importlib
import io
import itertools
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any

from highball.common.errors import UsageError, first_line
from highball.data.config import DataConfig
from highball.data.documents import Document, checked_text, documents_of, field_key, has_known_fields

MAX_ROW_CHARACTERS = 1 << 28
_PIECE_CHARACTERS = 1 << 16
_HEADER_LINES = 20
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **{f".{name}": name for name in ("json", "parquet", "arrow")},
}
KNOWN_SUFFIXES = ", ".join(_FORMATS)

Rows = Iterator[tuple[str, Any]]  # Each row comes after its location, such as "a.csv, line 3".


def format_of(name: str) -> str | None:
    path = PurePosixPath(name.lower())
    return _FORMATS.get((path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix)


def read_documents(name: str, raw: IO[bytes], config: DataConfig) -> Iterator[Document]:
    """Yield the documents of the file `name`, whose content is the seekable stream `raw`."""
    try:
        file_format = format_of(name)
        if file_format == "text":
            yield from _text_documents(name, _open_text(raw), config.text_documents)
            return
        if file_format in ("parquet", "arrow"):
            rows = _table_rows(name, raw)
        elif file_format == "csv":
            rows = _csv_rows(name, _open_text(raw), config.text_field)
        else:
            rows = _json_rows(name, _open_text(raw), config.text_field)
        for where, row in rows:
            yield from documents_of(row, where, config.text_field)
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(f"Cannot read {name}; it may be cut short or damaged: {first_line(error)}") from None


def _open_text(raw: IO[bytes]) -> IO[str]:
    """Open a stream as text, detecting its compression and encoding from the first bytes."""
    magic = raw.read(6)
    raw.seek(0)
    openers: dict[bytes, Callable[[Any], Any]] = {
        b"\x1f\x8b": gzip.open,
        b"\x28\xb5\x2f\xfd": _open_zstd,
        b"\x50\x2a\x4d\x18": _open_zstd,  # pzstd starts with a skippable frame.
        b"\xfd7zXZ\x00": lzma.open,
        **{b"BZh%d1A" % level: bz2.open for level in range(1, 10)},
    }
    stream = next((opener(raw) for start, opener in openers.items() if magic.startswith(start)), raw)
    start = stream.read(256)
    stream.seek(0)
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return io.TextIOWrapper(stream, "utf-32")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(stream, "utf-16")
    # UTF-16 without a byte order mark shows as zeros in every other byte.
    even_zeros = start[::2].count(0)
    odd_zeros = start[1::2].count(0)
    if abs(odd_zeros - even_zeros) > len(start) / 16:
        return io.TextIOWrapper(stream, "utf-16-le" if odd_zeros > even_zeros else "utf-16-be")
    return io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape")


def _open_zstd(raw: IO[bytes]) -> Any:
    zstd: Any = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

    class ZstdFile(zstd.ZstdFile):
        def read1(self, size: int = -1) -> bytes:
            try:
                return bytes(super().read1(size))
            except zstd.ZstdError as error:
                raise OSError(str(error)) from None

        read = read1

    return ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})


def _lines(name: str, text: IO[str]) -> Iterator[str]:
    for number in itertools.count(1):
        if not (line := text.readline(MAX_ROW_CHARACTERS)):
            return
        if len(line) == MAX_ROW_CHARACTERS:
            raise UsageError(f"{name}, line {number}: a row may have at most {MAX_ROW_CHARACTERS:,} characters.")
        yield line


def _json_rows(name: str, text: IO[str], text_field: str | None) -> Rows:
    """Yield the rows of a JSON or JSON Lines file. Its first characters overrule a name that ends in .jsonl."""
    start = text.read(4096)
    text.seek(0)
    if format_of(name) is None and not start.lstrip().startswith(("{", "[")):
        raise UsageError(f"Cannot tell the format of {name}. Its name must end in one of: {KNOWN_SUFFIXES}.")
    if format_of(name) != "jsonl" or re.match(r"\s*(\[|\{\s*\n)", start):
        for where, value in _json_values(name, text):
            if start.lstrip().startswith("["):
                yield where, value
            else:
                yield from _nested_rows(name, where, value, text_field)
        return
    for number, line in enumerate(_lines(name, text), start=1):
        # Concatenated files have byte order marks and DOS end-of-file characters in the middle.
        if line := line.lstrip("\ufeff").strip().removesuffix("\x1a"):
            try:
                yield f"{name}, line {number}", json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                problem = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise UsageError(f"{name}, line {number}: not valid JSON ({problem}). Fix or remove it.") from None


def _json_values(name: str, text: IO[str]) -> Rows:
    """Yield the elements of a JSON list, or consecutive JSON values, without loading the whole file."""
    decoder = json.JSONDecoder(strict=False)
    gap = re.compile(r"[\s,\ufeff\x1a]*")
    buffer = ""
    at = 0
    line = 1
    in_list = False
    ended = False
    while True:
        start = gap.match(buffer, at).end()  # type: ignore[union-attr]
        line += buffer.count("\n", at, start)
        at = start
        if buffer[at : at + 1] == ("]" if in_list else "["):
            in_list = not in_list
            at += 1
            continue
        if ended and at == len(buffer) and not in_list:
            return
        try:
            value, end = decoder.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            if ended or len(buffer) - at >= MAX_ROW_CHARACTERS:
                limit = "" if ended else f", or a row of over {MAX_ROW_CHARACTERS:,} characters"
                line += buffer.count("\n", at, error.pos)
                raise UsageError(f"{name}, line {line}: not valid JSON ({error.msg}){limit}.") from None
            more = text.read(max(1 << 20, len(buffer) - at))
            buffer = buffer[at:] + more
            at = 0
            ended = not more
            continue
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{name}, line {line}: not valid JSON ({error}).") from None
        yield f"{name}, line {line}", value
        line += buffer.count("\n", at, end)
        at = end


def _nested_rows(name: str, where: str, value: Any, text_field: str | None) -> Rows:
    """Yield the rows that a JSON object holds one level down, or else the object itself.

    This covers {"data": [rows]}, and CocktailSGD's mmlu-cot.json, which maps subjects to prompts.
    """
    if isinstance(value, dict) and not has_known_fields(list(value), text_field) and "Instances" not in value:
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if PurePosixPath(name).name.startswith("mmlu-cot.json"):
            lists = [list(value.values())]
        if len(lists) == 1 and (
            isinstance(lists[0][0], str) or len(value) == 1 or has_known_fields(list(lists[0][0]), text_field)
        ):
            yield from ((f"{where}, row {number}", row) for number, row in enumerate(lists[0], start=1))
            return
    yield where, value


def _csv_rows(name: str, text: IO[str], text_field: str | None) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(name, text)
    header, separator, skipped = _find_header(name, lines, text_field)
    keys = [field_key(cell) for cell in header]
    if repeated := next((key for key in keys if key and keys.count(key) > 1), None):
        raise UsageError(f"{name}, line {skipped}: two columns are named {repeated!r}. Rename one.")
    space_after_separator = any(cell.startswith(" ") for cell in header[1:])
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=space_after_separator)
    while True:
        where = f"{name}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UsageError(f"{where}: not valid CSV ({error}). Check the row's quotes.") from None
        if cells is None:
            return
        is_blank = not any(cell.strip(" \x1a") for cell in cells)
        if is_blank or [field_key(cell.lstrip("\ufeff")) for cell in cells] == keys:  # Or it repeats the header.
            continue
        if any(cell.strip() for cell in cells[len(keys) :]):
            raise UsageError(
                f"{where}: {len(cells)} cells under {len(keys)} columns. Quote text that holds {separator!r}."
            )
        if separator == "\t" and any(cell.count("\t") >= cell.count("\n") * (len(keys) - 1) > 0 for cell in cells):
            raise UsageError(
                f"{where}: a quote that opens a cell here seems to swallow the rows below. Quote the cell."
            )
        yield where, {key: cell for key, cell in zip(keys, cells, strict=False) if key}


def _find_header(name: str, lines: Iterator[str], text_field: str | None) -> tuple[list[str], str, int]:
    """Return the header's cells, the separator and the header's line number.

    The header is the first line that names known fields. Any titles above it are skipped.
    """
    above: list[str] = []
    for number, line in enumerate(itertools.islice(lines, _HEADER_LINES), start=1):
        # \x1f never occurs, so it tests for a single column, in which commas are part of the text.
        for separator in "\x1f,;\t|":
            header, *titles = (next(csv.reader([text], delimiter=separator), []) for text in (line, *above))
            # A full row above it is the real header, and this is data that happens to look like one.
            room = max(1, sum(map(bool, header)) - 1)
            titled = all(sum(map(bool, title)) <= room for title in titles)
            if titled and has_known_fields([cell.strip().strip('"') for cell in header], text_field):
                return [cell.replace('"', "") for cell in header], separator, number
        if line.strip() and not line.startswith(("sep=", "#")):
            above.append(line.strip())
    wanted = f"the column {text_field!r} (--text-field)" if text_field else "text, prompt and answer, or messages"
    raise UsageError(
        f"{name}: no header line names {wanted}. The file starts with {''.join(above[:1])[:120]!r}. "
        "Name its column with --text-field."
    )


def _table_rows(name: str, raw: IO[bytes]) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        if format_of(name) == "parquet":
            batches = pyarrow.parquet.ParquetFile(raw, pre_buffer=False).iter_batches(256, use_threads=False)
        else:
            batches = pyarrow.ipc.open_stream(raw)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, start=1))
    except pyarrow.ArrowException as error:
        raise OSError(str(error)) from None


def _text_documents(name: str, text: IO[str], unit: str) -> Iterator[Document]:
    """Yield one document for each `unit` of a text file: "file", "paragraph" or "line".

    Blank lines around a document are dropped. A long document is yielded in several parts.
    """
    pending = ""
    number = 1
    started = False
    for line in iter(lambda: text.readline(_PIECE_CHARACTERS), ""):
        where = f"{name}, line {number}"
        if "\0" in line:
            raise UsageError(f"{where}: this holds NUL bytes, so it is not text. Save the file as UTF-8.")
        number += line.endswith("\n")
        started = started or not line.isspace()
        pending += checked_text(line, where) if started else ""
        if started and line.endswith("\n") and (unit == "line" or (unit == "paragraph" and line.isspace())):
            yield Document(where, "text", pending.rstrip())
            pending = ""
            started = False
        elif len(pending) > _PIECE_CHARACTERS and not line.isspace():
            # Tokenizers split before a lone space anyway, so a cut there changes no token.
            space = re.search(r"\w( )\w", pending[-2000:])
            cut = len(pending) - 2000 + space.start(1) if space else len(pending.rstrip()) - 1
            yield Document(where, "text", pending[:cut], continues=True)
            pending = pending[cut:]
    if started:
        yield Document(f"{name}, line {number}", "text", pending.rstrip())
