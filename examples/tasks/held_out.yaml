# A task for lm-evaluation-harness: the bits per byte of held-out.txt, in the folder where lm_eval is run.
task: held_out
dataset_path: text
dataset_kwargs: {data_files: {test: held-out.txt}, sample_by: document}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{text}}"
metric_list: [{metric: bits_per_byte}]
