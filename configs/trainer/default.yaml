# Named as in Lightning's Trainer. docs/training.md lists those that +trainer.NAME=VALUE can add.
max_steps: 200
accelerator: auto
devices: 1
num_nodes: 1
precision: auto # bf16-mixed on a GPU or NPU that has it, else 32-true
gradient_clip_val: 1.0
val_check_interval: 100 # steps; null validates only at the end
limit_val_batches: 16 # on the way (null: all); the last validation always reads the whole split
log_every_n_steps: 1
enable_progress_bar: true
peak_flops: null # one device's FLOP/s, for MFU; null looks a GPU up, and times a matmul on the CPU
