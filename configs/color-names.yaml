# Names for single colors: the XKCD survey's basic terms, or your CSV file as data.root.
data:
  source: colors
  batch_size: 128
  val_fraction: 0.15
  balance: true  # or a rare name, such as white, is never the answer
model:
  name: mlp
  group: none
  encoding: lab
optimizer:
  name: adamw
  lr: 0.003
  weight_decay: 0.05
trainer:
  max_steps: 600
  val_every_n_steps: 50
  monitor: accuracy
  precision: 32-true
  compile: false
