import struct
from pathlib import Path

import numpy as np

CODES = {"u1": 1, "<i4": 4, "<i8": 5, "<u2": 8}


def write_megatron(prefix, documents, dtype="<i4"):
    """PREFIX.bin and PREFIX.idx, for documents that are lists of sequences of ids."""
    sequences = [np.array(ids, dtype) for document in documents for ids in document]
    Path(f"{prefix}.bin").write_bytes(b"".join(ids.tobytes() for ids in sequences))
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(sequences), len(documents) + 1)
    lengths = np.array([len(ids) for ids in sequences], "<i4")
    offsets = np.cumsum([0] + [ids.nbytes for ids in sequences[:-1]], dtype="<i8")
    firsts = np.cumsum([0] + [len(document) for document in documents], dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
