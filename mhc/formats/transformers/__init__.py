"""The transformers format: a folder that opens with `trust_remote_code=True`, with mhc installed or not.

The files `*_mhc.py` here are copied into each export, beside `mhc/reference.py`. Nothing in mhc imports them.
"""
