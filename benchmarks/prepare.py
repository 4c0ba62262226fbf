"""Peak memory and time of `mhc.data.prepare` as the corpus grows, each size in a new process.

python benchmarks/prepare.py                     # 100 MB and 1 GB of text; needs 3 GB of disk
python benchmarks/prepare.py --formats jsonl.gz parquet --tokenizer distilbert/distilgpt2
"""

import argparse
import gzip
import json
import multiprocessing
import os
import random
import resource
import string
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

MB = 10**6
DOCUMENT_CHARS = 4000


def generate(path: Path, megabytes: int) -> None:
    """One megabyte of made-up words with Zipf's frequencies, over and over. As text it is one document."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(20_000)]
    text = " ".join(rng.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=MB // 3))[:MB]
    documents = [text[start : start + DOCUMENT_CHARS] for start in range(0, MB, DOCUMENT_CHARS)]
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        # One row group and no dictionary: the hard case for a reader's memory.
        table = pa.table({"text": pa.chunked_array([pa.array(documents)] * megabytes)})
        pq.write_table(table, path, row_group_size=len(table), use_dictionary=False)
        return
    if path.suffix != ".txt":
        text = "".join(json.dumps({"text": document}) + "\n" for document in documents)
    block = gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode()
    with path.open("wb") as file:
        file.writelines([block] * megabytes)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MB


def measure(path: Path, tokenizer_name: str) -> dict[str, float]:
    os.environ["MHC_CACHE_DIR"] = str(path.parent / "cache")
    from mhc import data

    tokenizer = data.load_tokenizer(tokenizer_name)
    before, start, cpu_start = peak_megabytes(), time.perf_counter(), time.process_time()
    corpus = data.prepare(path, tokenizer, progress=False)
    built, cpu = time.perf_counter(), time.process_time() - cpu_start
    data.prepare(path, tokenizer, progress=False)
    return {
        "tokens": len(corpus.tokens),
        "seconds": built - start,
        "cpu": cpu,
        "cached": time.perf_counter() - built,
        "before": before,
        "peak": peak_megabytes(),
    }


def in_new_process(function: Any, *arguments: Any) -> Any:
    """A process's peak never falls, and its children inherit it; so this one does no work itself."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--formats", nargs="+", default=["txt"], choices=["txt", "jsonl", "jsonl.gz", "parquet"])
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--folder", help="where to put the temporary files; choose one that is on a disk")
    args = parser.parse_args()

    print(
        "| format | text, MB | tokens | seconds | CPU seconds | time per MB, to the first size "
        "| seconds once cached | memory after imports, MB | peak memory, MB |\n" + "|---" * 9 + "|"
    )
    for suffix in args.formats:
        first = None
        for megabytes in args.megabytes:
            with tempfile.TemporaryDirectory(dir=args.folder) as folder:
                path = Path(folder, f"corpus.{suffix}")
                in_new_process(generate, path, megabytes)
                run = in_new_process(measure, path, args.tokenizer)
            pace = run["seconds"] / megabytes
            first = first or pace
            print(
                f"| {suffix} | {megabytes:,} | {run['tokens']:,} | {run['seconds']:.1f} | {run['cpu']:.1f} "
                f"| {pace / first:.2f} | {run['cached']:.1f} | {run['before']:.0f} | {run['peak']:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
