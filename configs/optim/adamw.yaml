name: adamw
lr: 3e-3
betas: [0.9, 0.95]
eps: 1e-8
weight_decay: 0.1

warmup_steps: 30
schedule: cosine # or linear, or wsd (also called constant-linear)
decay_fraction: 0.4 # wsd: the last part of the run, in which the rate falls
final_fraction: 0.1 # the last step's rate, as a part of the peak
total_steps: null # the schedule's length; null is trainer.max_steps
