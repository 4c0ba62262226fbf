path: ??? # a file, folder or glob, or a list of them
weights: null # with a list of paths: each one's share of the sequences
val_path: null # null holds out the end of `path`
val_fraction: 0.1
tokenizer: bytes # or a hub name, or a tokenizer.json
text_field: text
encoding: null
seq_len: 128
mask_documents: false # no attention across documents
batch_size: 16 # sequences per optimiser step, over all ranks
micro_batch_size: null # sequences per forward pass on one rank; null is the rank's whole share
