task: python_spelling
custom_dataset: !function python_spelling.dataset
test_split: test
output_type: multiple_choice
doc_to_text: It is the
doc_to_choice: spellings
doc_to_target: answer
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata: {version: 1}
